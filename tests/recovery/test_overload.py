"""Too many requests, too large ones and too slow ones cost bounded memory, and nobody else's answer."""

import contextlib
import http.client
import json
import select
import socket

import pytest

from recovery.workload import ENDLESS, Pending, request_of, wait_idle, wait_running
from support.server import PATIENCE_SECONDS, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(serve_for_module, byte_model):
    limits = ("--max-open-bodies-mib", 1, "--max-running-requests", 1, "--max-queued-requests", 1)
    return serve_for_module(*limits, "--max-total-tokens", 32768, model=byte_model)


def padded_request(size, body=None):
    content = json.dumps(body or request_of("greedy", 1)).encode().ljust(size)
    return f"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply, json.loads(reply.read())


def exchange(connection, data):
    """The server may answer and close before it has read everything."""
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return read_reply(connection)


def is_answered(connection, seconds=0):
    return bool(select.select([connection], [], [], seconds)[0])


def assert_serves(server):
    assert server.post("/generate", request_of("greedy", 1)).status_code == 200


@pytest.mark.sanitized
def test_a_full_queue_says_when_to_try_again(server):
    running = Pending(server, request_of("greedy", ENDLESS))
    wait_running(server, 1)
    queued = Pending(server, request_of("greedy", 1))
    wait_until(lambda: server.get("/get_load").json()[0]["num_waiting_reqs"] == 1, "the queue to fill")
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
    for route, body in ("/generate", {"text": "a"}), ("/v1/chat/completions", chat), ("/v1/messages", chat):
        reply = server.post(route, body)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1"), reply.text
    assert server.get("/health").status_code == 200
    running.end()
    assert len(queued.reply()["output_ids"]) == 1
    wait_idle(server)


@pytest.mark.sanitized
def test_an_unfinished_upload_makes_way_for_a_later_one(server):
    request = padded_request(MIB * 3 // 4)
    with connect(server) as slow, connect(server) as quick:
        slow.sendall(request[:-1])

        def is_displaced():
            """Until the server has read enough of the slow one, there is room for both."""
            with connect(server) as other:
                exchange(other, request)
            return is_answered(slow)

        wait_until(is_displaced, "the unfinished upload to be refused")
        reply, body = read_reply(slow)
        assert (reply.status, reply.getheader("Retry-After")) == (503, "1")
        assert "--max-open-bodies-mib" in body["message"]
        assert exchange(quick, request)[0].status == 200


@pytest.mark.sanitized
def test_an_open_request_keeps_its_room_from_large_ones_only(server):
    with connect(server) as holder, connect(server) as large, connect(server) as later:
        holder.sendall(padded_request(2 * MIB, request_of("greedy", ENDLESS, rid="holder")))
        wait_running(server, 1)
        assert exchange(large, padded_request(MIB // 4))[0].status == 503
        assert server.post("/tokenize", {"prompt": "a" * 50000}).status_code == 200
        server.post("/abort_request", {"rid": "holder"})
        assert read_reply(holder)[0].status == 200
        assert exchange(later, padded_request(2 * MIB))[0].status == 200


def test_a_short_body_counts_by_the_prompts_that_are_made_of_it(server):
    body = {"query": "a" * 4000, "items": ["b"] * 100, "label_token_ids": [5]}
    with connect(server) as holder:
        holder.sendall(padded_request(MIB // 2, request_of("greedy", ENDLESS, rid="holder")))
        wait_running(server, 1)
        reply = server.post("/v1/score", body)
        assert reply.status_code == 503 and "Its prompts take 1 MiB" in reply.json()["message"]
        server.post("/abort_request", {"rid": "holder"})
        assert read_reply(holder)[0].status == 200
    wait_idle(server)


def test_requests_that_trickle_are_given_up(server):
    request = padded_request(4000)
    with connect(server) as in_headers, connect(server) as in_body, connect(server) as resting:
        assert exchange(resting, request)[0].status == exchange(in_body, request)[0].status == 200
        in_headers.sendall(b"GET /health HTTP/1.1\r\nCookie: ")
        in_body.sendall(request[:-2000])
        for connection in in_headers, in_body:
            for _ in range(PATIENCE_SECONDS):
                if is_answered(connection, seconds=1):
                    break
                assert_serves(server)
                for trickler in in_headers, in_body:
                    with contextlib.suppress(ConnectionError):
                        trickler.sendall(b" ")
            assert is_answered(connection)
            reply, body = read_reply(connection)
            assert reply.status == body["code"] == 408 and "too slowly" in body["message"]
        assert exchange(resting, request)[0].status == 200


def test_a_text_far_beyond_the_context_is_refused_by_its_start(server):
    text = "aé " * MIB
    message = server.post("/generate", {"text": text}).json()["message"]
    assert message == "The input (over 65536 tokens) is longer than the model's context length (32768 tokens)."
    assert server.post("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}).json() == {
        "input_tokens": 4 * MIB + len("#user: #\n#assistant: ")
    }
