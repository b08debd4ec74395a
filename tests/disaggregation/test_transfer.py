"""What a decode server answers is what one server would have, however the two sides are laid out."""

import signal

import pytest

from disaggregation.cluster import answers, assert_agree, metric, prompt_of, wait_for_peers, wait_until_empty
from launch.deployment import MPI_ENVIRONMENT, MPIRUN
from models.reference import FLOAT32_TOLERANCE, generate, random_prompt
from models.test_invariance import OUTPUT_FIELDS, assert_same, run
from models.test_invariance import PROMPTS as INVARIANT_PROMPTS
from support.ports import free_port
from support.programs import BUILD

PROMPTS = [prompt_of(length) for length in (1, 2, 16, 17, 18, 65, 700)]
SHARDS = ("--dp", 2, "--enable-dp-attention")


def assert_all_was_fetched(prefill, decode, prompts=PROMPTS):
    wait_until_empty(prefill, decode)
    assert metric(decode, "kv_transfer_tokens_total") == sum(len(prompt) - 1 for prompt in prompts)
    assert metric(decode, "num_transfer_failed_reqs_total") == metric(decode, "num_local_prefills_total") == 0


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", ("--tp", 2)),
        ("deepseek-v3", ("--page-size", 1)),
        ("deepseek-v32", ()),
        ("gemma3", ()),
    ],
)
def test_no_bit_changes(cluster, checkpoint, device, family, flags):
    """The requests sample, score their prompts, and follow grammars and penalties, in a pool too small for all."""
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")
    cluster.model = checkpoint(family)
    alone = cluster.plain(*flags)
    prefill, decode = cluster.pair((*flags, "--chunked-prefill-size", 29), (*flags, "--max-total-tokens", 256))
    replies = run(decode, logprob_start_len=-1)
    assert_same(replies, run(alone.wait_ready(), logprob_start_len=-1), OUTPUT_FIELDS)
    assert metric(decode, "kv_transfers_total") >= 2
    assert decode.post("/flush_cache").status_code == 200
    fetched = metric(decode, "kv_transfer_tokens_total")
    assert_same(run(decode, slice(3, 4), logprob_start_len=40), run(alone, slice(3, 4), logprob_start_len=40))
    assert metric(decode, "kv_transfer_tokens_total") == fetched + len(INVARIANT_PROMPTS[3]) - 1
    wait_until_empty(prefill, decode)
    assert metric(decode, "num_transfer_failed_reqs_total") == metric(decode, "num_local_prefills_total") == 0


@pytest.mark.parametrize("family", ["llama", "deepseek-v3"])
def test_heads_are_resliced(cluster, checkpoint, finest_dtype, device, family):
    cluster.model = checkpoint(family)
    dtype = ("--dtype", finest_dtype)
    prompts = [random_prompt(length) for length in (2, 17, 65, 200)]

    def first_logprobs(server):
        metas = generate(server, prompts, {"max_new_tokens": 1}, token_ids_logprob=list(range(1, 40)))
        return [entry[0] for meta in metas for entry in meta["output_token_ids_logprobs"][0]]

    prefills = {tp: cluster.prefill("--tp", tp, *dtype) for tp in (1, 2)}
    prefills["shards"] = cluster.prefill("--tp", 4, *SHARDS, *dtype)
    expected = first_logprobs(cluster.plain(*dtype).wait_ready())
    for source, flags in [(1, ("--tp", 4)), (2, ()), (2, ("--tp", 4, *SHARDS)), ("shards", ())]:
        decode = cluster.decode([prefills[source]], *flags, *dtype)
        wait_for_peers(decode, 1)
        assert first_logprobs(decode) == pytest.approx(expected, abs=FLOAT32_TOLERANCE if device == "cpu" else 0.1)
        assert_all_was_fetched(prefills[source], decode, prompts)
        assert decode.stop() == 0


@pytest.mark.parametrize(
    ("backend", "name", "paths"),
    [("zmq", "ZeroMQ", None), ("ucx", "UCX", "tcp"), ("ucx", "UCX", "shm"), ("ipc", "CUDA IPC", None)],
)
def test_transports(cluster, single, device, backend, name, paths):
    if backend == "ipc" and device != "cuda":
        pytest.skip("CUDA IPC needs a GPU.")
    if backend == "ucx" and not (BUILD / "lib/sluice" / "libsluice_ucx.so").exists():
        pytest.skip("This build has no UCX.")
    flags = ("--disaggregation-transfer-backend", backend)
    prompts = [*PROMPTS, prompt_of(2600)]  # The last takes more than one read.
    env = {"UCX_TLS": paths, "UCX_NET_DEVICES": "lo" if paths == "tcp" else None}
    prefill, decode = cluster.pair((*flags, "--chunked-prefill-size", 4096), flags, env=env)
    decode.wait_for_log(f"over {name}.")
    assert_agree(answers(decode, prompts), answers(single, prompts), device)
    assert_all_was_fetched(prefill, decode, prompts)


def test_only_missing_pages_are_sent(cluster, single, device):
    prefill, decode = cluster.pair()
    shared = prompt_of(256)
    first, second = [shared + prompt_of(65, seed) for seed in range(2)]
    answers(decode, [first], {"n": 3})
    bytes_a_token = metric(decode, "kv_transfer_bytes_total") / 320
    assert_agree(answers(decode, [second]), answers(single, [second]), device)
    wait_until_empty(prefill, decode)
    assert metric(decode, "kv_transfer_tokens_total") == 320 + 64
    assert metric(decode, "kv_transfer_bytes_total") == (320 + 64) * bytes_a_token

    def cached_tokens(**fields):
        return generate(decode, [first], **fields)[0]["cached_tokens"]

    assert decode.post("/flush_cache").status_code == 200
    assert cached_tokens() >= 256
    assert cached_tokens(cache_salt="another tenant") == 0


def test_replicas_and_mpirun(cluster, single, device):
    """Each of a prefill server's replicas is a peer of its own, and a prefix goes back to the one that has it."""
    flags = ("--dp", 2)
    prefill = cluster.prefill(*flags, bootstrap_port=free_port(2), prefix=(*MPIRUN, "-np", 2), env=MPI_ENVIRONMENT)
    decode = cluster.decode([prefill], *flags)
    wait_for_peers(decode, 2)
    prompts = [prompt_of(300, seed) for seed in range(4)]
    assert_agree(answers(decode, prompts, data_parallel_rank=1), answers(single, prompts), device)
    assert_all_was_fetched(prefill, decode, prompts)
    assert all(load["cache_hit_rate"] == 0 for load in prefill.get("/v1/loads").json()["loads"])
    assert decode.post("/flush_cache").status_code == 200
    for prompt in [prompts[i] for i in (0, 2, 1, 3)]:
        assert generate(decode, [prompt], data_parallel_rank=1)[0]["cached_tokens"] >= 256
    wait_until_empty(prefill)
    assert all(load["cache_hit_rate"] > 0 for load in prefill.get("/v1/loads").json()["loads"])
    prefill.process.send_signal(signal.SIGUSR1)
    assert prefill.wait() == 0
