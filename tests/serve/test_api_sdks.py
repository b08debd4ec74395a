"""The official OpenAI and Anthropic clients, on a real model."""

import json

import anthropic
import jsonschema
import openai
import pytest

from serve.api_support import COUNT, QUESTION

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": QUESTION}]
ANSWER = "The capital of France is Paris."
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module("--served-model-name", "org/smol", "--enable-cache-report", "--max-total-tokens", 8192)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["org/smol"]
    assert client.models.retrieve("org/smol").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="other") as caught:
        client.models.retrieve("other")
    assert caught.value.code == "model_not_found"


def test_completion(client):
    ask = dict(model="any", prompt=[COUNT, "a, b, c, d, e,"], temperature=0, max_tokens=2, n=2)
    reply = client.completions.create(**ask)
    assert [choice.text for choice in reply.choices] == [" 6", " 6", " f,", " f,"] and reply.model == "any"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 8)

    *chunks, last = client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    texts = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == i) for i in range(4)]
    assert texts == [choice.text for choice in reply.choices]
    assert not last.choices and last.usage.total_tokens == 32


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(client, max_tokens):
    ask = dict(model="m", prompt=COUNT, temperature=0, max_tokens=max_tokens, echo=True, logprobs=2)
    (choice,) = client.completions.create(**ask).choices
    logprobs = choice.logprobs
    assert choice.text == "".join(logprobs.tokens) == COUNT + " 6"[:max_tokens]
    assert all(
        choice.text.startswith(token, at) for token, at in zip(logprobs.tokens, logprobs.text_offset, strict=True)
    )
    assert logprobs.token_logprobs[0] is None and all(len(top) == 2 for top in logprobs.top_logprobs[1:])

    chunks = [chunk.choices[0] for chunk in client.completions.create(**ask, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == logprobs.text_offset


def test_characters_split_across_tokens(client):
    ask = dict(model="m", prompt="🦩김 " * 6 + "🦩", temperature=0, max_tokens=10)
    text = "".join(chunk.choices[0].text for chunk in client.completions.create(**ask, stream=True))
    assert text == client.completions.create(**ask).choices[0].text and text.startswith("김 🦩")


def test_chat(client):
    ask = dict(model="m", messages=MESSAGES, temperature=0, logprobs=True, top_logprobs=2)
    reply = client.chat.completions.create(**ask)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.prompt_tokens) == (ANSWER, "stop", 42)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == ANSWER + "<|im_end|>"

    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as events:
        streamed = events.get_final_completion()
    assert streamed.choices[0].message.content == ANSWER and streamed.usage.prompt_tokens_details.cached_tokens > 0
    tokens = [entry.token for entry in streamed.choices[0].logprobs.content]
    assert tokens == [entry.token for entry in choice.logprobs.content]


def test_chat_error(client):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(model="m", messages=MESSAGES, top_p=2)
    with pytest.raises(openai.BadRequestError):  # found only by the worker, yet before the stream's headers
        client.chat.completions.create(model="m", messages=MESSAGES, stream=True, extra_body={"regex": "(ab"})


def test_structured_output(client):
    ask = dict(model="m", temperature=0)
    named = {"name": "city", "schema": CITY}
    chat = client.chat.completions.create(
        **ask, messages=MESSAGES, response_format={"type": "json_schema", "json_schema": named}
    )
    response = client.responses.create(**ask, input=QUESTION, text={"format": {"type": "json_schema", **named}})
    for text in (chat.choices[0].message.content, response.output_text):
        jsonschema.validate(json.loads(text), CITY)


def test_forced_tool_calls(client, claude):
    function = {"name": "locate", "parameters": CITY}
    (choice,) = client.chat.completions.create(
        model="m",
        messages=MESSAGES,
        temperature=0,
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        parallel_tool_calls=False,
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "locate")
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    (item,) = client.responses.create(
        model="m",
        input=QUESTION,
        temperature=0,
        tools=[{"type": "function", **function}],
        tool_choice={"type": "function", "name": "locate"},
    ).output
    jsonschema.validate(json.loads(item.arguments), CITY)

    message = claude.messages.create(
        model="m",
        messages=MESSAGES,
        max_tokens=60,
        tools=[{"name": "locate", "input_schema": CITY}],
        tool_choice={"type": "tool", "name": "locate"},
        extra_body={"temperature": 0},
    )
    assert message.stop_reason == "tool_use"
    jsonschema.validate(message.content[0].input, CITY)


def test_responses(client):
    reply = client.responses.create(model="m", input=QUESTION, temperature=0)
    assert (reply.status, reply.output_text, reply.usage.input_tokens) == ("completed", ANSWER, 42)
    with client.responses.stream(model="m", input=QUESTION, temperature=0) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == ANSWER
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))

    cut = client.responses.create(model="m", input=QUESTION, temperature=0, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_stored_responses(client):
    first = client.responses.create(model="m", input=QUESTION, temperature=0)
    assert client.responses.retrieve(first.id) == first
    second = client.responses.create(
        model="m", input="And of Italy?", previous_response_id=first.id, temperature=0, max_output_tokens=8, store=False
    )
    assert "Italy" in second.output_text and second.usage.input_tokens > first.usage.total_tokens
    client.responses.delete(first.id)
    for gone in (first, second):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            client.responses.retrieve(gone.id)


def test_anthropic(claude):
    ask = dict(model="m", messages=MESSAGES, max_tokens=30, extra_body={"temperature": 0})
    with claude.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == ANSWER
        streamed = stream.get_final_message()
    for message in (claude.messages.create(**ask), streamed):
        assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (ANSWER, "end_turn", 8)
        assert message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0) == 42
    assert claude.messages.count_tokens(model="m", messages=MESSAGES).input_tokens == 42


def test_anthropic_prefill_and_stop_sequence(claude):
    messages = [{"role": "user", "content": "Count to twenty."}, {"role": "assistant", "content": COUNT}]
    message = claude.messages.create(
        model="m", messages=messages, max_tokens=30, stop_sequences=[", 8"], extra_body={"temperature": 0}
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 6, 7", "stop_sequence", ", 8")


def test_anthropic_error(claude):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image") as caught:
        claude.messages.create(model="m", messages=[{"role": "user", "content": [image]}], max_tokens=5)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
