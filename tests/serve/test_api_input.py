"""Bad input gets a message that names its cause, and odd but valid input is served."""

import json

import pytest

from serve.api_support import CONTEXT_TOKENS, TINY, VOCABULARY_SIZE, generate, post, stream

pytestmark = pytest.mark.sanitized

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
SOUND = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "/abort_request": {"rid": "a"},
    "/parse_function_call": {"text": "a", "tools": TOOLS, "tool_call_parser": "qwen"},
    "/separate_reasoning": {"text": "a", "reasoning_parser": "qwen3"},
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(*TINY, "--context-length", CONTEXT_TOKENS)


def refusal(server, route, **request):
    response = server.client.post(route, **request)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature must be in [0,"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"temperature": "warm"}, "temperature must be a number"),
        ({"top_p": 0}, "top_p must be in (0, 1], got 0."),
        ({"top_k": -2}, "top_k must be at least -1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2**70}, "maximum context length of 8192 tokens"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens (3)"),
        ({"n": 0}, "n must be between 1 and 1024"),
        ({"stop": [1]}, "stop must be a string or an array of strings"),
        ({"stop": ["a"] * 2000}, "stop"),
        ({"stop_regex": "(a"}, "(a"),
        ({"stop_token_ids": [VOCABULARY_SIZE]}, "stop_token_ids[0] is 49152"),
        ({"stop_token_ids": list(range(256))}, "stop_token_ids has 256 ids"),
        ({"logit_bias": {"100257": -100}}, 'logit_bias has the key "100257"'),
        ({"logit_bias": {"07": 1}}, 'logit_bias has the key "07"'),
        ({"logit_bias": {"7": 1e300}}, "logit_bias for token 7"),
        ({"logit_bias": {str(token): 1 for token in range(1025)}}, "the limit is 1024"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "second constraint"),
        ({"regex": "a" * (2**20 + 1)}, "regex has 1048577 bytes"),
    ],
)
def test_bad_sampling(server, fields, cause):
    assert cause in refusal(server, "/generate", content=json.dumps({"text": "a", "sampling_params": fields}))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("/generate", {"text": None}, "text or input_ids"),
        ("/generate", {"text": ["ok", ""]}, "Prompt 1: The prompt is empty"),
        ("/generate", {"input_ids": []}, "empty"),
        ("/generate", {"input_ids": [5, -1]}, "input_ids[1] is -1"),
        ("/generate", {"input_ids": [[5], [2**32 + 5]]}, "Prompt 1: input_ids[0] is 4294967301"),
        (
            "/generate",
            {"input_ids": [5] * CONTEXT_TOKENS},
            "The input (8192 tokens) is longer than the model's context",
        ),
        # What follows a prompt that is too long is not even read.
        ("/generate", {"input_ids": [[5] * CONTEXT_TOKENS, [-1]]}, "Prompt 0: The input (8192 tokens)"),
        ("/v1/score", {"items": ["1" * CONTEXT_TOKENS, [1]]}, "Prompt 0: The input (8193 tokens)"),
        # Its start has few tokens for its size.
        ("/generate", {"text": " international" * 10000 + " a" * 2**20}, "The input (over 16384 tokens)"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params has 1 values for 2 prompts"),
        ("/generate", {"text": ["a", "b"], "rid": ["x", "x"]}, 'The rid "x" is already in flight'),
        ("/generate", {"text": ["a"] * 65, "sampling_params": {"n": 1024}}, "66560 sequences"),
        ("/generate", {"return_logprob": True, "top_logprobs_num": 129}, "top_logprobs_num"),
        ("/generate", {"return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ("/generate", {"return_hidden_states": True}, "--enable-return-hidden-states"),
        ("/generate", {"data_parallel_rank": 1}, "data_parallel_rank must be between 0 and 0"),
        ("/generate", {"lora_path": "mine"}, "lora_path"),
        ("/generate", {"image_data": ["cat.png"]}, "image_data"),
        ("/generate", {"bootstrap_room": 0}, "bootstrap_room"),
        ("/generate", {"custom_logit_processor": "gASV"}, "custom_logit_processor"),
        ("/v1/completions", {"prompt": 7}, "prompt must be"),
        ("/v1/completions", {"best_of": 3}, "best_of"),
        ("/v1/completions", {"response_format": {"type": "yaml"}}, "response_format"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "tool"),
        ("/v1/chat/completions", {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "other"),
        ("/v1/chat/completions", {"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "second constraint"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"top_logprobs": 2}, "top_logprobs"),
        ("/v1/responses", {"n": 2}, "n must be 1"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"messages": [{"role": "robot", "content": "a"}]}, "messages[0]: role"),
        ("/v1/score", {"label_token_ids": []}, "label_token_ids"),
        ("/v1/score", {"items": [[1]]}, "must all be strings"),
        ("/detokenize", {"tokens": [VOCABULARY_SIZE]}, "tokens[0]"),
    ],
)
def test_bad_field(server, route, fields, cause):
    assert cause in refusal(server, route, json=SOUND[route] | fields)
    post(server, route, **SOUND[route])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "Invalid JSON"),
        (b'{"text": "\xff"}', "Invalid JSON"),
        (b"[" * 100000, "deep"),
        (b"[]", "must be an object"),
        (b'{"a": [' + b"{}," * 2**20 + b"1]}", "arrays or objects"),
        (b"{'\"': [" + b"{}," * 2**20 + b"1]}", "arrays or objects"),
    ],
    ids=["cut", "not-utf8", "deep", "array", "many-objects", "behind-a-single-quoted-key"],
)
def test_malformed_body(server, content, cause):
    for route in SOUND:
        assert cause in refusal(server, route, content=content)


def test_json_within_strings_is_bounded_too(server):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": [' + "{}," * 2**19 + "1]}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}] * 2
    message = refusal(server, "/v1/chat/completions", json={"messages": messages})
    assert "arguments holds 1048576 values and 1048580 arrays or objects" in message


def test_too_many_stop_regexes_over_all_choices(server):
    body = {"prompt": "a", "n": 1024, "stop_regex": ["b"] * 17}
    assert "stop_regex has 17408 entries" in refusal(server, "/v1/completions", json=body)


def test_oversized_body(server):
    assert server.get("/health").status_code == 200  # so that the connection is a reused one
    response = server.client.post("/generate", content=b" " * (64 * 2**20 + 1))
    assert response.status_code == 413
    assert "64 MiB" in response.json()["error"]["message"]


FIELDS = """
    text input_ids prompt messages input query items tokens sampling_params stream stream_options rid model n stop
    stop_sequences seed logit_bias logprobs top_logprobs token_ids_logprob return_logprob return_hidden_states echo
    tools tool_choice response_format chat_template_kwargs reasoning reasoning_effort instructions
    previous_response_id system thinking output_config priority cache_salt label_token_ids json_schema
"""


@pytest.mark.parametrize("route", SOUND)
def test_no_value_of_any_type_fails_the_server(server, route):
    values = [
        True,
        -1,
        1e308,
        "",
        "\0",
        [],
        [None],
        [[]],
        [{}],
        [{"type": 1, "role": "user", "content": [None]}],
        {"type": []},
    ]
    for field in FIELDS.split():
        for value in values:
            response = server.post(route, SOUND[route] | {field: value})
            assert response.status_code in (200, 400, 404), (field, value, response.text)


def test_a_native_stream_reports_a_bad_value_as_an_event(server):
    (event,) = stream(server, "/generate", text="a", sampling_params={"top_p": 2})
    assert event["error"].items() >= {"code": 400, "type": "invalid_request_error", "retryable": False}.items()


@pytest.mark.parametrize(
    ("route", "feature"),
    [("/v1/classify", "labels"), ("/slow_down", "slowing"), ("/update_weights_from_ipc", "from_disk")],
)
def test_a_route_that_only_sglang_has(server, route, feature):
    assert feature in refusal(server, route, json={})


def test_unknown_route_and_wrong_method(server):
    response = server.get("/v1/nothing")
    assert response.status_code == 404 and "/v1/nothing" in response.json()["message"]
    response = server.get("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST, PUT")


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 2**31},
        {"top_k": 0},
        {"top_p": 1e-300},
        {"max_new_tokens": 2.0},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {"7": float("-inf")}},
        {"stop": [], "regex": "", "sampling_seed": -1, "made_up": 1},
    ],
)
def test_edges_are_served(server, fields):
    body = {"text": "a", "lora_path": [None], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True, **fields}}
    response = server.client.post("/generate", content=b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert len(response.json()["output_ids"]) == 2


def test_invalid_utf8_from_the_model(server):
    lead_byte = post(server, "/tokenize", prompt="김")["tokens"][0]
    assert generate(server, "a", max_new_tokens=2, logit_bias={lead_byte: 100})["text"] == "\ufffd\ufffd"


def test_the_last_tokens_of_the_context(serve):
    server = serve(*TINY, "--context-length", 64)
    assert len(generate(server, [5] * 56, max_new_tokens=8, ignore_eos=True)["output_ids"]) == 8
    for unset in ({}, {"max_new_tokens": None}):
        assert len(generate(server, [5] * 60, ignore_eos=True, **unset)["output_ids"]) == 4
    message = refusal(server, "/generate", json={"input_ids": [5] * 57, "sampling_params": {"max_new_tokens": 8}})
    assert "of 64 tokens. The input has 57 tokens and max_new_tokens is 8." in message


def test_auto_truncation(serve):
    server = serve(*TINY, "--context-length", 64, "--allow-auto-truncate")
    meta = generate(server, [5] * 100, max_new_tokens=50, ignore_eos=True)["meta_info"]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (63, 1)
