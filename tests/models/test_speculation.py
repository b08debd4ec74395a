"""Speculation changes no token. On the CPU it changes no bit of a logprob either, sampled or greedy."""

import collections
import functools
import itertools

import pytest
import torch

from models.drafts import Head
from models.reference import all_logprobs, assert_matches, generate, random_prompt
from models.test_drafts import CHAIN, TREE
from models.test_invariance import OUTPUT_FIELDS, PROMPTS, SAMPLING, assert_same
from models.test_shards import OVERLAP, shards

FIXED = "--speculative-fixed-depth"
NGRAM = ("--speculative-algorithm", "NGRAM")
CRAMPED = ("--max-total-tokens", 176, "--chunked-prefill-size", 46, "--max-running-requests", 6, "--page-size", 4)
SMALL_HEAD_AND_KV = ("--kv-cache-dtype", "fp8_e4m3", "--quantize-lm-head")
SAME_BITS = ("--dtype", "bfloat16", "--enable-deterministic-inference")
FEW_TOKENS = {"logit_bias": {"7": 30, "8": 30}, "temperature": 0.5, "sampling_seed": 5}
MORE_SAMPLING = [
    # At this heat the noise decides, and the draft has the same noise, so even a random head is often right.
    {"max_new_tokens": 60, "temperature": 4, "sampling_seed": 4, "frequency_penalty": 2},
    {"max_new_tokens": 60, **FEW_TOKENS},
    {"max_new_tokens": 60, "temperature": 4, "sampling_seed": 6, "regex": "[ -~]{50}"},
]
HOT, BIASED = len(PROMPTS), len(PROMPTS) + 1
ALL_PROMPTS, ALL_SAMPLING = PROMPTS + [random_prompt(20)] * len(MORE_SAMPLING), SAMPLING + MORE_SAMPLING


def run(server, **fields):
    return generate(server, ALL_PROMPTS, ALL_SAMPLING, **{"logprob_start_len": 0, "top_logprobs_num": 2, **fields})


def accepted(replies):
    return sum(reply["completion_tokens"] - 1 - reply["spec_verify_ct"] for reply in replies)


@pytest.fixture(scope="module")
def plain(serve_for_module):
    """`plain(folder, *flags)` is a server that does not speculate."""
    return functools.cache(lambda folder, *flags: serve_for_module(*flags, model=folder))


@pytest.fixture
def on_cpu(device):
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")


def assert_preemption_changes_nothing(server, expected, which):
    """Three copies of a request fit into one shard at first. Its guesses must be poor, so that they grow in step."""
    copies = [ALL_PROMPTS[which]] * 3
    replies = generate(server, copies, ALL_SAMPLING[which], top_logprobs_num=2, data_parallel_rank=0)
    assert any(reply["cached_tokens"] for reply in replies) and any(reply["num_retractions"] for reply in replies)
    assert_same(replies, [expected[which]] * 3, OUTPUT_FIELDS)


def case(kind, flags, layout=()):
    name = "-".join([kind, "tree" if "--speculative-eagle-topk" in flags else "chain", *map(str, layout[1:4:2])])
    return pytest.param(kind, flags, layout, id=name)


@pytest.mark.parametrize(
    ("kind", "flags", "layout"),
    [
        case("gemma3", TREE),
        case("deepseek-v32", CHAIN),
        case("eagle", CHAIN),
        case("eagle-mapped", TREE, ("--torchao-config", "int4wo-32", *SMALL_HEAD_AND_KV)),
        case("nextn", TREE, ("--quantization", "fp8", *SMALL_HEAD_AND_KV)),
        case("nextn", TREE),
        case("eagle-mapped", TREE, ("--tp", 2)),
        case("eagle3", (*TREE, *OVERLAP), shards(2, 2)),
        case("nextn", (*CHAIN, *OVERLAP), (*shards(2, 2), "--ep", 2)),
    ],
)
def test_drafts_change_nothing(serve, plain, draft, on_cpu, kind, flags, layout):
    """In chunks, and in a pool too small for all the requests."""
    folder = draft(kind).target_folder
    expected = run(plain(folder, *layout))
    server = serve(*draft(kind).flags, FIXED, *flags, *layout, *CRAMPED, model=folder)
    replies = run(server)
    assert_same(replies, expected)
    assert accepted(replies) > 5
    if isinstance(draft(kind), Head):
        assert_preemption_changes_nothing(server, expected, BIASED)


@pytest.mark.parametrize("flags", [(FIXED,), ()], ids=["fixed", "adaptive"])
def test_ngram_changes_nothing(serve, plain, checkpoint, on_cpu, flags):
    server, expected = serve(*NGRAM, *flags, *CRAMPED, model=checkpoint("qwen3")), run(plain(checkpoint("qwen3")))
    replies = run(server)
    assert_same(replies, expected)
    assert FIXED not in flags or accepted(replies) > 5
    assert_preemption_changes_nothing(server, expected, HOT)


@pytest.mark.parametrize(("kind", "shape"), [("qwen3", CHAIN), ("qwen3", TREE), ("deepseek-v3", TREE)])
def test_parity(serve, draft, finest_dtype, kind, shape):
    folder = draft(kind).target_folder
    server = serve(*draft(kind).flags, FIXED, *shape, "--dtype", finest_dtype, model=folder)
    assert_matches(server, folder, lengths=(1, 17, 62))
    assert server.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] > 1, (
        "Nothing was accepted."
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("eagle3", (*TREE, "--dtype", "float32")),
        ("qwen3", (*CHAIN, *SAME_BITS)),
        ("eagle3", (*CHAIN, *SAME_BITS)),
        ("nextn", (*CHAIN, *SAME_BITS)),
    ],
)
def test_graphs_guess_the_same(serve, draft, device, kind, settings):
    """A draft that a graph's padding had spoilt would only be rejected more often. With two steps in flight, the
    depth of a request's last rounds would depend on timing."""
    if device == "cpu":
        pytest.skip("The CPU has no graphs.")
    flags = (*draft(kind).flags, FIXED, *settings, "--disable-overlap-schedule")
    prompts = [random_prompt(length) for length in (5, 20, 33)]
    eager, captured = (
        generate(serve(*flags, *more, model=draft(kind).target_folder), prompts, MORE_SAMPLING[0])
        for more in (["--disable-cuda-graph"], [])
    )
    assert accepted(eager) > 5
    assert [reply["spec_verify_ct"] for reply in captured] == [reply["spec_verify_ct"] for reply in eager]


@pytest.fixture(scope="module")
def twins(serve_for_module, checkpoint):
    """A plain server, and one that is its own draft: always right, unless logits are adjusted."""
    folder, hidden = checkpoint("qwen3"), "--enable-return-hidden-states"
    itself = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", folder)
    speculating = serve_for_module(
        hidden, *itself, FIXED, "--speculative-num-steps", 7, "--enable-metrics", model=folder
    )
    return serve_for_module(hidden, model=folder), speculating


def ask(server, sampling, prompt=PROMPTS[-1], **fields):
    parameters = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 30} | sampling
    response = server.post("/generate", {"input_ids": prompt, "sampling_params": parameters, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def outcome(reply):
    kept = ("finish_reason", "completion_tokens", "output_token_logprobs", "output_token_ids_logprobs", "hidden_states")
    return reply["text"], reply["output_ids"], [reply["meta_info"].get(key) for key in kept]


def test_every_ending_may_fall_inside_a_round(twins, on_cpu):
    whole = ask(twins[0], {})
    endings = [{"max_new_tokens": count} for count in (0, 1, 2, 5, 9, 10, 18)]
    endings += [{"stop_token_ids": [token]} for token in whole["output_ids"][7:11]]
    endings += [{"stop_token_ids": whole["output_ids"][3:], "min_new_tokens": 6}]
    endings += [{"stop": whole["text"][start : start + 5]} for start in (8, 21)]
    endings += [{"regex": f"[ -~]{{{length}}}", "temperature": 4} for length in range(5, 13)]
    for ending, hidden in zip(endings, itertools.cycle([True, False, "last"])):
        fields = {"return_logprob": True, "token_ids_logprob": [3, 4], "return_hidden_states": hidden}
        expected, reply = (ask(server, ending, **fields) for server in twins)
        assert outcome(reply) == outcome(expected), ending


def test_guesses_stay_within_the_context(twins, on_cpu):
    for length in (490, 503, 510):
        expected, reply = (ask(server, {"max_new_tokens": 512 - length}, random_prompt(length)) for server in twins)
        assert outcome(reply) == outcome(expected)


@pytest.mark.sanitized
def test_acceptance_is_reported(twins, on_cpu):
    plain, reply = (ask(server, {"max_new_tokens": 25, "ignore_eos": True})["meta_info"] for server in twins)
    assert "spec_verify_ct" not in plain
    assert (reply["spec_verify_ct"], reply["spec_accept_length"], reply["spec_accept_rate"]) == (3, 25 / 3, 1)
    lines = [line for line in twins[1].get("/metrics").text.splitlines() if line.startswith("sglang:spec_accept")]
    length, rate = (float(line.split()[-1]) for line in lines)
    assert length > 1 and 0 < rate <= 1


def test_ngram_follows_a_copy(serve):
    text = "The quick brown fox jumps over the lazy dog while seven wizards quietly box a dozen liquor jugs.\n"
    body = {"text": text * 3 + "The quick", "sampling_params": {"temperature": 0, "max_new_tokens": 18}}
    reply = serve(*NGRAM, FIXED).post("/generate", body).json()
    assert text.startswith("The quick" + reply["text"])
    assert reply["meta_info"]["spec_verify_ct"] == 2


def surprise(counts, odds):
    """The chance of a fit this bad or worse, by Pearson's test. Outcomes that are too rare for it count as one."""
    total = sum(counts.values())
    cells = [(counts[outcome], total * share) for outcome, share in odds.items() if total * share >= 5]
    cells.append((total - sum(seen for seen, _ in cells), max(total - sum(due for _, due in cells), 1e-9)))
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    return torch.special.gammaincc(*torch.tensor([(len(cells) - 1) / 2, statistic / 2], dtype=torch.float64))


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_the_sampled_distribution_is_the_models_own(serve, draft, finest_dtype, shape):
    cousin, prompt, temperature, length = draft("qwen3"), [5, 6], 0.3, 5
    next_logprobs = functools.cache(lambda start: all_logprobs(cousin.target, [*prompt, *start, 0])[-1].topk(2))

    def odds_at(heat):
        odds = {(): 1.0}
        for _ in range(length):
            odds = {
                (*start, int(token)): share * float(chance)
                for start, share in odds.items()
                for chance, token in zip(
                    (next_logprobs(start).values / heat).softmax(-1), next_logprobs(start).indices, strict=True
                )
            }
        return odds

    server = serve(*cousin.flags, FIXED, *shape, "--dtype", finest_dtype, model=cousin.target_folder)
    sampling = {"temperature": temperature, "top_k": 2, "max_new_tokens": length}
    replies = generate(server, [prompt] * 600, [sampling | {"sampling_seed": seed} for seed in range(600)])
    assert accepted(replies) > 100
    counts = collections.Counter(tuple(entry[1] for entry in reply["output_token_logprobs"]) for reply in replies)
    assert surprise(counts, odds_at(temperature)) > 1e-3
    assert surprise(counts, odds_at(temperature / 2)) < 1e-6
