"""SGLang's own router in front of Sluice, and two servers of each kind on hosts of their own."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from disaggregation.cluster import answers, assert_agree, metric, prompt_of, wait_for_peers, wait_until_empty
from disaggregation.hosts import TransportOnHost, network_of_hosts
from support.server import PATIENCE_SECONDS, wait_until

PROMPTS = [prompt_of(40 + 30 * seed, seed) for seed in range(8)]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
ROUTER_PORT = 31000


class Router:
    def __init__(self, host):
        url = f"http://127.0.0.1:{ROUTER_PORT}"
        self.client = httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, transport=TransportOnHost(host))

    def post(self, route, body):
        return self.client.post(route, json=body)

    def count_workers(self):
        with contextlib.suppress(httpx.TransportError):
            return sum(worker["is_healthy"] for worker in self.client.get("/workers").json()["workers"])
        return 0


@contextlib.contextmanager
def router_on(host, worker_count, *flags):
    command = [sys.executable, "-m", "sglang_router.launch_router", "--host", "127.0.0.1", "--port", ROUTER_PORT]
    command += ["--log-level", "warn", "--worker-startup-check-interval", 1, *flags]
    process = subprocess.Popen([str(word) for word in (*host.prefix, *command)])
    router = Router(host)
    try:
        wait_until(lambda: process.poll() is not None or router.count_workers() == worker_count, "the router's workers")
        assert process.poll() is None
        yield router
    finally:
        router.client.close()
        process.kill()
        process.wait()


def placed_on(host, address=None):
    return {"prefix": host.prefix, "port": 30000, **({"host": address, "bootstrap_port": 8998} if address else {})}


def ask_at_once(servers):
    """Each prompt in a request of its own, to the servers in turn."""
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        return list(clients.map(lambda i: answers(servers[i % len(servers)], [PROMPTS[i]])[0], range(len(PROMPTS))))


def assert_all_took_part(prefills, decodes):
    wait_until_empty(*prefills, *decodes)
    assert all(metric(decode, "kv_transfers_total") > 0 for decode in decodes)
    assert not any(metric(decode, "num_transfer_failed_reqs_total") for decode in decodes)
    assert all(metric(prefill, "num_disaggregation_peers") > 0 for prefill in prefills)


def test_two_of_each_without_a_router(cluster, single, device):
    """One prefill server spans two hosts, and is reached over IPv6."""
    with network_of_hosts(5) as hosts:
        nodes = ("--tp", 2, "--nnodes", 2, "--dist-init-addr", f"{hosts[0].address}:5000", "--host", "::")
        wide = hosts[0].adopt(cluster.prefill(*nodes, **placed_on(hosts[0], f"[{hosts[0].address6}]")))
        cluster.prefill(*nodes, "--node-rank", 1, **placed_on(hosts[1], hosts[1].address))
        narrow = hosts[2].adopt(cluster.prefill("--host", "0.0.0.0", **placed_on(hosts[2], hosts[2].address)))
        decodes = [host.adopt(cluster.decode([wide, narrow], **placed_on(host))) for host in hosts[3:]]
        for decode in decodes:
            wait_for_peers(decode, 2)
        for actual, expected in zip(ask_at_once(decodes), answers(single, PROMPTS), strict=True):
            assert actual[0][0] == pytest.approx(expected[0][0], abs=1e-3 if device == "cpu" else 0.05)
        assert_all_took_part([wide, narrow], decodes)
        assert all(server.get("/get_load").json()[0]["num_tokens"] == 0 for server in (wide, narrow))
        assert wide.stop() == 0


def without_names(reply):
    assert reply.status_code == 200, reply.text
    if "event-stream" not in reply.headers["content-type"]:
        return reply.json()["choices"]
    events = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert events[-1] == "[DONE]"
    return "".join(
        choice["delta"].get("content") or "" for event in events[:-1] for choice in json.loads(event)["choices"]
    )


def test_two_of_each_behind_the_router(cluster, checkpoint, device, tmp_path):
    cluster.model = checkpoint("llama")
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    flags = ("--host", "0.0.0.0", "--chat-template", tmp_path / "template.jinja", "--served-model-name", "tiny")
    with network_of_hosts(5) as hosts:
        prefills = [host.adopt(cluster.prefill(*flags, **placed_on(host, host.address))) for host in hosts[:2]]
        decodes = [host.adopt(cluster.decode([], *flags, **placed_on(host))) for host in hosts[2:4]]
        alone = hosts[4].adopt(cluster.plain(*flags, **placed_on(hosts[4]))).wait_ready()
        urls = [f"http://{host.address}:30000" for host in hosts]
        workers = ("--prefill", urls[0], 8998, "--prefill", urls[1], "none", "--decode", urls[2], "--decode", urls[3])
        with router_on(hosts[4], 4, "--pd-disaggregation", "--policy", "random", *workers) as router:
            # A decode server meets a prefill server when a request first names it.
            seeds = iter(range(10**9))
            wait_until(
                lambda: (
                    answers(router, [prompt_of(20, next(seeds))])
                    and all(metric(decode, "num_disaggregation_peers") == 2 for decode in decodes)
                    and all(metric(decode, "kv_transfers_total") for decode in decodes)
                ),
                "every pair to meet",
            )
            fetched = sum(metric(decode, "kv_transfers_total") for decode in decodes)
            assert_agree(ask_at_once([router]), answers(alone, PROMPTS), device)
            assert_all_took_part(prefills, decodes)
            assert sum(metric(decode, "kv_transfers_total") for decode in decodes) == fetched + len(PROMPTS)
            if device == "cpu":
                assert_same_on_every_route(router, alone)


def assert_same_on_every_route(router, alone):
    settings = {"model": "tiny", "max_tokens": 6, "seed": 1}
    chat = {"messages": [{"role": "user", "content": "where does this go"}], **settings}
    for route, body in [
        ("/v1/chat/completions", chat | {"n": 2, "logprobs": True}),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/v1/completions", {"prompt": ["one prompt", "and another"], **settings}),
    ]:
        assert without_names(router.post(route, body)) == without_names(alone.post(route, body))
    scoring = {"input_ids": PROMPTS[1], "return_logprob": True, "logprob_start_len": 30}
    routed, direct = [server.post("/generate", scoring).json()["meta_info"] for server in (router, alone)]
    assert routed["input_token_logprobs"] == direct["input_token_logprobs"] != []


def test_cache_aware_routing_over_plain_servers(cluster, checkpoint):
    cluster.model = checkpoint("llama")
    with network_of_hosts(2) as hosts:
        servers = [host.adopt(cluster.plain("--host", "0.0.0.0", **placed_on(host))) for host in hosts]
        urls = [
            f"http://{host.address}:30000" for host, server in zip(hosts, servers, strict=True) if server.wait_ready()
        ]
        with router_on(hosts[0], 2, "--policy", "cache_aware", "--worker-urls", *urls) as router:
            bodies = [
                {"text": "a long shared beginning " * 10 + end, "sampling_params": {"max_new_tokens": 2}}
                for end in "abcd"
            ]
            cached = [router.post("/generate", body).json()["meta_info"]["cached_tokens"] for body in bodies]
        assert cached[0] == 0 and min(cached[1:]) >= 64
