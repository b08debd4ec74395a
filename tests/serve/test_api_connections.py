"""Clients that leave, stall, pipeline or are aborted."""

import contextlib
import http.client
import socket
import struct

import pytest

from serve.api_support import (
    ENDLESS,
    TINY,
    connect,
    events_of,
    generate,
    open_requests,
    post,
    request_bytes,
    strict_json,
    wait_for_requests,
)
from support.server import wait_until

pytestmark = pytest.mark.sanitized


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(*TINY, "--max-running-requests", 4)


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.read().decode()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("resets", [False, True])
def test_a_client_that_leaves_frees_running_and_queued_choices(server, streamed, resets):
    with connect(server) as connection:
        body = {"text": "a", "stream": streamed, "sampling_params": {**ENDLESS, "n": 8}}
        connection.sendall(request_bytes("/generate", body))
        wait_for_requests(server, 8)
        if resets:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_for_requests(server, 0)
    assert server.post("/flush_cache").status_code == 200


def test_clients_that_leave_while_their_bodies_are_read(server):
    request = request_bytes(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "word " * 5000}], "n": 64}
    )
    for length in [len(request)] * 10 + [len(request) // 2, 10]:
        with connect(server) as connection:
            connection.sendall(request[:length])
    assert generate(server, "a", max_new_tokens=1)["output_ids"]
    assert server.post("/flush_cache", params={"timeout": 60}).status_code == 200


def test_a_stalled_reader_gets_fewer_events_and_loses_nothing(server):
    tokens = 600
    body = dict(text="a", stream=True, return_logprob=True, top_logprobs_num=20)
    body["sampling_params"] = {"max_new_tokens": tokens, "ignore_eos": True}
    with connect(server, receive_buffer_bytes=4096) as connection:
        connection.sendall(request_bytes("/generate", body))
        connection.recv(1, socket.MSG_PEEK)
        wait_for_requests(server, 0)
        text = read_response(connection)
    # One cumulative event for each token would come to 100 MB.
    assert len(text) < 20e6
    assert len(events_of(text.splitlines())[-1]["meta_info"]["output_top_logprobs"]) == tokens


def test_pipelined_requests_are_answered_in_order(server):
    def request(name):
        return request_bytes("/generate", {"text": "a", "rid": name, "sampling_params": ENDLESS})

    with connect(server) as connection, connection.makefile("rb") as replies:
        connection.sendall(request("first"))
        wait_for_requests(server, 1)
        connection.sendall(request("second"))
        for name in ("first", "second"):
            wait_for_requests(server, 1)
            server.post("/abort_request", {"rid": name})
            assert replies.readline().startswith(b"HTTP/1.1 200")
            length = int(http.client.parse_headers(replies)["Content-Length"])
            assert strict_json(replies.read(length))["meta_info"]["id"] == name


def test_a_stream_over_http_1_0(server):
    with connect(server) as connection:
        connection.sendall(request_bytes("/v1/completions", {"prompt": "a", "stream": True, "ignore_eos": True}, "1.0"))
        events = events_of(read_response(connection).splitlines())
    assert events[-1]["choices"][0]["finish_reason"] == "length"


def test_abort_prefers_an_exact_name_and_keeps_the_output(server):
    body = {"text": ["a", "b"], "rid": ["job-1", "job-10"], "sampling_params": ENDLESS}
    with connect(server) as connection:
        connection.sendall(request_bytes("/generate", body))
        wait_until(lambda: server.get("/v1/loads").json()["loads"][0]["num_used_tokens"] > 64, "some output")
        assert server.post("/generate", {"text": "a", "rid": "job-1"}).status_code == 400
        assert server.post("/flush_cache").status_code == 400
        server.post("/abort_request", {"rid": "job-1"})
        wait_for_requests(server, 1)
        server.post("/abort_request", {"rid": ""})
        assert generate(server, "a", max_new_tokens=1) and open_requests(server) == 1
        server.post("/abort_request", {"rid": "job"})
        replies = strict_json(read_response(connection))
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["abort", "abort"]
    assert 0 < len(replies[0]["output_ids"]) < len(replies[1]["output_ids"])
    assert post(server, "/generate", text="a", rid="job-1", sampling_params={"max_new_tokens": 1})


def test_abort_all_ends_choices_that_have_not_started(server):
    with connect(server) as connection:
        body = {"prompt": [7] * 100, "n": 16, "max_tokens": 100_000, "ignore_eos": True}
        connection.sendall(request_bytes("/v1/completions", body))
        wait_for_requests(server, 16)
        server.post("/abort_request", {"abort_all": True})
        choices = strict_json(read_response(connection))["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["abort"] * 16
    wait_for_requests(server, 0)


@pytest.fixture(scope="module")
def slow_reader(serve_for_module, tmp_path_factory):
    """A server whose chat requests spend a good while in their template."""
    template = tmp_path_factory.mktemp("template") / "slow.jinja"
    template.write_text("{% for i in range(rounds | default(0)) %}{% for j in range(1000) %}{% endfor %}{% endfor %}a")
    return serve_for_module(*TINY, "--chat-template", template)


@pytest.mark.parametrize(
    ("order", "aborts_bystander"), [({"rid": "job-1"}, False), ({"rid": "job"}, True), ({"abort_all": True}, True)]
)
def test_abort_reaches_a_request_that_is_still_being_read(slow_reader, order, aborts_bystander):
    server = slow_reader
    chat = dict(messages=[{"role": "user", "content": "a"}], chat_template_kwargs={"rounds": 1000}, rid="job-1")
    with connect(server) as bystander, connect(server) as connection:
        bystander.sendall(request_bytes("/generate", {"text": "a", "rid": "job-10", "sampling_params": ENDLESS}))
        wait_for_requests(server, 1)
        connection.sendall(request_bytes("/v1/chat/completions", {**chat, "ignore_eos": True, "max_tokens": 2000}))
        server.get("/health")
        assert server.post("/abort_request", order).status_code == 200
        assert strict_json(read_response(connection))["choices"][0]["finish_reason"] == "abort"
        assert generate(server, "a", max_new_tokens=1) and open_requests(server) == (0 if aborts_bystander else 1)
    wait_for_requests(server, 0)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"Hello there\r\n\r\n", 400),
        (b"POST /generate HTTP/1.1\r\nContent-Length: many\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 2**16 + b"\r\n\r\n", 400),
        (b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n8000000\r\n", 413),
    ],
    ids=["not-http", "bad-length", "long-headers", "long-chunk"],
)
def test_what_cannot_be_read_is_refused_in_json(server, sent, status):
    with connect(server) as connection:
        connection.sendall(sent)
        assert strict_json(read_response(connection))["error"]["code"] == status


def test_connections_beyond_the_limit_are_refused(serve):
    server = serve(*TINY, prefix=("prlimit", "--nofile=256"))
    with contextlib.ExitStack() as crowd:
        # More than there are files: those beyond the limit must make way, though they never speak.
        first, *_ = [crowd.enter_context(connect(server)) for _ in range(270)]
        response = server.post("/generate", {"text": "a"})
        assert (response.status_code, response.headers["connection"]) == (503, "close")
        assert "too many connections; the limit is 192" in response.json()["message"]
        assert server.get("/health").status_code == 200
        first.sendall(request_bytes("/tokenize", {"prompt": "a"}))
        assert strict_json(read_response(first))["count"] == 1
    wait_until(lambda: server.get("/v1/models").status_code == 200, "the connections to close")
