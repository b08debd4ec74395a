"""Requests that between them use all the state which a restart has to rebuild."""

import itertools
import json
import re
import threading

import httpx

from recovery.byte_model import token_of
from support.server import PATIENCE_SECONDS, wait_until

ENDLESS = 30000  # more tokens than the tiny model makes while a test waits
PAGE_TOKENS = 16
PROMPT = "The river was high that spring, and the miller opened the gate. "
KINDS = {
    "greedy": ({"temperature": 0}, {}),
    "seeded": ({"temperature": 1.5, "top_k": 40, "sampling_seed": 11}, {}),
    "penalties": ({"temperature": 0, "frequency_penalty": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.3}, {}),
    "grammar": (
        {"sampling_seed": 5, "regex": "([a-f]{5}-[0-9]{3}é )+!", "logit_bias": {str(token_of("!")): -100}},
        {},
    ),
    "logprobs": ({"sampling_seed": 3}, {"return_logprob": True, "logprob_start_len": 9, "top_logprobs_num": 2}),
}
RESULT_FIELDS = ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs", "hidden_states")


def request_of(kind, tokens, **fields):
    sampling, options = KINDS[kind]
    limits = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"text": PROMPT + kind, "sampling_params": sampling | limits, **options, **fields}


def result_of(reply):
    """What a crash must not change."""
    return {"text": reply["text"], "output_ids": reply["output_ids"]} | {
        field: reply["meta_info"].get(field) for field in RESULT_FIELDS
    }


def metric(server, name):
    """Summed over its labels."""
    return sum(map(float, re.findall(rf"^sglang:{name}{{.*}} (\S+)$", server.get("/metrics").text, re.MULTILINE)))


def loads(server):
    return server.get("/v1/loads").json()["loads"]


def wait_running(server, count):
    wait_until(lambda: sum(load["num_running_reqs"] for load in loads(server)) == count, f"{count} running requests")


def wait_for_progress(server):
    """Until every replica that runs requests has decoded for some more steps."""
    goals = [load["num_used_tokens"] + 2 * PAGE_TOKENS * load["num_running_reqs"] for load in loads(server)]
    wait_until(
        lambda: all(load["num_used_tokens"] >= goal for load, goal in zip(loads(server), goals, strict=True)),
        "more tokens",
    )


def wait_idle(server):
    fields = ("num_running_reqs", "num_waiting_reqs", "num_total_tokens")
    wait_until(lambda: not any(load[field] for load in loads(server) for field in fields), "every page to be free")


class Pending(threading.Thread):
    """A request to /generate in the background. Of a stream, the reply is the last event."""

    names = itertools.count()

    def __init__(self, server, body):
        super().__init__(daemon=True)
        self.server = server
        self.body = {"rid": f"pending-{next(self.names)}.", **body}
        self.status = self.last_line = None
        self.start()

    def run(self):
        url = f"{self.server.url}/generate"
        with httpx.stream(
            "POST", url, json=self.body, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        ) as reply:
            for line in reply.iter_lines():
                if line and line != "data: [DONE]":
                    self.last_line = line.removeprefix("data: ")
            self.status = reply.status_code

    def reply(self):
        self.join(PATIENCE_SECONDS)
        assert self.status is not None, "The request was cut off, or never ended."
        return json.loads(self.last_line)

    def abort(self):
        assert self.server.post("/abort_request", {"rid": self.body["rid"]}).status_code == 200

    def end(self):
        """Aborts it, and returns what it had generated."""
        self.abort()
        reply = self.reply()
        assert self.status == 200 and "error" not in reply, reply
        return reply
