"""DP attention and two-batch overlap: the same results, whichever shard a request is on and whatever the others do."""

import json

import pytest

from models.reference import assert_matches, generate, random_prompt
from models.test_invariance import OUTPUT_FIELDS, PROMPTS, SAMPLING, assert_same, run
from support.server import wait_until

OVERLAP = ("--enable-two-batch-overlap", "--two-batch-min-tokens", 2)
ENDLESS = {"max_new_tokens": 30000, "ignore_eos": True, "temperature": 0}


def shards(tp, dp):
    return ("--tp", tp, "--dp", dp, "--enable-dp-attention", "--gpu-id-step", 0)


def loads(server):
    return server.get("/v1/loads").json()["loads"]


LAYOUTS = [
    pytest.param("llama-biased", (*shards(4, 2), *OVERLAP), id="llama-biased", marks=pytest.mark.sanitized),
    pytest.param("qwen2", shards(4, 4), id="qwen2"),
    pytest.param("qwen3", ("--tp", 2, "--gpu-id-step", 0, *OVERLAP), id="qwen3-overlap-alone"),
    pytest.param("mixtral", (*shards(4, 2), "--ep", 2, *OVERLAP), id="mixtral"),
    pytest.param("qwen3-moe", shards(4, 4), id="qwen3-moe"),
    pytest.param("deepseek-v2", (*shards(4, 2), "--ep", 2), id="deepseek-v2"),
    pytest.param("deepseek-v3", (*shards(4, 4), "--ep", 4, *OVERLAP), id="deepseek-v3"),
]


@pytest.mark.parametrize(("family", "flags"), LAYOUTS)
def test_parity(serve, checkpoint, finest_dtype, family, flags):
    folder = checkpoint(family)
    assert_matches(serve(*flags, "--dtype", finest_dtype, model=folder), folder)


@pytest.mark.sanitized
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_neither_shard_nor_overlap_changes_a_bit(serve, checkpoint, device, family):
    """The requests sample, score their prompts, and follow grammars and penalties."""
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")
    plain = serve(*shards(4, 2), "--disable-radix-cache", model=checkpoint(family))
    scoring = {"logprob_start_len": 0, "top_logprobs_num": 2}
    expected = generate(plain, PROMPTS, SAMPLING, data_parallel_rank=1, **scoring)

    cramped = ("--max-total-tokens", 256, "--chunked-prefill-size", 46, "--max-running-requests", 12)
    server = serve(*shards(4, 2), *OVERLAP, *cramped, model=checkpoint(family))
    replies = generate(server, PROMPTS * 2, SAMPLING * 2, **scoring)
    assert {reply["dp_rank"] for reply in replies} == {0, 1}
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same(replies, expected * 2)
    assert_same(run(server, logprob_start_len=-1), expected, OUTPUT_FIELDS)


def test_shards_multiply_the_kv_capacity_of_latent_attention(serve, checkpoint):
    """Every rank of plain TP holds the same latents. In the same memory, D shards hold D times as many."""
    pool = ("--max-total-tokens", 256)
    replicated = serve("--tp", 4, "--gpu-id-step", 0, *pool, model=checkpoint("deepseek-v3"))
    sharded = serve(*shards(4, 4), *pool, model=checkpoint("deepseek-v3"))
    [whole] = (state["memory_usage"] for state in replicated.get("/server_info").json()["internal_states"])
    parts = [state["memory_usage"] for state in sharded.get("/server_info").json()["internal_states"]]
    assert [part["kvcache"] for part in parts] == [whole["kvcache"]] * 4
    assert sum(part["token_capacity"] for part in parts) == 4 * whole["token_capacity"]

    def cached_on_second_asking(server):
        prompts = [random_prompt(200, seed) for seed in range(4)]
        generate(server, prompts)
        return [reply["cached_tokens"] for reply in generate(server, prompts)]

    assert cached_on_second_asking(sharded) == [192] * 4
    assert sum(cached_on_second_asking(replicated)) <= 256


@pytest.mark.sanitized
class TestWithIdleShards:
    @pytest.fixture(scope="class", params=[(), OVERLAP], ids=["whole", "overlap"])
    @staticmethod
    def server(request, serve_for_module, checkpoint):
        long_context = ("--json-model-override-args", json.dumps({"max_position_embeddings": 32768}))
        return serve_for_module(*shards(4, 4), *long_context, *request.param, model=checkpoint("deepseek-v3"))

    def test_a_lone_request_finishes_on_each_shard(self, server):
        for shard in range(4):
            [reply] = generate(server, [random_prompt(30)], data_parallel_rank=shard)
            assert (reply["dp_rank"], reply["completion_tokens"]) == (shard, 8)

    def test_an_abort_ends_the_last_request_while_another_shard_prefills(self, server):
        body = {"rid": "last", "input_ids": [5], "sampling_params": ENDLESS, "data_parallel_rank": 2, "stream": True}
        with server.client.stream("POST", "/generate", json=body) as response:
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {"))
            next(events)
            generate(server, [random_prompt(200)], {"max_new_tokens": 1}, data_parallel_rank=0)
            assert server.post("/abort_request", {"rid": "last"}).status_code == 200
            *_, last = events
        assert json.loads(last)["meta_info"]["finish_reason"]["type"] == "abort"
        wait_until(lambda: not any(load["num_used_tokens"] for load in loads(server)), "the pages to come back")

    def test_a_request_goes_to_its_prefix_until_a_flush(self, server):
        prompt = random_prompt(140, seed=1)
        generate(server, [prompt], data_parallel_rank=3)
        [again] = generate(server, [prompt])
        assert (again["dp_rank"], again["cached_tokens"]) == (3, 128)
        assert server.post("/flush_cache").status_code == 200
        assert generate(server, [prompt], data_parallel_rank=3)[0]["cached_tokens"] == 0

    def test_each_shard_reports_its_own_load(self, server):
        body = {"input_ids": [5], "sampling_params": ENDLESS, "data_parallel_rank": 1, "stream": True}
        with server.client.stream("POST", "/generate", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            running = {load["dp_rank"]: load["num_running_reqs"] for load in loads(server)}
        assert running == {0: 0, 1: 1, 2: 0, 3: 0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(shards(4, 3), "--tp (4) must be a multiple of --dp (3)"), (shards(6, 2), "The sizes that work: 2, 4, 8.")],
)
def test_an_impossible_layout_is_refused(serve, checkpoint, flags, message):
    server = serve(*flags, model=checkpoint("qwen3"), wait=False)
    assert server.wait() != 0
    assert message in server.log
