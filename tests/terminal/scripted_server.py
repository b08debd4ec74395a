"""A server with OpenAI's routes that records what it is sent, and answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedServer(ThreadingHTTPServer):
    """`answer(body)` returns a status and an object, raw bytes or an iterator of events; or None, to hang up."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = "scripted"
        self.routes, self.bodies = [], []
        self.answer = lambda body: (200, {"echo": body})
        self.released = threading.Event()  # for an answer to wait on; set when the test ends
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def reply(*pieces, finish_reason="stop"):
    return 200, iter([*(delta(content=piece) for piece in pieces), delta(finish_reason)])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, status, content):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            if isinstance(content, dict | bytes):
                self.wfile.write(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
                return
            for event in content:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    def do_GET(self):
        self.send(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        text = self.rfile.read(size)
        if len(text) < size:  # the client was killed
            return
        body = json.loads(text)
        self.server.routes.append(self.path)
        self.server.bodies.append(body)
        if answer := self.server.answer(body):
            self.send(*answer)
