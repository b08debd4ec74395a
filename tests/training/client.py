"""Asking a server things, also while it is being changed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from launch.deployment import generation
from support.server import PATIENCE_SECONDS, wait_until

ENDLESS = 30000  # More tokens than a test lives to see.
FLAGS = ("--cpu-threads", 1, "--enable-deterministic-inference", "--incremental-streaming-output")


def meta(server, tokens=12, **fields):
    reply = server.post("/generate", generation(tokens, return_logprob=True, **fields))
    assert reply.status_code == 200, reply.text
    return reply.json()["meta_info"]


def scores_of(meta_info):
    return [(token, logprob) for logprob, token, _ in meta_info["output_token_logprobs"]]


def scores(server, tokens=12, **fields):
    return scores_of(meta(server, tokens, **fields))


def order(server, route, **body):
    reply = server.post(route, body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def update(server, folder, **fields):
    return server.post("/update_weights_from_disk", {"model_path": str(folder), **fields})


def load(server):
    """The requests that run, and those that wait."""
    (replica,) = server.get("/v1/loads").json()["loads"]
    return replica["num_running_reqs"], replica["num_waiting_reqs"]


def in_background(function, *arguments, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


class Endless:
    """A stream that runs until it is aborted. It is made once its first token has come."""

    def __init__(self, server, **fields):
        self.server, self.scores, self.last = server, [], None
        self.name = f"endless-{id(self)}"
        self._done = in_background(self._read, generation(ENDLESS, stream=True, return_logprob=True, **fields))
        self.wait_for(1)

    def _read(self, body):
        url = f"{self.server.url}/generate"
        with httpx.stream("POST", url, json=body | {"rid": self.name}, timeout=None, trust_env=False) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self.last = json.loads(line.removeprefix("data: "))["meta_info"]
                    self.scores += scores_of(self.last)

    def wait_for(self, count):
        wait_until(lambda: len(self.scores) >= count or self._done.done(), f"{count} tokens")
        assert len(self.scores) >= count, (self._done.result(), self.last)

    def wait_ended(self):
        """Returns the last meta_info."""
        self._done.result(PATIENCE_SECONDS)
        return self.last

    def abort(self):
        assert self.server.post("/abort_request", {"rid": self.name}).status_code == 200
        return self.wait_ended()


class Traffic:
    """Clients that ask the same thing again and again. `replies` has each meta_info."""

    def __init__(self, server, clients=3):
        self.replies, self._stopping = [], threading.Event()
        self._clients = [in_background(self._ask, server) for _ in range(clients)]

    def _ask(self, server):
        while not self._stopping.is_set():
            self.replies.append(meta(server))

    def wait_for_more(self, count=6):
        goal = len(self.replies) + count
        wait_until(lambda: len(self.replies) >= goal or any(client.done() for client in self._clients), "replies")

    def __enter__(self):
        self.wait_for_more()
        return self

    def __exit__(self, *exception):
        self.wait_for_more()
        self._stopping.set()
        for client in self._clients:
            client.result(PATIENCE_SECONDS)
