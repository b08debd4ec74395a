"""Other features, across the split. Adapters and weight updates are in tests/training."""

import pytest

from disaggregation.cluster import (
    answers,
    assert_agree,
    metric,
    processes_of,
    prompt_of,
    wait_for_peers,
    wait_until_empty,
)
from models.reference import generate, random_prompt
from models.test_invariance import OUTPUT_FIELDS, assert_same
from support.server import wait_until

PROMPTS = [random_prompt(length) for length in (20, 33, 70)]
# At this heat the noise decides, and a draft has the same noise, so even a random one is often right.
HOT = {"max_new_tokens": 30, "temperature": 4, "sampling_seed": 4}


@pytest.fixture
def on_cpu(device):
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")


def accepted(replies):
    return sum(reply["completion_tokens"] - 1 - reply["spec_verify_ct"] for reply in replies)


@pytest.mark.parametrize("kind", ["eagle3", "nextn"])
def test_a_draft_head_changes_nothing(cluster, draft, on_cpu, kind):
    cluster.model = draft(kind).target_folder
    flags = (*draft(kind).flags, "--speculative-fixed-depth")
    alone = cluster.plain()
    _, decode = cluster.pair(flags, flags)
    replies = generate(decode, PROMPTS, HOT, top_logprobs_num=2)
    assert_same(replies, generate(alone.wait_ready(), PROMPTS, HOT, top_logprobs_num=2), OUTPUT_FIELDS)
    assert accepted(replies) > 0 and metric(decode, "kv_transfers_total") == len(PROMPTS)


def test_a_draft_gets_its_kv_resliced(cluster, device):
    """The draft is the model itself, so with the right KV its guesses are right. Without a draft, a peer is refused."""
    flags = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", cluster.model)
    flags += ("--speculative-fixed-depth", "--speculative-num-steps", 3, "--speculative-eagle-topk", 1)
    plain, drafting = cluster.prefill(), cluster.prefill("--tp", 2, *flags)
    decode = cluster.decode([plain, drafting], *flags)
    decode.wait_for_log("The layout of a KV page (with any draft model's) differs")
    wait_for_peers(decode, 1)
    (reply,) = generate(decode, [prompt_of(200)], {"max_new_tokens": 41})
    assert reply["spec_verify_ct"] <= (10 if device == "cpu" else 16)
    assert metric(decode, "kv_transfers_total") == 1


def test_quantized_weights_and_kv(cluster, on_cpu):
    flags = ("--quantization", "fp8", "--kv-cache-dtype", "fp8_e4m3")
    alone = cluster.plain(*flags)
    same, other_weights, other_kv = [cluster.prefill(*own) for own in (flags, flags[2:], flags[:2])]
    decode = cluster.decode([same, other_weights, other_kv], *flags)
    decode.wait_for_log("--quantization differs")
    decode.wait_for_log("--kv-cache-dtype differs")
    wait_for_peers(decode, 1)
    assert answers(decode, [prompt_of(100)]) == answers(alone.wait_ready(), [prompt_of(100)])
    assert metric(decode, "kv_transfers_total") == 1


def wait_for_meetings(decode, count):
    wait_until(lambda: decode.log.count("Using the prefill server") >= count, "the two to meet again")


def test_either_side_restarts_after_a_crash(cluster, single, device):
    prefill, decode = cluster.pair()
    for crashes, server in enumerate([prefill, decode]):
        (worker,) = [process for process in processes_of(server) if process.cmdline() == ["sluice::worker-0"]]
        worker.kill()
        wait_for_meetings(decode, crashes + 2)
        wait_until(lambda: all(one.get("/health").status_code == 200 for one in (prefill, decode)), "both to serve")
        prompts = [prompt_of(100, crashes)]
        assert_agree(answers(decode, prompts), answers(single, prompts), device)
        wait_until_empty(prefill, decode)
        assert metric(decode, "kv_transfers_total") == 1
