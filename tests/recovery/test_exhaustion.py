"""What the host runs out of is named, and /health tells when steps stop."""

import pytest

from recovery.workload import Pending, request_of, wait_running
from support.server import wait_until


def test_too_few_descriptors(serve, byte_model):
    server = serve(model=byte_model, prefix=("prlimit", "--nofile=14"), wait=False)
    assert server.wait() == 1
    assert "Too many open files" in server.log


def test_too_little_host_memory(serve, byte_model, device):
    if device != "cpu":
        pytest.skip("A GPU's driver needs more address space than this leaves.")
    server = serve("--max-total-tokens", 2**21, model=byte_model, prefix=("prlimit", f"--as={2**30}"), wait=False)
    assert server.wait() == 1
    assert "The KV cache does not fit" in server.log and "Cannot allocate memory" in server.log


def test_health_follows_the_steps(deployment):
    server = deployment.add("--cpu-threads", 1, "--max-running-requests", 2).wait_ready()
    prompts = [[3 + i % 256, 3 + i // 256] * 1000 for i in range(1000)]
    queue = Pending(server, {"input_ids": prompts, "sampling_params": request_of("greedy", 1000)["sampling_params"]})
    wait_running(server, 2)
    for route in "/health", "/health_generate":
        assert server.get(route).status_code == 200
    worker = deployment.find("worker-0")
    worker.suspend()
    wait_until(lambda: server.get("/health").status_code == 503, "/health to notice")
    assert "has not finished a step for 20 seconds" in server.get("/health_generate").json()["message"]
    worker.resume()
    wait_until(lambda: server.get("/health").status_code == 200, "/health to recover")
    assert server.post("/abort_request", {"abort_all": True}).status_code == 200
    assert len(queue.reply()) == len(prompts)
