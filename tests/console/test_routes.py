"""The console's files and /status, without a browser."""

import socket

import pytest

from recovery.workload import metric, request_of, wait_idle
from support.programs import ROOT
from support.server import wait_until

pytestmark = pytest.mark.sanitized

KEY = {"x-api-key": "secret"}
CHROMIUM = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8"
JAVA = "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"
TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@pytest.fixture(scope="module")
def server(serve_for_module, byte_model):
    return serve_for_module("--api-key", KEY["x-api-key"], model=byte_model)


def test_only_browsers_get_the_page(server):
    page = server.get("/", headers={"Accept": CHROMIUM})
    assert page.content == (ROOT / "console" / "index.html").read_bytes()
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    for accepted in ("*/*", "application/json", JAVA):
        reply = server.get("/", headers={"Accept": accepted, **KEY})
        assert (reply.json(), reply.headers["Vary"]) == ("Sluice is running", "Accept")


def test_the_files_are_built_in_whole(server):
    files = [path for path in (ROOT / "console").iterdir() if path.suffix in TYPES]
    assert {path.suffix for path in files} == set(TYPES)
    for path in files:
        reply = server.get(f"/console/{path.name}")
        assert reply.content == path.read_bytes() and reply.headers["Content-Type"].startswith(TYPES[path.suffix])


@pytest.mark.parametrize("route", ["/status", "/", "/console/", "/console/deno.json", "/console/%2e%2e/status"])
def test_all_else_needs_the_key(server, route):
    assert server.get(route).status_code == 401


def test_totals_agree_with_the_replies_and_the_metrics(serve, byte_model):
    server = serve("--enable-metrics", "--enable-memory-saver", model=byte_model)
    wait_idle(server)
    warm_up_tokens = server.get("/status").json()["instances"][0]["replicas"][0]["prompt_tokens_computed"]
    facts = [server.post("/generate", request_of("greedy", tokens)).json()["meta_info"] for tokens in (5, 7)]
    wait_idle(server)
    status = server.get("/status").json()
    totals, [replica] = status["totals"], status["instances"][0]["replicas"]
    assert totals["generated_tokens"] == 12
    assert [totals[name]["count"] for name in ("requests", "first_tokens", "later_tokens")] == [2, 2, 10]
    assert totals["requests"]["seconds"] == pytest.approx(metric(server, "e2e_request_latency_seconds_sum"))
    assert replica["prompt_tokens_cached"] == facts[1]["cached_tokens"] > 0
    assert (
        replica["prompt_tokens_computed"] - warm_up_tokens == 2 * facts[0]["prompt_tokens"] - facts[1]["cached_tokens"]
    )
    assert replica["kv_tokens"] == metric(server, "max_total_num_tokens")

    for route, state in [("/pause_generation", "paused"), ("/release_memory_occupation", "released")]:
        assert server.post(route, {}).status_code == 200
        assert server.get("/status").json()["state"] == state


def test_ranks_are_the_workers_of_every_node(deployment):
    [instance] = deployment.start("nodes", tp=2).front.get("/status").json()["instances"]
    ranks = [(rank["rank"], rank["host"], rank["pid"]) for rank in instance["replicas"][0]["ranks"]]
    assert ranks == [(rank, socket.gethostname(), deployment.find(f"worker-{rank}").pid) for rank in (0, 1)]


def test_shards_divide_the_ranks(deployment):
    front = deployment.start("local", tp=2, dp=2, flags=("--enable-dp-attention",)).front
    [instance] = front.get("/status").json()["instances"]
    shards = [(one["dp_rank"], [rank["rank"] for rank in one["ranks"]]) for one in instance["replicas"]]
    assert shards == [(0, [0]), (1, [1])]


def test_each_side_lists_its_peers(cluster):
    def peers(server):
        return server.get("/status").json()["instances"][0]["peers"]

    prefill, decode = cluster.pair()
    assert peers(decode) == [{"name": prefill.address, "state": "up", "reason": None}]
    assert wait_until(lambda: peers(prefill), "a peer") == [
        {"name": socket.gethostname(), "state": "up", "reason": None}
    ]
    assert decode.stop() == 0
    wait_until(lambda: not peers(prefill), "the peer to be gone")
