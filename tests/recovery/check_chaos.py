"""Random kills and stops under 32 streams, outside CI. $SLUICE_FAULTS sets their number for each layout.

A request that is running in two crashes is failed by design, so each fault waits for those that saw the last."""

import os
import random
import signal
import time

import pytest

from launch.test_two_hosts import hosts, start_by_script  # noqa: F401
from recovery.workload import KINDS, Pending, metric, request_of, result_of, wait_idle
from support.server import wait_until

FAULTS = int(os.environ.get("SLUICE_FAULTS", 17))
STREAMS = 32
TOKENS = 96
FLAGS = ("--enable-metrics", "--cpu-threads", 1, "--watchdog-timeout", 5, "--max-restarts", 10000)

pytestmark = pytest.mark.timeout(300 + 120 * FAULTS)


def start_streams(server):
    kinds = list(KINDS)
    bodies = [request_of(kinds[i % len(kinds)], TOKENS, stream=True) for i in range(STREAMS)]
    for number, body in enumerate(bodies):
        body["text"] += "." * number
        body["sampling_params"]["stream_interval"] = 8
    return [Pending(server, body) for body in bodies]


def results_of(streams):
    replies = [stream.reply() for stream in streams]
    assert not [reply for reply in replies if "error" in reply]
    return [result_of(reply) for reply in replies]


def run_faults(deployment, victims, device):
    server = deployment.front
    seed = int(os.environ.get("SLUICE_SEED", time.time()))
    print(f"SLUICE_SEED={seed}")
    chance = random.Random(seed)
    expected = results_of(start_streams(server))
    faults_under_load = 0
    while faults_under_load < FAULTS:
        victim = deployment.find(chance.choice(victims))
        restarts = metric(server, "num_restarts_total")
        goal = metric(server, "generation_tokens_total") + chance.randrange(STREAMS * TOKENS // 2)
        streams = start_streams(server)
        wait_until(lambda: metric(server, "generation_tokens_total") >= goal, "the moment")  # noqa: B023
        victim.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))
        faults_under_load += any(stream.is_alive() for stream in streams)
        results = results_of(streams)
        assert results == expected or device != "cpu"
        assert all(len(result["output_ids"]) == TOKENS for result in results)
        if victim.is_running():  # stopped after its last step, so nothing has missed it
            victim.kill()
        wait_until(lambda: metric(server, "num_restarts_total") > restarts, "the restart")  # noqa: B023
    wait_idle(server)


def test_tensor_parallel(deployment, device):
    deployment.start("local", tp=2, flags=FLAGS)
    run_faults(deployment, ["worker-0", "worker-1", "scheduler-0"], device)


def test_data_parallel(deployment, device):
    deployment.start("local", tp=1, dp=2, flags=FLAGS)
    run_faults(deployment, ["worker-0", "worker-1", "scheduler-0", "scheduler-1"], device)


def test_two_hosts(hosts, deployment, device):  # noqa: F811
    start_by_script(deployment, hosts, hosts[0].address, "--tp", 2, *FLAGS)
    with hosts[0].entered():
        run_faults(deployment, ["worker-0", "worker-1", "scheduler-0"], device)
