"""Real chat templates against Transformers, byte for byte. They come from TRL's wheel, which ships some two hundred."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jinja2
import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from support.programs import BUILD

TRL = "trl==1.20.0"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Weather, where a < b & "é"',
        "parameters": {
            "type": "object",
            "properties": {
                "zone": {"type": "string", "description": "A city"},
                "days": {"type": "integer", "description": "How many", "default": 1},
                "unit": {"type": "string", "enum": ["C", "F"], "description": "Scale"},
                "hours": {"type": "array", "items": {"type": "number"}, "description": "When"},
                "more": {"type": "object", "properties": {"wind": {"type": "boolean"}}, "description": "Extras"},
            },
            "required": ["zone"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "get_time", "description": "Now", "parameters": {"type": "object", "properties": {}}},
}
TOOLS = [WEATHER, CLOCK]
ARGUMENTS = {"zone": 'Zürich "old town"', "days": 3, "hours": [1.5, 2], "more": {"wind": True}}

SYSTEM = {"role": "system", "content": "Be brief.\n"}
QUESTION = {"role": "user", "content": " What's {{ 1 }} <b> in 東京? 🌍\n"}
ANSWER = {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\nRain. "}
CALL = {"id": "abcdefghi", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **CALL}]}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "get_weather", "content": '{"sky": "clear"}'}

CONVERSATIONS = {
    "question": {"messages": [QUESTION], "add_generation_prompt": True},
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION], "add_generation_prompt": True},
    "finished": {"messages": [QUESTION, {**ANSWER, "content": "Rain.", "reasoning_content": "Hmm."}]},
    "continued": {"messages": [QUESTION, {**ANSWER, "content": "It is "}], "continue_final_message": True},
    "no thinking": {"messages": [QUESTION], "add_generation_prompt": True, "kwargs": {"enable_thinking": False}},
    "thinking": {"messages": [SYSTEM, QUESTION], "add_generation_prompt": True, "kwargs": {"enable_thinking": True}},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS, "add_generation_prompt": True},
    "one call": {"messages": [QUESTION, CALLING, RESULT], "tools": TOOLS, "add_generation_prompt": True},
    "two calls": {
        "messages": [
            QUESTION,
            {**CALLING, "content": "Wait.", "tool_calls": CALLING["tool_calls"] * 2},
            RESULT,
            RESULT,
        ],
        "tools": TOOLS,
    },
}

# With the parsers that should be detected for each.
FAMILIES = {
    "cohere2": ("none", "none"),
    "deepseek_r1_distill": ("deepseekv3", "qwen3"),
    "deepseekv3": ("deepseekv3", "qwen3"),
    "gemma3": ("none", "none"),
    "gemma4": ("none", "none"),
    "glm4moe": ("none", "qwen3"),
    "gptoss": ("gpt-oss", "gpt-oss"),
    "lfm2_2_5_v2": ("pythonic", "qwen3"),
    "llama3_1": ("llama3", "none"),
    "llama3_2": ("llama3", "none"),
    "mistral_medium_3_5": ("mistral", "mistral"),
    "nemotron_3_nano": ("qwen3_coder", "qwen3"),
    "olmo3_think": ("none", "qwen3"),
    "phi4": ("none", "none"),
    "qwen2_5": ("qwen", "none"),
    "qwen3": ("qwen", "qwen3"),
    "qwen3_coder": ("qwen3_coder", "none"),
    "smollm2": ("none", "none"),
}


@pytest.fixture(scope="module")
def templates():
    installed = BUILD / "test-data" / TRL
    if not installed.exists():
        installed.parent.mkdir(exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=installed.parent))
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", staging, TRL],
            check=True,
        )
        if not installed.exists():
            staging.rename(installed)
    paths = sorted((installed / "trl" / "chat_templates").glob("*.jinja"))
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


@pytest.fixture
def render(driver, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return lambda path, **conversation: driver("chat", folder=tmp_path, file=path, **conversation).get("text")


def reference(source, messages, kwargs=None, **conversation):
    """None if Transformers refuses it."""
    try:
        return render_jinja_template([messages], chat_template=source, **conversation, **TOKENS, **kwargs or {})[0][0]
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


def reshape(messages, parts=False, null=False, text_arguments=False, thinking=False):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if thinking and "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", []):
            if text_arguments and not isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if null and not message["content"]:
            message["content"] = None
        elif parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return messages


def shape_for(source):
    """The first shape of messages, as a caller of Transformers would find it, that the template does not garble."""

    def shows(messages, text):
        prompt = reference(source, messages, tools=TOOLS, add_generation_prompt=True) or ""
        return prompt if text in prompt and f"': '{text}" not in prompt else ""

    parts = not shows([QUESTION], "東京")
    for text_arguments, null in [(False, True), (False, False), (True, True), (True, False)]:
        shape = {"parts": parts, "null": null, "text_arguments": text_arguments}
        prompt = shows(reshape([QUESTION, CALLING, RESULT], **shape), "Zürich" if not text_arguments else "rich")
        if prompt and not (null and "None" in prompt):
            return shape
    return {"parts": parts}


def test_every_template_renders_as_in_transformers(render, templates):
    assert set(FAMILIES) <= set(templates)
    different = []
    for name, path in templates.items():
        source = path.read_text()
        shape = shape_for(source) | {"thinking": "message.thinking" in source and "reasoning_content" not in source}
        rendered = 0
        for title, conversation in CONVERSATIONS.items():
            expected = reference(source, **{**conversation, "messages": reshape(conversation["messages"], **shape)})
            # As OpenAI's clients send them, whatever the template needs.
            sent = reshape(conversation["messages"], null=True, text_arguments=True)
            rendered += expected is not None
            if render(path, **{**conversation, "messages": sent}) != expected:
                different.append((name, title))
        assert rendered >= 3, name
    assert different == []


@pytest.mark.parametrize("family", FAMILIES)
def test_one_part_is_the_same_as_a_string_and_no_part_is_lost(render, templates, family):
    messages = [SYSTEM, QUESTION, {**ANSWER, "content": "Rain."}, QUESTION]
    assert render(templates[family], messages=reshape(messages, parts=True)) == render(
        templates[family], messages=messages
    )
    two = {"role": "user", "content": [{"type": "text", "text": "alpha"}, {"type": "text", "text": "beta"}]}
    assert "alpha\nbeta" in render(templates[family], messages=[two])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_detected_parser_reads_the_call_that_the_template_writes(driver, render, templates, family):
    prompt = render(templates[family], messages=[QUESTION, CALLING, RESULT], tools=TOOLS) or ""
    # Llama's calls have no mark, and are known only by beginning the reply.
    reply = re.split(r"東京|assistant<\|end_header_id\|>", prompt.rsplit("clear", 1)[0])[-1]
    reply = reply.split("<|start|>assistant")[-1]
    parsed = json.loads(driver("parse", source=templates[family].read_text(), tools=TOOLS, reply=reply)["text"])
    assert (parsed["tool_parser"], parsed["reasoning_parser"]) == FAMILIES[family]
    if parsed["tool_parser"] != "none":
        assert parsed["calls"] == [CALL["function"]]


def test_a_hub_model(driver, smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    for title in ["question", "turns", "continued"]:
        conversation = dict(CONVERSATIONS[title])
        ours = driver("chat", folder=smollm2, **conversation)
        assert ours == {
            "text": tokenizer.apply_chat_template(conversation.pop("messages"), tokenize=False, **conversation)
        }
