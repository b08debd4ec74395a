"""Requests over plain sockets, which cost a client so little that it can hold thousands."""

import contextlib
import http.client
import json
import socket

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
