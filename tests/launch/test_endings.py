"""However a deployment ends, no client is left waiting and no process is left behind."""

import contextlib
import json
import os
import re
import signal

import pytest

from launch.deployment import GONE_SECONDS, Deployment, Stream, answer, generation
from support.server import wait_until

LAUNCHERS = ["local", "nodes", "mpirun"]
CHILDREN = ["tokenizer", "scheduler-0", "worker-0", "worker-1"]
VICTIMS = [(launcher, victim) for launcher in LAUNCHERS for victim in [*CHILDREN, "supervisor-0"]] + [
    ("nodes", "supervisor-1"),
    ("mpirun", "supervisor-1"),
]


def start_without_restarts(deployment, launcher, *flags):
    """mpirun has none in any case."""
    return deployment.start(launcher, flags=flags if launcher == "mpirun" else ("--max-restarts", 0, *flags))


def assert_ended(stream):
    stream.join(GONE_SECONDS)
    assert not stream.is_alive()


def assert_finished(stream):
    stream.join()
    assert stream.events[-1] == "[DONE]"
    assert json.loads(stream.events[-2])["meta_info"]["completion_tokens"] == stream.tokens


@pytest.mark.parametrize(("launcher", "victim"), VICTIMS)
def test_kill_while_decoding(deployment, launcher, victim):
    stream = Stream(start_without_restarts(deployment, launcher).front)
    process = deployment.find(victim)
    process.kill()
    assert 0 not in deployment.wait_gone()
    assert_ended(stream)
    if victim in CHILDREN:
        assert f"sluice::{victim} (pid {process.pid}) died of signal 9" in deployment.log
    elif launcher != "mpirun":
        assert "The supervisor has died" in deployment.log
    if victim != "tokenizer":
        assert stream.was_told_of_failure(), stream.events


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("victim", ["worker-1", "supervisor-0"])
def test_kill_while_idle(deployment, launcher, victim):
    start_without_restarts(deployment, launcher).find(victim).kill()
    assert 0 not in deployment.wait_gone()


@pytest.mark.parametrize("launcher", ["local", "nodes"])
@pytest.mark.parametrize("victim", ["worker-1", "supervisor-0"])
def test_kill_while_starting(deployment, launcher, victim):
    deployment.start(launcher, flags=("--max-restarts", 0), wait=False).find(victim).kill()
    assert 0 not in deployment.wait_gone()


@pytest.mark.parametrize("victim", ["worker-1", "supervisor-0"])
def test_kill_while_mpi_starts(deployment, victim):
    """mpirun can deadlock in PMIx_server_finalize if a rank dies while connecting to it, so it alone may be left."""
    deployment.start("mpirun", wait=False).find(victim).kill()
    mpirun = deployment.front.process
    wait_until(
        lambda: all(process.pid == mpirun.pid for process in deployment.processes()), "the ranks to end", GONE_SECONDS
    )
    assert mpirun.poll() != 0
    mpirun.kill()
    deployment.wait_gone()


def test_kill_mpirun_itself(deployment):
    stream = Stream(deployment.start("mpirun").front)
    deployment.front.process.kill()
    deployment.wait_gone()
    assert_ended(stream)


def test_new_start_works_at_once_after_a_kill(deployment, device, single_host_answer):
    stream = Stream(deployment.start("local").front)
    deployment.front.process.kill()
    deployment.wait_gone()
    assert_ended(stream)
    with contextlib.closing(Deployment(deployment.model, device)) as again:
        assert answer(again.add("--tp", 2, port=deployment.front.port).wait_ready()) == single_host_answer(2)


def test_stopped_process_does_not_outlive_its_supervisor(deployment):
    deployment.start("local").find("worker-1").suspend()
    deployment.front.process.kill()
    assert deployment.wait_gone() == [-signal.SIGKILL]


@pytest.mark.parametrize("frozen", [0, 1])
def test_silent_node_ends_the_others(deployment, frozen):
    deployment.start("nodes").servers[frozen].process.send_signal(signal.SIGSTOP)
    other = deployment.servers[1 - frozen]
    assert other.wait(GONE_SECONDS) == 1
    assert f"Node {frozen} has sent no heartbeat" in other.log
    deployment.servers[frozen].process.send_signal(signal.SIGCONT)
    assert deployment.wait_gone() == [1, 1]


@pytest.mark.parametrize("launcher", ["nodes", "mpirun"])
def test_stalled_rank_is_named_and_ends_every_node(deployment, launcher):
    stream = Stream(start_without_restarts(deployment, launcher, "--watchdog-timeout", 3).front)
    deployment.find("worker-1").suspend()
    assert 0 not in deployment.wait_gone()
    assert re.search(r"Step \d+ stalled: ranks? (0, )?1 did not report", deployment.log)
    assert_ended(stream)
    assert stream.was_told_of_failure(), stream.events


def test_stalled_scheduler_is_named_and_ends_the_server(deployment):
    stream = Stream(start_without_restarts(deployment, "local", "--watchdog-timeout", 3).front)
    deployment.find("scheduler-0").suspend()
    deployment.front.wait_for_log("Scheduler 0 has work, and has said nothing for 23 s")
    assert 0 not in deployment.wait_gone()
    assert_ended(stream)
    assert stream.was_told_of_failure(), stream.events


DRAINS = {
    "SIGTERM": ("local", lambda servers: servers[0].process.terminate()),
    "SIGINT": ("local", lambda servers: os.killpg(servers[0].process.pid, signal.SIGINT)),
    "SIGHUP to the group": ("local", lambda servers: os.killpg(servers[0].process.pid, signal.SIGHUP)),
    "SIGTERM to the group": ("local", lambda servers: os.killpg(servers[0].process.pid, signal.SIGTERM)),
    "SIGTERM to node 0": ("nodes", lambda servers: servers[0].process.terminate()),
    "SIGTERM to node 1": ("nodes", lambda servers: servers[1].process.terminate()),
    "SIGUSR1 to mpirun": ("mpirun", lambda servers: servers[0].process.send_signal(signal.SIGUSR1)),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("way", DRAINS)
def test_drain(deployment, way):
    launcher, send = DRAINS[way]
    front = deployment.start(launcher).front
    stream = Stream(front, tokens=400)
    # A stopped worker holds the request open for as long as the test needs.
    worker = deployment.find("worker-1")
    worker.suspend()
    send(deployment.servers)
    wait_until(lambda: front.get("/health").status_code == 503, "the drain to begin")
    assert front.post("/generate", generation(1)).status_code == 503
    if "SIGTERM" in way:
        send(deployment.servers)
    worker.resume()
    assert_finished(stream)
    assert {server.wait() for server in deployment.servers} == {0}
    deployment.wait_gone()


def test_nohup_keeps_a_hangup_from_stopping_the_server(deployment):
    server = deployment.add(prefix=("nohup",)).wait_ready()
    os.killpg(server.process.pid, signal.SIGHUP)
    answer(server)
    assert server.stop() == 0
    assert "Received SIGTERM" in server.log
    assert "SIGHUP" not in server.log


def test_stopped_tokenizer_does_not_hold_up_a_drain(deployment):
    deployment.start("local").find("tokenizer").suspend()
    deployment.front.process.terminate()
    assert deployment.wait_gone() == [0]


def test_second_interrupt_stops_at_once(deployment):
    front = deployment.start("local").front
    stream = Stream(front)
    front.process.send_signal(signal.SIGINT)
    front.wait_for_log("Ctrl-C again")
    front.process.send_signal(signal.SIGINT)
    assert deployment.wait_gone() == [0]
    assert_ended(stream)
    assert stream.was_told_of_failure(), stream.events


def test_clients_are_told_before_mpirun_kills(deployment):
    stream = Stream(deployment.start("mpirun").front)
    deployment.front.process.terminate()
    deployment.wait_gone()
    assert_ended(stream)
    assert stream.was_told_of_failure(), stream.events


@pytest.mark.parametrize("launcher", ["local", "nodes"])
def test_sigterm_while_starting(deployment, launcher):
    deployment.start(launcher, wait=False).find("worker-1")
    deployment.front.process.terminate()
    assert set(deployment.wait_gone()) == {0}
