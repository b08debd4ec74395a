"""Reasoning and tool calls through all three chat APIs. A regex dictates what the model writes."""

import json
import re
from pathlib import Path

import pytest

from serve.api_support import COMMA, TINY, post, saying

pytestmark = pytest.mark.sanitized

TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}
{% endif %}
{%- for message in messages %}{{ message.role }}: {{ message.reasoning_content or '' }}|{{ message.content }}
{%- for call in message.tool_calls or [] %}|{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{{ '' }}
{% endfor %}assistant: {% if think_first %}<think>{% endif %}"""
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = [{"city": 'Pa"ris'}, {}]
CALLS = "".join(f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': a})}\n</tool_call>" for a in ARGUMENTS)
REPLY = saying(f"<think>Hmm.</think>Let me look.{CALLS}")
ASK = [{"role": "user", "content": "Weather?"}]


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATE)
    return serve_for_module(
        *TINY, "--chat-template", template, "--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"
    )


def chat_prompt_tokens(server, messages):
    return post(server, "/tokenize", messages=messages, tools=CHAT_TOOLS)["count"]


def whole_conversation():
    """The history that each API's own form of the reply and of two results must amount to."""
    calls = [{"type": "function", "function": {"name": "weather", "arguments": a}} for a in ARGUMENTS]
    reply = {"role": "assistant", "reasoning_content": "Hmm.", "content": "Let me look.", "tool_calls": calls}
    return [*ASK, reply, *[{"role": "tool", "content": "Sunny"}] * 2]


def test_chat(server, client):
    ask = dict(model="m", messages=ASK, tools=CHAT_TOOLS, extra_body=REPLY)
    reply = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask) as events:
        streamed = events.get_final_completion()
    for (choice,) in (reply.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hmm.",
            "Let me look.",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < reply.usage.reasoning_tokens <= len("<think>Hmm.</think>")

    message = reply.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    again = client.chat.completions.create(
        model="m", messages=[*ASK, message, *results], tools=CHAT_TOOLS, max_tokens=1
    )
    assert again.usage.prompt_tokens == chat_prompt_tokens(server, whole_conversation())


def test_parsing_can_be_turned_off(client):
    fields = {**REPLY, "separate_reasoning": False}
    reply = client.chat.completions.create(
        model="m", messages=ASK, tools=CHAT_TOOLS, tool_choice="none", extra_body=fields
    )
    (choice,) = reply.choices
    assert choice.message.content == f"<think>Hmm.</think>Let me look.{CALLS}"
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_reasoning_in_one_piece(client):
    fields = {**saying("<think>One two three four.</think>Done"), "stream_reasoning": False}
    chunks = client.chat.completions.create(model="m", messages=ASK, stream=True, extra_body=fields)
    assert [text for chunk in chunks if (text := chunk.choices[0].delta.reasoning_content)] == ["One two three four."]


def test_a_template_that_opens_the_reasoning(client):
    fields = {"chat_template_kwargs": {"think_first": True}, "ignore_eos": True}
    reply = client.chat.completions.create(model="m", messages=ASK, max_tokens=5, seed=1, extra_body=fields)
    assert reply.choices[0].message.reasoning_content and not reply.choices[0].message.content
    assert reply.usage.reasoning_tokens == 5


def test_responses(server, client):
    ask = dict(model="m", tools=[{"type": "function", **FUNCTION}])
    reply = client.responses.create(**ask, input=ASK, extra_body=REPLY)
    with client.responses.stream(**ask, input=ASK, extra_body=REPLY) as events:
        streamed = events.get_final_response()
    for reasoning, message, *calls in (reply.output, streamed.output):
        assert (reasoning.content[0].text, message.content[0].text) == ("Hmm.", "Let me look.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in reply.output[2:]
    ]
    for history in (dict(input=[*ASK, *reply.output, *results]), dict(input=results, previous_response_id=reply.id)):
        again = client.responses.create(**ask, **history, max_output_tokens=1)
        assert again.usage.input_tokens == chat_prompt_tokens(server, whole_conversation())


def test_anthropic(server, claude):
    ask = dict(model="m", tools=[{"name": "weather", "input_schema": FUNCTION["parameters"]}])
    reply = claude.messages.create(**ask, messages=ASK, max_tokens=500, extra_body=REPLY)
    with claude.messages.stream(**ask, messages=ASK, max_tokens=500, extra_body=REPLY) as events:
        streamed = events.get_final_message()
    for message in (reply, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hmm.", "Let me look.", "tool_use")
        assert [call.input for call in calls] == ARGUMENTS

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in reply.content[2:]]
    history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert claude.messages.count_tokens(**ask, messages=history).input_tokens == chat_prompt_tokens(
        server, whole_conversation()
    )


def test_a_grammar_waits_for_the_end_of_the_reasoning(serve, smollm2, tmp_path):
    """Here </think> is one token, and a special one, as it is for real reasoning models."""
    end_of_reasoning = 3
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_text((smollm2 / name).read_text().replace("<repo_name>", "</think>"))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    server = serve(*TINY, "--reasoning-parser", "qwen3", model=tmp_path)

    def message(**fields):
        ask = dict(messages=ASK, chat_template_kwargs={"think_first": True}, max_tokens=5, temperature=0, regex="Done")
        reply = post(server, "/v1/chat/completions", **ask, **fields)["choices"][0]["message"]
        return reply["reasoning_content"], reply["content"]

    assert message(logit_bias={COMMA: 100}) == (",,,,,", "")
    assert message(logit_bias={end_of_reasoning: 100}) == (None, "Done")


def test_parse_function_call(server):
    tools = [{"type": "function", "function": {"name": "other"}}, *CHAT_TOOLS]
    reply = post(server, "/parse_function_call", text=f"Let me look.{CALLS}", tools=tools)
    assert reply["normal_text"] == "Let me look."
    calls = [(call["tool_index"], call["name"], json.loads(call["parameters"])) for call in reply["calls"]]
    assert calls == [(1, "weather", arguments) for arguments in ARGUMENTS]
    reply = post(server, "/parse_function_call", text="[other(a=1)]", tools=tools, tool_call_parser="pythonic")
    assert json.loads(reply["calls"][0]["parameters"]) == {"a": 1}
    response = server.post("/parse_function_call", {"text": "a", "tool_call_parser": "made-up"})
    assert response.status_code == 400 and "made-up" in response.text


@pytest.mark.parametrize(("parser", "opening"), [(None, "<think>"), ("deepseek-r1", ""), ("deepseek-r1", "<think>")])
def test_separate_reasoning(server, parser, opening):
    reply = post(server, "/separate_reasoning", text=f"{opening}Hmm.</think>Yes.", reasoning_parser=parser)
    assert reply == {"reasoning_text": "Hmm.", "text": "Yes."}


def peak_resident_bytes(server):
    """Summed over the server's processes."""
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{c}/status").read_text())[1]) << 10 for c in children)


def test_choices_share_one_copy_of_the_tools(server):
    tools = [{"type": "function", "function": {"name": "f", "description": "a" * 2**20}}]
    before = peak_resident_bytes(server)
    reply = post(server, "/v1/chat/completions", input_ids=[5], tools=tools, n=512, max_tokens=0)
    assert len(reply["choices"]) == 512
    assert 0 < before <= peak_resident_bytes(server) < before + 2**28
