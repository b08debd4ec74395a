"""gpt-oss's message format, end to end. The model is built to say one fixed reply, mark by mark."""

import itertools
import json

import pytest
import tokenizers
import torch
import transformers

from serve.api_support import post

pytestmark = pytest.mark.sanitized

TEMPLATE = """\
{%- for message in messages %}
{%- if message.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>{% endif %}
{{- '<|start|>' + message.role + '<|message|>' + (message.content or '') + '<|end|>' }}
{%- endfor %}<|start|>assistant"""
MARKS = ["<|return|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]
# Each token is followed by the next, so no token can come twice: the second header is spelled with ordinary ones.
SCRIPT = ["assistant", "<|channel|>", "analysis", "<|message|>", "Hmm.", "<|end|>", "<|start|>"]
SCRIPT += ["assistant to=functions.weather<|channel|>commentary json", '<|message|>{"city": "Oslo"}', "<|call|>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]},
        },
    }
]
ASK = [{"role": "user", "content": "Weather?"}]


def write_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKS)
    tokenizer.add_tokens([token for token in SCRIPT if token not in MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    tokenizer = write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = transformers.GptOssConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        eos_token_id=tokenizer.token_to_id("<|return|>"),
    )
    model = transformers.GptOssForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(1.0 if "norm" in name else 0.0)
    for column, (token, follower) in enumerate(itertools.pairwise(map(tokenizer.token_to_id, SCRIPT))):
        model.model.embed_tokens.weight[token, column] = 1
        model.lm_head.weight[follower, column] = 1
    # The runner-up, for a test that forbids the scripted call: a header that ends in the mark itself.
    model.lm_head.weight[tokenizer.token_to_id("<|message|>"), SCRIPT.index("<|start|>")] = 0.5
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(serve_for_module, folder):
    return serve_for_module("--context-length", 512, "--constrained-json-disable-any-whitespace", model=folder)


def chat(server, **fields):
    return post(server, "/v1/chat/completions", model="m", messages=ASK, temperature=0, max_tokens=64, **fields)


def test_reasoning_and_a_call(server, client):
    ask = dict(model="m", messages=ASK, tools=TOOLS, temperature=0, max_tokens=64)
    reply = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask) as events:
        streamed = events.get_final_completion()
    for (choice,) in (reply.choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.finish_reason) == ("Hmm.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        assert not choice.message.content
    assert reply.usage.completion_tokens == len(SCRIPT) - 1


def test_a_call_to_a_tool_that_was_not_offered_is_content(server):
    message = chat(server)["choices"][0]["message"]
    assert message["reasoning_content"] == "Hmm."
    assert "functions.weather" in message["content"]
    assert "Oslo" in message["content"]


@pytest.fixture
def no_scripted_call(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {str(tokenizer.token_to_id(SCRIPT[SCRIPT.index("<|start|>") + 1])): -100}


def test_a_grammar_binds_the_message_after_the_reasoning(server, no_scripted_call):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1, 2]]}}}
    message = chat(server, response_format=form, logit_bias=no_scripted_call)["choices"][0]["message"]
    assert (message["reasoning_content"], json.loads(message["content"])) == ("Hmm.", [1, 2])


def test_a_forced_call_follows_the_reasoning(server, no_scripted_call):
    choice = {"type": "function", "function": {"name": "weather"}}
    message = chat(server, tools=TOOLS, tool_choice=choice, logit_bias=no_scripted_call)["choices"][0]["message"]
    assert message["reasoning_content"] == "Hmm."
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Rome"}


def test_earlier_reasoning_reaches_the_template(server):
    earlier = {"role": "assistant", "reasoning_content": "Because.", "content": "Rain."}
    tokens = post(server, "/tokenize", messages=[*ASK, earlier])["tokens"]
    text = post(server, "/detokenize", tokens=tokens, skip_special_tokens=False)["text"]
    assert "analysis<|message|>Because.<|end|>" in text
