"""A crash costs a request a pause, and changes nothing in its result.

Requests here never end by themselves, so each is sure to be running when the fault comes. They are aborted afterwards,
and compared with undisturbed ones of the same length."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from recovery.workload import (
    ENDLESS,
    KINDS,
    Pending,
    loads,
    metric,
    request_of,
    result_of,
    wait_for_progress,
    wait_idle,
    wait_running,
)
from support.server import wait_until

FLAGS = ("--enable-metrics", "--cpu-threads", 1)


def start(deployment, launcher="local", *flags, tp=1, dp=1):
    front = deployment.start(launcher, tp=tp, dp=dp, flags=(*FLAGS, *flags)).front
    for other in deployment.servers[1:]:
        other.wait_for_log("This node is ready")
    return front


def begin(server, bodies):
    """Returns once each has generated a little."""
    pending = [Pending(server, body) for body in bodies]
    wait_running(server, len(pending))
    wait_for_progress(server)
    return pending


def running_counts(server):
    return [load["num_running_reqs"] for load in loads(server)]


def wait_recovered(server, count=1):
    def has_recovered():
        assert server.process.poll() is None, server.log
        return server.log.count("serves again") >= count

    wait_until(has_recovered, "the instance to serve again")


def assert_undisturbed(server, pending, device):
    wait_running(server, len(pending))
    wait_for_progress(server)
    replies = [request.end() for request in pending]
    wait_idle(server)
    assert server.post("/flush_cache").status_code == 200
    for request, reply in zip(pending, replies, strict=True):
        length = reply["meta_info"]["completion_tokens"]
        assert reply["meta_info"]["finish_reason"]["type"] == "abort" and length == len(reply["output_ids"]) > 0
        if device == "cpu":  # a GPU's sums depend on the batch
            sampling = request.body["sampling_params"] | {"max_new_tokens": length}
            again = server.post("/generate", request.body | {"sampling_params": sampling, "stream": False})
            assert result_of(reply) == result_of(again.json())


@contextlib.contextmanager
def restart_held_up(deployment, victim):
    """Kills `victim`. The one worker that is started next finds a named pipe for its config.json, and waits there."""
    config, pipe = deployment.model / "config.json", deployment.model / "pipe"
    contents = config.read_bytes()
    os.mkfifo(pipe)
    config.unlink()
    config.hardlink_to(pipe)

    def open_to_reader():
        with contextlib.suppress(OSError):
            return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)

    deployment.find(victim).kill()
    with os.fdopen(wait_until(open_to_reader, "the new worker"), "wb", buffering=0) as writer:
        config.unlink()
        config.write_bytes(contents)
        yield
        with contextlib.suppress(BrokenPipeError):
            writer.write(contents)


@pytest.mark.parametrize(
    ("launcher", "tp", "dp", "flags", "victim"),
    [
        pytest.param("local", 1, 1, (), "worker-0", marks=pytest.mark.sanitized),
        ("local", 2, 1, (), "scheduler-0"),
        ("local", 2, 2, ("--enable-dp-attention",), "worker-1"),
        pytest.param("nodes", 2, 1, (), "worker-1", marks=pytest.mark.sanitized),
        ("nodes", 2, 1, (), "worker-0"),
        ("nodes", 1, 2, (), "scheduler-1"),
    ],
)
def test_results_survive_a_kill(deployment, device, launcher, tp, dp, flags, victim):
    server = start(deployment, launcher, "--enable-return-hidden-states", *flags, tp=tp, dp=dp)
    bodies = [request_of(kind, ENDLESS, stream=kind == "grammar") for kind in KINDS]
    bodies.append(request_of("greedy", ENDLESS, return_hidden_states=True, data_parallel_rank=dp - 1))
    pending = begin(server, bodies)
    deployment.find(victim).kill()
    wait_recovered(server)
    assert_undisturbed(server, pending, device)
    assert set(deployment.stop()) == {0}
    deployment.wait_gone()


def test_a_stalled_worker_is_replaced(deployment, device):
    server = start(deployment, "local", "--watchdog-timeout", 8)
    pending = begin(server, [request_of("seeded", ENDLESS)])
    stalled = deployment.find("worker-0")
    stalled.suspend()
    wait_recovered(server)
    assert "stalled: rank 0 did not report" in server.log and not stalled.is_running()
    assert_undisturbed(server, pending, device)


@pytest.mark.sanitized
def test_what_comes_during_a_restart_waits_for_it(deployment):
    server = start(deployment)
    expected = result_of(server.post("/generate", request_of("seeded", 8)).json())
    with ThreadPoolExecutor() as pool:
        with restart_held_up(deployment, "worker-0"):
            wait_until(lambda: server.get("/health").status_code == 503, "/health to tell")
            assert "restarting" in server.get("/health_generate").json()["message"]
            assert "died of signal 9 (Killed). Restarting instance 0 (1 of 5)." in server.log
            waiting, abandoned = Pending(server, request_of("seeded", 8)), Pending(server, request_of("greedy", 8))
            flush = pool.submit(server.post, "/flush_cache?timeout=170")
            wait_until(lambda: abandoned.abort() or not abandoned.is_alive(), "the abort to find its request")
            assert abandoned.reply()["output_ids"] == []
            assert waiting.is_alive() and not flush.done()
        assert result_of(waiting.reply()) == expected
        assert flush.result().status_code == 200
    assert server.get("/health_generate").status_code == 200
    assert metric(server, "num_restarts_total") == 1


def test_requests_move_to_a_live_instance_unless_pinned(deployment, device):
    server = start(deployment, "local", "--load-balance-method", "round_robin", dp=2)
    pinned = begin(server, [request_of("seeded", ENDLESS, data_parallel_rank=1)])
    free = [Pending(server, request_of(kind, ENDLESS)) for kind in ("grammar", "penalties", "logprobs", "greedy")]
    wait_until(lambda: running_counts(server) == [2, 3], "the requests to be shared out")
    with restart_held_up(deployment, "worker-1"):
        wait_until(lambda: running_counts(server) == [4, 0], "the requests to move")
        wait_for_progress(server)
        assert server.get("/health").status_code == server.get("/health_generate").status_code == 200
    wait_until(lambda: running_counts(server) == [4, 1], "the pinned request to go on")
    assert_undisturbed(server, pinned + free, device)


def test_a_request_that_ran_in_two_crashes_fails_alone(deployment, device):
    server = start(deployment, "local", "--max-running-requests", 1)
    (suspect,) = begin(server, [request_of("greedy", ENDLESS)])
    queued = Pending(server, request_of("seeded", ENDLESS))
    for crash in (1, 2):
        wait_until(lambda: metric(server, "num_queue_reqs") == 1, "the second request to queue")
        wait_for_progress(server)
        deployment.find("worker-0").kill()
        wait_recovered(server, crash)
    assert "running in two crashes" in suspect.reply()["message"] and suspect.status == 500
    assert_undisturbed(server, [queued], device)


def save_config(deployment, **changes):
    path = deployment.model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=3, sort_keys=True))


def test_a_restart_takes_a_config_that_was_only_saved_again(deployment, device):
    server = start(deployment)
    pending = begin(server, [request_of("greedy", ENDLESS)])
    save_config(deployment, transformers_version="99.0")
    deployment.find("worker-0").kill()
    wait_recovered(server)
    assert_undisturbed(server, pending, device)


@pytest.mark.parametrize("changes", [{"rope_theta": 123.0}, {"rms_norm_eps": 0.25}])
def test_a_restart_refuses_a_config_of_another_model(deployment, changes):
    server = start(deployment, "local", "--max-restarts", 1)
    (pending,) = begin(server, [request_of("greedy", ENDLESS, stream=True)])
    save_config(deployment, **changes)
    deployment.find("worker-0").kill()
    assert pending.reply()["code"] == 503
    assert set(deployment.wait_gone()) == {1}
    assert "config.json has changed since the server started" in server.log


@pytest.mark.parametrize("launcher", ["local", "nodes"])
def test_restarts_that_keep_failing_end_the_server(deployment, launcher):
    server = start(deployment, launcher, "--max-restarts", 2, tp=2)
    (pending,) = begin(server, [request_of("greedy", ENDLESS, stream=True)])
    (deployment.model / "model.safetensors").unlink()
    deployment.find("worker-1").kill()
    assert pending.reply()["code"] == 503
    assert set(deployment.wait_gone()) == {1}
    assert server.log.count("Restarting instance 0") == 2
    assert "Instance 0 has no restart left (--max-restarts 2)." in server.log


def test_a_drain_waits_for_a_restart(deployment):
    server = start(deployment)
    (pending,) = begin(server, [request_of("greedy", ENDLESS)])
    server.process.terminate()
    server.wait_for_log("Finishing 1 open requests")
    deployment.find("worker-0").kill()
    wait_recovered(server)
    wait_for_progress(server)
    assert pending.end()["output_ids"]
    assert server.wait() == 0


def test_a_server_with_no_requests_stops_without_finishing_a_restart(deployment):
    server = start(deployment, "nodes", dp=2)
    with restart_held_up(deployment, "worker-1"):
        assert deployment.stop() == [0, 0]
    assert "serves again" not in server.log
    deployment.wait_gone()


def test_a_restart_keeps_the_flags_that_the_server_began_with(deployment, device, tmp_path):
    flags = tmp_path / "flags.yaml"
    flags.write_text("max-running-requests: 8\n")
    server = start(deployment, "local", "--config", flags)
    pending = begin(server, [request_of("greedy", ENDLESS)])
    flags.write_text("no-such-flag: 1\n")
    deployment.find("worker-0").kill()
    wait_recovered(server)
    assert_undisturbed(server, pending, device)


def test_a_worker_that_stalls_while_it_stages_weights_is_replaced(deployment):
    server = start(deployment, "local", "--watchdog-timeout", 1, "--dist-timeout", 5)
    deployment.find("worker-0").suspend()
    reply = server.post("/update_weights_from_disk", {"model_path": str(deployment.model)})
    assert reply.json()["success"] is True
    assert "did not answer within 6 s" in server.log
    wait_recovered(server)
