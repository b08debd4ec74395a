"""The first things that a reader tries, run as they are written, and the lists in docs/api.md."""

import json
import os
import re
import shlex
import subprocess

import pytest

from docs.pages import read_page
from support.programs import ROOT, SLUICE

README = ROOT / "README.md"
API = ROOT / "docs" / "api.md"


@pytest.fixture(scope="module")
def server(serve_for_module):
    brief = json.dumps({"temperature": 0, "max_new_tokens": 12})
    return serve_for_module("--enable-metrics", "--preferred-sampling-params", brief)


def find_block(path, text):
    return next(block for block in read_page(path).blocks if text in block)


def find_spans(path, heading):
    return re.findall(r"`([^`]+)`", re.search(f"^## {heading}\n(.*?)^## ", path.read_text(), re.S | re.M)[1])


def point_at(server, example):
    return example.replace("127.0.0.1:30000", f"127.0.0.1:{server.port}")


def run_curl(server, path):
    command = shlex.split(point_at(server, find_block(path, "curl ")))
    environment = {**os.environ, "no_proxy": "127.0.0.1"}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def test_readme_request(server):
    assert "Paris" in run_curl(server, README)["choices"][0]["message"]["content"]


def test_openai_client(server):
    names = {}
    exec(point_at(server, find_block(API, "from openai")), names)
    names["client"].close()
    assert names["reply"].choices[0].message.content


def test_generate_replies_as_shown(server):
    reply, shown = run_curl(server, API), json.loads(find_block(API, '"output_ids"'))
    for varying in ("id", "e2e_latency"):
        del reply["meta_info"][varying], shown["meta_info"][varying]
    assert reply == shown


def test_listed_routes_exist(server):
    def status_of(route):
        return server.client.put(route, json={}).status_code  # A route that takes no PUT gives 405, and does nothing.

    routes = {span for span in find_spans(API, "Routes") if span.startswith("/")} - {"/v1"}
    assert "/generate" in routes and status_of("/nothing") == 404
    assert [route for route in routes if status_of(route) == 404] == []


def test_every_metric_is_listed(server):
    served = set(re.findall(r"^# TYPE sglang:(\w+)", server.get("/metrics").text, re.M))
    others = {"sglang:", "model_name", "engine_type", "is_streaming", "dp_rank", "n"}
    assert set(find_spans(API, "Metrics")) - others == served


def test_dry_run_of_an_sglang_command(smollm2):
    command = shlex.split(find_block(ROOT / "docs" / "from-sglang.md", "--dry-run"))
    command = [SLUICE, *command[1:], "--model-path", smollm2]
    assert "It fits" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
