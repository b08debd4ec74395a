"""A server with SGLang's and OpenAI's routes that records what it is sent. Each reply has the tokens asked for."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT_TOKENS, CACHED_TOKENS = 7, 3
TOKEN = ' "completion_tokens": 99, "finish_reason": null é'


class MockServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = model
        self.routes, self.bodies, self.keys = [], [], set()
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        self.before_reply = lambda: None
        self.edit_events = lambda events: events  # None makes the reply a 400
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


def generate_events(count):
    for done in range(1, count + 1):
        facts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": done, "cached_tokens": CACHED_TOKENS}
        yield {
            "text": TOKEN * done,
            "meta_info": {"finish_reason": {"type": "length"} if done == count else None, **facts},
        }


def openai_events(count, is_chat):
    if is_chat:
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    for done in range(1, count + 1):
        text = {"delta": {"content": TOKEN}} if is_chat else {"text": TOKEN}
        yield {"choices": [{**text, "finish_reason": "length" if done == count else None}]}
    details = {"cached_tokens": CACHED_TOKENS}
    yield {
        "choices": [],
        "usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": count, "prompt_tokens_details": details},
    }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        for start in range(0, len(text), 50):
            self.wfile.write(text[start : start + 50].encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": self.server.model}]}))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.routes.append(self.path.partition("?")[0])
        server.keys.add(self.headers["Authorization"])
        if not body:
            return self.reply(200, "Done.")
        with server.lock:
            server.bodies.append(body)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        server.before_reply()
        with server.lock:
            server.in_flight -= 1
            if self.path == "/generate":
                events = server.edit_events(list(generate_events(body["sampling_params"]["max_new_tokens"])))
            else:
                events = server.edit_events(list(openai_events(body["max_tokens"], "chat" in self.path)))
        if events is None:
            return self.reply(400, '{"message": "Too long.\x1b[2J"}')
        if not body["stream"]:
            return self.reply(200, json.dumps({**events[-1], "choices": events[-2].get("choices")}))
        lines = [": a comment", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
        self.reply(200, "".join(line + "\r\n\r\n" for line in lines))
