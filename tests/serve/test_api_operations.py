"""Keys, CORS, metrics, logs, queues, defaults, draining and the choice of an instance."""

import json
import signal

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from serve.api_support import (
    COMMA,
    ENDLESS,
    TINY,
    TINY_TOKENS,
    anthropic_client,
    connect,
    events_of,
    generate,
    openai_client,
    post,
    request_bytes,
    stream,
    wait_for_requests,
)
from support.server import wait_until

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.sanitized
def test_keys(serve):
    server = serve(*TINY, "--api-key", "user-secret", "--admin-api-key", "admin-secret", "--enable-metrics")

    def status(route, key):
        return server.get(route, headers={"Authorization": f"Bearer {key}"} if key else {}).status_code

    keys = [None, "user-secre", "user-secret", "admin-secret"]
    assert [status("/v1/models", key) for key in keys] == [401, 401, 200, 401]
    assert [status("/flush_cache", key) for key in keys] == [401, 401, 401, 200]
    assert [status(route, None) for route in ("/health", "/health_generate", "/metrics")] == [200] * 3
    assert [status(route, None) for route in ("/health/../server_info", "/%73erver_info", "/nothing")] == [401] * 3

    ask = dict(model="m", messages=HELLO, max_tokens=1)
    assert openai_client(server, "user-secret").chat.completions.create(**ask).choices
    assert anthropic_client(server, "user-secret").messages.create(**ask).usage.output_tokens == 1
    with pytest.raises(openai.AuthenticationError):
        openai_client(server).chat.completions.create(**ask)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(server).messages.create(**ask)

    preflight = server.client.options("/v1/messages", headers={"Access-Control-Request-Headers": "x-api-key"})
    assert preflight.is_success and preflight.headers["access-control-allow-headers"] == "x-api-key"
    assert server.get("/v1/models").headers["access-control-allow-origin"] == "*"

    info = server.get("/server_info", headers={"Authorization": "Bearer user-secret"})
    assert info.json()["internal_states"] and "secret" not in info.text + server.log
    assert info.json()["speculative_algorithm"] is None and info.json()["chunked_prefill_size"] >= 512


@pytest.mark.sanitized
def test_metrics(serve):
    name = 'a "quoted"\\ name\n# on two lines'
    server = serve(*TINY, "--enable-metrics", "--served-model-name", name)
    prompt = list(range(100, 200))
    generate(server, prompt, max_new_tokens=7, ignore_eos=True)
    last = stream(server, "/generate", input_ids=prompt, sampling_params={"max_new_tokens": 3, "ignore_eos": True})[-1]
    server.get("/health_generate")
    samples = [
        sample for family in text_string_to_metric_families(server.get("/metrics").text) for sample in family.samples
    ]
    assert {sample.labels["model_name"] for sample in samples} == {name}

    def value(metric, **labels):
        (found,) = [s.value for s in samples if s.name == f"sglang:{metric}" and s.labels.items() >= labels.items()]
        return found

    assert [value("generation_tokens_total", is_streaming=kind) for kind in ("false", "true")] == [7, 3]
    assert value("prompt_tokens_total", is_streaming="false") == 100
    assert value("cached_tokens_total") == last["meta_info"]["cached_tokens"] > 0
    assert value("time_to_first_token_seconds_bucket", is_streaming="true", le="+Inf") == 1
    assert [value("prompt_tokens_histogram_bucket", le=bound) for bound in ("30.0", "100.0")] == [0, 2]
    assert value("generation_tokens_histogram_sum") == 10
    assert (value("num_running_reqs"), value("max_total_num_tokens")) == (0, TINY_TOKENS)


def test_logs_keep_users_text_on_one_line(serve):
    server = serve(*TINY, "--log-requests", "--decode-log-interval", 1)
    text = "first\n[forged] line\x1b[2J"
    post(server, "/generate", text=text, rid="r\n1", sampling_params={"max_new_tokens": 2, "ignore_eos": True})
    received, finished = (
        json.loads(line[line.index("{") :])
        for line in server.log.split("\n")
        if "Receive: " in line or "Finish: " in line
    )
    assert (received["rid"], received["text"], received["max_new_tokens"]) == ("r\n1", text, 2)
    assert (finished["completion_tokens"], finished["finish_reason"]) == (2, "length")

    with connect(server) as connection:
        connection.sendall(request_bytes("/generate", {"text": "a", "sampling_params": ENDLESS}))
        server.wait_for_log("gen throughput (token/s)")


def test_a_full_queue_is_a_503(serve):
    server = serve(*TINY, "--max-running-requests", 1, "--max-queued-requests", 1)
    request = request_bytes("/generate", {"text": "a", "sampling_params": ENDLESS})
    with connect(server) as running, connect(server) as queued:
        for count, connection in enumerate((running, queued), 1):
            connection.sendall(request)
            wait_for_requests(server, count)
        for streamed in (False, True):
            response = server.post("/v1/completions", {"prompt": "a", "stream": streamed})
            assert (response.status_code, response.json()["message"]) == (503, "The request queue is full.")
        assert server.get("/health_generate").status_code == 200


def test_where_sampling_defaults_come_from(serve, smollm2, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(smollm2 / name)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')

    def variety(server, route, **body):
        choices = post(server, route, messages=HELLO, prompt="a", n=4, max_tokens=2, **body)["choices"]
        return len({json.dumps(choice.get("message") or choice["text"]) for choice in choices})

    server = serve(*TINY, model=tmp_path)
    assert variety(server, "/v1/chat/completions") == 1
    assert variety(server, "/v1/chat/completions", top_k=-1) == variety(server, "/v1/completions") == 4

    preferred = json.dumps({"max_new_tokens": 3, "stop_token_ids": [COMMA]})
    server = serve(*TINY, "--sampling-defaults", "openai", "--preferred-sampling-params", preferred, model=tmp_path)
    assert variety(server, "/v1/chat/completions") == 4
    assert len(generate(server, "a", ignore_eos=True)["output_ids"]) == 3
    assert generate(server, "a", logit_bias={COMMA: 100})["output_ids"] == [COMMA]


def test_bad_preferred_parameters_stop_the_start(serve):
    server = serve(*TINY, "--preferred-sampling-params", '{"top_p": 7}', wait=False)
    assert server.wait() != 0 and "--preferred-sampling-params: top_p" in server.log


def test_the_random_seed_fixes_unseeded_requests(serve):
    def first_output(seed):
        with serve(*TINY, "--random-seed", seed).client as client:
            return client.post("/generate", json={"text": "a", "sampling_params": {"max_new_tokens": 4}}).json()["text"]

    assert first_output(1) == first_output(1) != first_output(2)


def test_profiling(serve, tmp_path):
    server = serve(*TINY)
    assert server.post("/stop_profile").status_code == 400
    assert server.post("/start_profile", {"output_dir": str(tmp_path)}).status_code == 200
    generate(server, "a", max_new_tokens=2)
    assert server.get("/stop_profile").status_code == 200 and any(tmp_path.iterdir())


@pytest.mark.sanitized
def test_draining_finishes_open_requests_and_takes_no_new_ones(serve):
    server = serve(*TINY)
    body = {"text": "a", "stream": True, "rid": "last", "sampling_params": {**ENDLESS, "stream_interval": 100_000}}
    with server.client.stream("POST", "/generate", json=body) as response:
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/health").status_code == 503, "the drain to begin")
        assert "shutting down" in server.post("/generate", {"text": "a"}).json()["message"]
        server.post("/abort_request", {"rid": "last"})
        assert events_of(response.iter_lines())[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.wait() == 0


@pytest.mark.sanitized
def test_instances_are_chosen_by_prefix_then_load(serve):
    server = serve(*TINY, "--dp", 2)

    def place(prompt, headers=None, **fields):
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}, **fields}
        return server.post("/generate", body, headers=headers).json()["meta_info"]

    prompts = [list(range(start, start + 128)) for start in (1000, 2000)]
    homes = [place(prompt)["dp_rank"] for prompt in prompts]
    assert sorted(homes) == [0, 1]
    for index in (1, 1, 0, 0, 1):
        meta = place(prompts[index] + [5])
        assert (meta["dp_rank"], meta["cached_tokens"]) == (homes[index], 128)

    assert place(prompts[0], data_parallel_rank=homes[1])["dp_rank"] == homes[1]
    assert place([5], headers={"X-Data-Parallel-Rank": "1"}, routed_dp_rank=0)["dp_rank"] == 1

    with connect(server) as connection:
        connection.sendall(
            request_bytes(
                "/generate", {"text": "a", "routed_dp_rank": homes[1], "sampling_params": {**ENDLESS, "n": 16}}
            )
        )
        wait_for_requests(server, 16)
        assert [place(prompt)["dp_rank"] for prompt in (prompts[1], [5], [6])] == [homes[0]] * 3
