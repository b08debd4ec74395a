"""Every way of starting gives the single host's answer, to the bit."""

import contextlib
import os
import socket

import pytest

from launch.deployment import KEY, SCRIPT, Deployment, answer
from support.server import wait_until


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("launcher", ["nodes", "mpirun"])
@pytest.mark.parametrize(("tp", "dp"), [pytest.param(2, 2, marks=pytest.mark.sanitized), (4, 1), (1, 2), (2, 3)])
def test_same_answer(deployment, single_host_answer, launcher, tp, dp):
    deployment.start(launcher, tp, dp)
    for instance in range(dp):
        assert answer(deployment.front, data_parallel_rank=instance) == single_host_answer(tp)
    assert set(deployment.stop()) == {0}
    deployment.wait_gone()
    assert "error" not in deployment.log.lower()


@pytest.mark.parametrize("launcher", ["nodes", "mpirun"])
def test_same_answer_with_dp_attention(deployment, tiny_model, device, launcher):
    layout = {"tp": 4, "dp": 2, "flags": ("--enable-dp-attention", "--enable-two-batch-overlap")}
    with contextlib.closing(Deployment(tiny_model, device)) as alone:
        expected = answer(alone.start("local", **layout).front)
    deployment.start(launcher, **layout)
    assert [answer(deployment.front, data_parallel_rank=shard) for shard in range(2)] == [expected] * 2
    assert set(deployment.stop()) == {0}
    deployment.wait_gone()


def test_nodes_start_in_any_order_and_answer_probes(deployment, single_host_answer):
    second = deployment.add_node(1, "--tp", 2, host="localhost")
    second.wait_for_log("Waiting for node 0")
    assert second.get("/health").status_code == 503

    first = deployment.add_node(0, "--tp", 2, host="localhost").wait_ready()
    wait_until(lambda: second.get("/health").status_code == 200, "node 1 to be healthy")
    assert second.get("/health_generate").status_code == second.get("/ping").status_code == 200
    assert second.post("/generate", {}).status_code == 404
    assert answer(first) == single_host_answer(2)


def test_node_0_answers_probes_while_it_waits(deployment):
    first = deployment.add_node(0, "--tp", 2)
    first.wait_for_log("Waiting for 1 other node")
    assert first.get("/health").status_code == 503
    assert first.stop() == 0


@pytest.mark.skipif(not has_ipv6(), reason="This host has no IPv6.")
def test_ipv6(deployment, single_host_answer):
    for rank in range(2):
        deployment.add_node(rank, "--tp", 2, host="[::1]")
    assert answer(deployment.front.wait_ready()) == single_host_answer(2)


@pytest.mark.parametrize("key", [KEY, None])
def test_only_a_start_without_a_secret_warns(deployment, single_host_answer, key):
    for rank in range(2):
        deployment.add_node(rank, "--tp", 2, key=key)
    assert answer(deployment.front.wait_ready()) == single_host_answer(2)
    for server in deployment.servers:
        assert ("SLUICE_CLUSTER_KEY is not set" in server.log) == (key is None)


def test_mpirun_with_the_wrong_number_of_ranks(deployment):
    server = deployment.add_mpirun(3, "--tp", 2)
    assert server.wait() != 0
    assert "MPI started 3 ranks" in server.log


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="Binding shows only with several cores.")
@pytest.mark.parametrize("asked", [False, True])
def test_mpirun_binds_only_when_asked(deployment, asked):
    deployment.add_mpirun(1, mpirun_flags=("--bind-to", "hwthread") if asked else ()).wait_ready()
    cores = deployment.find("worker-0").cpu_affinity()
    assert len(cores) == (1 if asked else len(os.sched_getaffinity(0)))


def test_script_refuses_to_guess(deployment):
    server = deployment.add(command=SCRIPT, env={"SLUICE_NNODES": 2, "SLUICE_NODE_RANK": 1})
    assert server.wait() == 2
    assert "SLUICE_LEADER" in server.log
