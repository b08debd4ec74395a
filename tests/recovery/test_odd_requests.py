"""Requests of the kinds that have broken other servers. A bystander decodes beside each, and must not notice."""

import json
import socket

import pytest

from recovery.byte_model import token_of
from recovery.workload import ENDLESS, PROMPT, Pending, loads, metric, request_of, wait_idle, wait_running
from serve.api_support import generate, post, request_bytes, saying, stream, wait_for_requests
from support.server import wait_until

VOCABULARY_SIZE = 259


@pytest.fixture(scope="module")
def quiet_server(serve_for_module, byte_model):
    return serve_for_module("--max-total-tokens", 65536, "--enable-metrics", model=byte_model)


@pytest.fixture
def server(quiet_server, device):
    bystander = Pending(quiet_server, request_of("penalties", ENDLESS))
    wait_running(quiet_server, 1)
    yield quiet_server
    tokens = bystander.end()["output_ids"]
    assert quiet_server.get("/health").status_code == 200
    wait_idle(quiet_server)
    if device == "cpu":
        assert quiet_server.post("/generate", request_of("penalties", len(tokens))).json()["output_ids"] == tokens
        wait_idle(quiet_server)


def complete(server, **fields):
    """The first choice, which is the same streamed and whole."""
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 100, **fields}
    whole = post(server, "/v1/completions", **body)["choices"][0]
    pieces = [event["choices"][0] for event in stream(server, "/v1/completions", **body)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert pieces[-1]["finish_reason"] == whole["finish_reason"]
    return whole


def refusal(server, route, **body):
    reply = server.post(route, body)
    assert reply.status_code == 400, reply.text
    return reply.json()["message"]


def test_logprobs_hold_the_bytes_of_split_characters(server):
    text = "김치 🧑‍🚀🦩 𠮷"
    body = dict(messages=[{"role": "user", "content": "a"}], logprobs=True, **saying(text))
    choices = [event["choices"][0] for event in stream(server, "/v1/chat/completions", **body)]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == text
    entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).removesuffix(b"</s>") == text.encode()


def test_bytes_that_are_no_text(server):
    assert complete(server, max_tokens=2, logit_bias={token_of("\0"): 100})["text"] == "\0\0"
    assert complete(server, max_tokens=3, **saying("a🦩"))["text"] == "a\ufffd"
    lead_then_ascii = {"logit_bias": {token_of("\xe2"): 61, token_of("x"): 60 - 25}, "frequency_penalty": 2}
    text = complete(server, max_tokens=24, **lead_then_ascii)["text"]
    assert "\ufffdx" in text and set(text) == {"\ufffd", "x"}


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": ["five, six"]}, "four, ", "stop"),
        ({"stop": ["five, sixty"]}, "four, five, six, seven", "stop"),
        ({"stop": ["five, six"], "max_tokens": 12}, "four, five, ", "length"),
    ],
)
def test_text_held_for_a_stop_string_is_sent_unless_it_matches(server, fields, text, reason):
    choice = complete(server, **saying("four, five, six, seven"), **fields)
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_edges_of_top_p_and_top_k(server):
    def drawn(**sampling):
        return generate(server, PROMPT, max_new_tokens=8, ignore_eos=True, sampling_seed=1, **sampling)["output_ids"]

    greedy, free = drawn(), drawn(temperature=2)
    assert greedy != free
    for keeps_one in {"top_p": 1e-9}, {"top_k": 1}:
        assert drawn(temperature=2, **keeps_one) == greedy
    for keeps_all in {"top_p": 1}, {"top_k": -1}, {"top_k": 0}, {"top_k": VOCABULARY_SIZE + 1}, {"top_k": 2**31}:
        assert drawn(temperature=2, **keeps_all) == free


def test_seeded_choices_differ_from_each_other_and_not_between_runs(server):
    def texts(**fields):
        body = dict(prompt=PROMPT, temperature=1.2, max_tokens=12, ignore_eos=True, **fields)
        return [choice["text"] for choice in post(server, "/v1/completions", **body)["choices"]]

    first = texts(n=4, seed=7)
    assert len(set(first)) == 4
    assert texts(n=4) != first
    assert texts(n=4, seed=7) == first and texts(n=2, seed=7) == first[:2]


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 1.5}, {"repetition_penalty": 1.3}])
def test_a_penalty_breaks_a_repetition(server, penalty):
    def distinct_tokens(**sampling):
        return len(set(generate(server, "0000", max_new_tokens=26, regex="[a-z]{26}", **sampling)["output_ids"]))

    assert distinct_tokens(**penalty) > distinct_tokens()


def test_impossible_tokens_leave_the_json_strict(server):
    for fields in {"temperature": 0.01}, {"temperature": 1, "top_k": 1}, {"regex": "yes|no"}:
        body = dict(messages=[{"role": "user", "content": "a"}], max_tokens=2, logprobs=True, top_logprobs=10)
        first = post(server, "/v1/chat/completions", **body, **fields)["choices"][0]["logprobs"]["content"][0]
        assert len(first["top_logprobs"]) == 10
        assert all(-9999 <= entry["logprob"] <= 0 for entry in first["top_logprobs"])


def test_prompt_logprobs_after_a_cache_hit(server):
    prompt = [token_of(character) for character in (PROMPT * 4)[7:207]]

    def scores(start):
        body = dict(input_ids=prompt, return_logprob=True, logprob_start_len=start)
        meta = post(server, "/generate", **body, sampling_params={"max_new_tokens": 1})["meta_info"]
        assert [entry[1] for entry in meta["input_token_logprobs"]] == prompt[start:]
        return meta["cached_tokens"], [entry[0] for entry in meta["input_token_logprobs"][1:]]

    _, cold = scores(0)
    for start in 0, 95, 96, 97, 191, 192, 193:
        cached, warm = scores(start)
        assert start - 16 < cached <= start
        assert warm == pytest.approx(cold[start:], abs=0.05)


def test_no_new_tokens(server):
    body = dict(prompt="Verdict: guilty", echo=True, logprobs=1, max_tokens=0)
    choice = complete(server, **body)
    assert (choice["text"], choice["finish_reason"]) == ("Verdict: guilty", "length")
    assert [logprob is None for logprob in choice["logprobs"]["token_logprobs"]] == [True] + [False] * 14
    assert post(server, "/v1/completions", **body)["usage"]["completion_tokens"] == 0


def test_ids_outside_the_vocabulary_and_empty_inputs(server):
    assert f"is {VOCABULARY_SIZE}" in refusal(server, "/generate", input_ids=[5, VOCABULARY_SIZE])
    for key in "-1", "cat", str(VOCABULARY_SIZE):
        assert "logit_bias" in refusal(server, "/v1/completions", prompt="a", logit_bias={key: 1})
    for prompt in "", [], ["ok", ""], [[]]:
        assert "empty" in refusal(server, "/v1/completions", prompt=prompt)
    assert "messages" in refusal(server, "/v1/chat/completions", messages=[])
    assert post(server, "/v1/chat/completions", messages=[{"role": "assistant", "content": "a"}], max_tokens=1)


def test_an_added_token_without_an_embedding_is_refused_only_when_used(deployment):
    path = deployment.model / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": VOCABULARY_SIZE, "content": "<new>"})
    path.write_text(json.dumps(tokenizer))
    server = deployment.add().wait_ready()
    assert str(VOCABULARY_SIZE) in refusal(server, "/generate", text="a <new> b")
    assert generate(server, "a <old> b", max_new_tokens=2, regex="[a-z]{2}")["text"]


@pytest.mark.sanitized
@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_frees_choices_in_every_state(serve, byte_model, streamed):
    flags = ("--max-total-tokens", 512, "--chunked-prefill-size", 4, "--max-running-requests", 3, "--enable-metrics")
    server = serve(*flags, model=byte_model)
    body = request_of("grammar", 400, stream=streamed)
    body["sampling_params"] |= {"n": 64}
    moments = {
        "its grammar to be sent": lambda load: load["num_running_reqs"] + load["num_waiting_reqs"],
        "its prompt to be begun": lambda load: load["num_used_tokens"],
        "a preemption": lambda _: metric(server, "num_retracted_requests_total"),
    }
    for moment, has_come in moments.items():
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request_bytes("/generate", body | {"rid": "leaver"}))
            wait_until(lambda: has_come(loads(server)[0]), moment)  # noqa: B023
        wait_for_requests(server, 0)
        wait_idle(server)
        assert server.post("/abort_request", {"rid": "leaver"}).status_code == 200
        assert server.post("/flush_cache").status_code == 200
