"""Prints a model's perplexity under each way of quantizing it, and the change from its own weights.

Every mode scores the same tokens, so the error given is that of the mean of their differences.
"""

import argparse
import contextlib
import json
import math
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODES = [
    "--quantization fp8",
    "--torchao-config fp8dq-per_tensor",
    "--quantization w8a8_int8",
    "--quantization w8a8_int8 --quantize-lm-head",
    "--torchao-config int4wo-32",
    "--torchao-config int4wo-64",
    "--torchao-config int4wo-128",
    "--torchao-config int4wo-256",
    "--kv-cache-dtype fp8_e4m3",
    "--kv-cache-dtype fp8_e5m2",
]
# The server is on this host, whatever the environment says of proxies.
CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def language_reference() -> str:
    """Prose that every Python has."""
    return " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types")).split())


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with CLIENT.open(request) as response:
        return json.load(response)


def is_ready(url: str) -> bool:
    try:
        CLIENT.open(f"{url}/health").close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, f"--port={port}"], stdout=log, stderr=log) as server,
    ):
        try:
            while not is_ready(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{shlex.join(command)} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def score(url: str, tokens: list[int], window: int) -> list[float]:
    """The logprob of each token but the first of each window."""
    windows = [tokens[first : first + window] for first in range(0, len(tokens), window)]
    body = {"input_ids": windows, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    replies = post(f"{url}/generate", body | {"logprob_start_len": 0})
    return [entry[0] for reply in replies for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def report(mode: str, logprobs: list[float], baseline: list[float]) -> None:
    losses = [before - after for before, after in zip(baseline, logprobs, strict=True)]
    ratio, error = math.exp(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))
    print(f"{math.exp(-statistics.fmean(logprobs)):8.3f} {ratio - 1:+8.2%} ± {ratio * error:.2%}  {mode}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every server.")
    parser.add_argument("--sluice", default="build/bin/sluice", help="the program")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, part of Python's language reference")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=512, help="the tokens of one request")
    parser.add_argument("--mode", action="append", help="flags to compare, as --mode='--quantization fp8'")
    arguments, flags = parser.parse_known_args()

    command = [arguments.sluice, "serve", *flags]
    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else language_reference()
    with serving(command) as url:
        tokens = post(f"{url}/tokenize", {"prompt": text})["tokens"][: arguments.tokens]
        baseline = score(url, tokens, arguments.window)
    report(f"as it is, over {len(baseline)} tokens", baseline, baseline)
    for mode in arguments.mode or MODES:
        with serving([*command, *shlex.split(mode)]) as url:
            report(mode, score(url, tokens, arguments.window), baseline)


if __name__ == "__main__":
    main()
