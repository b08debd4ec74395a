"""What the tests of the HTTP API share."""

import json
import re
import socket

import anthropic
import openai
import pytest

from support.server import wait_until

# SmolLM2's tokenizer on a very small model with random weights, for the tests that need many tokens and no sense.
TINY_SHAPE = dict(
    num_hidden_layers=1, hidden_size=64, intermediate_size=128, num_attention_heads=1, num_key_value_heads=1
)
TINY_SHAPE["max_position_embeddings"] = TINY_TOKENS = 2**17
TINY = (
    "--load-format",
    "dummy",
    "--json-model-override-args",
    json.dumps(TINY_SHAPE),
    "--max-total-tokens",
    TINY_TOKENS,
)

COUNT = "1, 2, 3, 4, 5,"  # SmolLM2 goes on " 6, 7, 8," by a wide margin, three tokens to a number.
QUESTION = "What is the capital of France? Answer in one sentence."
COMMA, END_OF_TURN, VOCABULARY_SIZE, CONTEXT_TOKENS = 28, 2, 49152, 8192
# For TINY: more tokens than any device makes while a test waits.
ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def post(server, route, **body):
    response = server.post(route, body)
    assert response.status_code == 200, response.text
    return strict_json(response.content.decode())


def generate(server, prompt, **sampling):
    key = "text" if isinstance(prompt, str) else "input_ids"
    return post(server, "/generate", **{key: prompt}, sampling_params={"temperature": 0, **sampling})


def events_of(lines):
    *events, last = [line for line in lines if line]
    assert last == "data: [DONE]"
    return [strict_json(event.removeprefix("data: ")) for event in events]


def stream(server, route, **body):
    response = server.post(route, {**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return events_of(response.text.splitlines())


def openai_client(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0)


def anthropic_client(server, api_key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0)


def saying(text):
    """The fields that make any model write exactly `text`."""
    return {"regex": re.sub(r"[\\.*+?^$|()\[\]{}]", r"\\\g<0>", text).replace("\n", r"\n")}


def request_bytes(route, body, version="1.1"):
    content = json.dumps(body).encode()
    return f"POST {route} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def connect(server, receive_buffer_bytes=None):
    connection = socket.socket()
    if receive_buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", server.port))
    return connection


def open_requests(server):
    return sum(instance["num_reqs"] for instance in server.get("/get_load").json())


def wait_for_requests(server, count):
    wait_until(lambda: open_requests(server) == count, f"{count} open requests", seconds=60)
