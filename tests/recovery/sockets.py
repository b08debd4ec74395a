"""Requests over plain sockets, which cost a client so little that it can hold thousands."""

import contextlib
import http.client
import json
import socket

from serve.api_support import connect, request_bytes, wait_for_requests
from support.server import PATIENCE_SECONDS


def send(server, route, body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    with contextlib.suppress(ConnectionError):  # the server may refuse it before it has read it all
        connection.sendall(head.encode() + content)
    return connection


def receive(connection):
    """The status and the body."""
    with connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        return reply.status, reply.read()


def stall_a_reader(server):
    """Returns the connection of a finished stream. Of its 16 MB, the server still holds what no socket has room for."""
    body = {"input_ids": [5] * 600, "stream": True, "sampling_params": {"max_new_tokens": 1, "n": 8}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
    connection = connect(server, receive_buffer_bytes=4096)
    connection.sendall(request_bytes("/generate", body))
    connection.recv(1, socket.MSG_PEEK)
    wait_for_requests(server, 0)
    return connection
