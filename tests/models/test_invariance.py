"""On the CPU, how a request is scheduled changes no bit of its tokens or logprobs."""

import pytest

from models.reference import generate, random_prompt

pytestmark = pytest.mark.sanitized

SHARED_PREFIX = random_prompt(70)
PROMPTS = [SHARED_PREFIX + random_prompt(length) for length in (1, 9, 10, 40)] + [[5], random_prompt(33)]
SAMPLING = [
    {"max_new_tokens": 60, **sampling}
    for sampling in (
        {},
        {"temperature": 0.8, "top_p": 0.9, "sampling_seed": 1},
        {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": {"7": 8}},
        {"temperature": 1, "sampling_seed": 2, "regex": "([a-m]{4} [n-z]{3},){40}"},
        {"temperature": 1.3, "top_k": 40, "min_p": 0.01, "sampling_seed": 3, "presence_penalty": 1},
        {"regex": "([0-9]{2}[a-z]{3}){40}"},
    )
]
OUTPUT_FIELDS = ("output_token_logprobs", "output_top_logprobs")
ALL_FIELDS = (*OUTPUT_FIELDS, "input_token_logprobs", "input_top_logprobs")


def run(server, which=slice(None), logprob_start_len=0):
    return generate(server, PROMPTS[which], SAMPLING[which], logprob_start_len=logprob_start_len, top_logprobs_num=2)


def assert_same(replies, expected, fields=ALL_FIELDS):
    for reply, other in zip(replies, expected, strict=True):
        for field in fields:
            assert reply[field] == other[field], field


@pytest.fixture(scope="module", params=["qwen3", "deepseek-v3"])
def model(request, checkpoint, device):
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def alone(serve_for_module, model):
    """Each request by itself, in one piece, with nothing cached and no step run ahead."""
    server = serve_for_module("--disable-radix-cache", "--disable-overlap-schedule", model=model)
    replies = [run(server, slice(i, i + 1))[0] for i in range(len(PROMPTS))]
    assert all(len(reply["output_token_logprobs"]) == 60 for reply in replies)
    return replies


@pytest.mark.parametrize(
    "flags",
    [(), ("--cpu-threads", 2), ("--chunked-prefill-size", 13, "--max-running-requests", 4, "--page-size", 4)],
    ids=["batched", "threads", "chunked"],
)
def test_batching_and_chunking(serve, model, alone, flags):
    assert_same(run(serve(*flags, model=model)), alone)


@pytest.mark.parametrize("page_size", [1, 16])
def test_prefix_hits(serve, model, alone, page_size):
    server = serve("--page-size", page_size, model=model)
    run(server, slice(0, 1))
    replies = run(server, logprob_start_len=-1)
    assert all(reply["cached_tokens"] >= 64 for reply in replies[:4])
    assert_same(replies, alone, OUTPUT_FIELDS)


@pytest.mark.parametrize("page_size", [1, 16])
def test_preemption(serve, model, alone, page_size):
    replies = run(serve("--max-total-tokens", 256, "--page-size", page_size, model=model))
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same(replies, alone)


def test_preemption_across_ranks(serve, model):
    expected = run(serve("--tp", 2, model=model))
    replies = run(serve("--tp", 2, "--max-total-tokens", 256, model=model))
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same(replies, expected)
