"""`sluice chat` and `sluice batch` with SmolLM2, on a server that runs and on one that they start."""

import json
import signal
import subprocess

import psutil
import pytest

from support.server import wait_until
from terminal.driving import Terminal, running, sluice

KEY = "the-key"
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module("--api-key", KEY)
    server.client.headers["Authorization"] = f"Bearer {KEY}"
    return server


@pytest.fixture(scope="module")
def answer(server):
    text = server.post("/v1/chat/completions", CHAT).json()["choices"][0]["message"]["content"]
    assert "Paris" in text
    return text


@pytest.fixture
def own(smollm2, device):
    return smollm2, "--device", device, "--cpu-threads", 1


def write_requests(path, requests):
    lines = (
        {"custom_id": str(i), "method": "POST", "url": url, "body": body} for i, (url, body) in enumerate(requests)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_chat_needs_the_key_and_prints_the_servers_answer(server, answer):
    command = ("chat", "--port", server.port, "--temperature", 0, "--max-tokens", 8)
    assert "wants a key" in sluice(*command, given=QUESTION, status=1)[1]
    assert "has another key" in sluice(*command, "--api-key", "wrong", given=QUESTION, status=1)[1]
    assert sluice(*command, given=QUESTION, env={"OPENAI_API_KEY": KEY})[0] == answer + "\n"


def test_ctrl_c_frees_the_request_on_the_server(server):
    def open_requests():
        return sum(load["num_reqs"] for load in server.get("/get_load").json())

    endless = ("--temperature", 0, "--extra-request-body", '{"ignore_eos": true}')
    with Terminal("chat", "--url", server.url, "--api-key", KEY, *endless) as terminal:
        terminal.at_prompt(QUESTION + "\r")
        terminal.expect("Paris")
        wait_until(open_requests, "the request to show")
        terminal.press("\x03")
        terminal.expect("[Stopped.]")
        wait_until(lambda: not open_requests(), "the request to end", seconds=60)
        terminal.at_prompt("\x04")
        assert terminal.wait() == 0


def test_chats_own_server_outlives_ctrl_c_and_ends_with_the_chat(own):
    with Terminal("chat", *own, "--temperature", 0, "--extra-request-body", '{"ignore_eos": true}') as terminal:
        for _ in range(2):
            terminal.at_prompt(QUESTION + "\r")
            terminal.expect("Paris")
            terminal.press("\x03")
            terminal.expect("[Stopped.]")
            terminal.at_prompt("/clear\r")
            terminal.expect("\n")
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        terminal.at_prompt("\x04")
        assert terminal.wait() == 0
    assert family
    assert all(map(is_gone, family))


def test_batch_with_its_own_server_answers_as_a_server_does(own, answer, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    short = {"temperature": 0, "max_tokens": 2}
    write_requests(
        source,
        [
            *(4 * [("/v1/chat/completions", CHAT | {"stream": True})]),
            ("/v1/completions", {"prompt": "1, 2, 3,", **short}),
            ("/v1/chat/completions", CHAT | {"top_p": 7}),
        ],
    )
    # The queue is shorter than the batch, so some requests are turned away at first.
    sluice("batch", source, target, *own, "--max-running-requests", 2, "--max-queued-requests", 1, status=3)
    *chats, completion, refused = map(json.loads, target.read_text().splitlines())
    assert [chat["response"]["body"]["choices"][0]["message"]["content"] for chat in chats] == 4 * [answer]
    assert completion["response"]["body"]["choices"][0]["text"] == " 4"
    assert refused["response"]["status_code"] == 400
    assert "top_p" in refused["error"]["message"]


def test_a_killed_batch_takes_its_server_along(own, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_requests(
        source, [("/v1/completions", {"prompt": "a", "max_tokens": n, "ignore_eos": True}) for n in (1, 8000)]
    )
    with running("batch", source, target, *own, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: target.exists() and target.read_text(), "the first result")
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert family
    wait_until(lambda: all(map(is_gone, family)), "the server to end")


def test_a_model_that_cannot_start_is_named(tmp_path):
    _, log = sluice("chat", tmp_path, given="Hi", status=1)
    assert "config.json" in log
    assert "The server did not start" in log
