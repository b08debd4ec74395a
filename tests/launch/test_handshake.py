"""Nodes that cannot work together say why, all of them, and start nothing."""

import shutil
import socket

import pytest
import zmq

from launch.deployment import KEY, MPI_ENVIRONMENT, MPIRUN, answer
from launch.tiny_model import write_tiny_model
from support.programs import SLUICE

pytestmark = pytest.mark.sanitized


def assert_all_fail_saying(deployment, text):
    for server in deployment.servers:
        assert server.wait() == 1
        assert text in server.log
    deployment.wait_gone()


@pytest.mark.parametrize(
    ("flag", "first", "second", "text"),
    [
        ("--chunked-prefill-size", 512, 256, "--chunked-prefill-size differs between nodes: 512 on node 0, but 256 on"),
        ("--dtype", "float16", "bfloat16", '--dtype differs between nodes: "float16" on node 0, but "bfloat16" on'),
        ("--tp", 2, 4, "--tp-size differs between nodes: 2 on node 0, but 4 on node 1"),
    ],
)
def test_differing_flag(deployment, flag, first, second, text):
    deployment.add_node(0, "--tp", 2, flag, first)
    deployment.add_node(1, "--tp", 2, flag, second)
    assert_all_fail_saying(deployment, text)


def test_differing_flag_under_mpirun(deployment):
    first = (SLUICE, "serve", "--model-path", deployment.model, "--port", 0, "--tp", 2, "--random-seed", 1)
    prefix = (*MPIRUN, "-np", 1, *first, ":", "-np", 1)
    server = deployment.add("--tp", 2, "--random-seed", 2, prefix=prefix, env=MPI_ENVIRONMENT)
    assert server.wait() != 0
    assert "differs between nodes" in server.log
    deployment.wait_gone()


@pytest.mark.parametrize(
    ("change", "text"),
    [({"seed": 1}, "The model's model.safetensors differs"), ({"rope_theta": 5e5}, "rope_theta in the model's config")],
)
def test_differing_model(deployment, tmp_path, change, text):
    deployment.add_node(0, "--tp", 2)
    deployment.add_node(1, "--tp", 2, "--model-path", write_tiny_model(tmp_path, **change))
    assert_all_fail_saying(deployment, text)


def test_copy_of_the_model_in_another_folder_matches(deployment, tmp_path, single_host_answer):
    deployment.add_node(0, "--tp", 2)
    deployment.add_node(1, "--tp", 2, "--model-path", shutil.copytree(deployment.model, tmp_path / "copy"))
    assert answer(deployment.front.wait_ready()) == single_host_answer(2)


def test_node_that_comes_after_a_refusal_is_told_too(deployment):
    deployment.add_node(0, "--dp", 3, count=3)
    assert deployment.add_node(1, "--dp", 3, "--random-seed", 5, count=3).wait() == 1
    deployment.add_node(2, "--dp", 3, count=3)
    assert_all_fail_saying(deployment, "--random-seed differs")


def test_missing_nodes(deployment):
    deployment.add_node(2, "--tp", 4, count=4).wait_for_log("Waiting for node 0")
    deployment.add_node(0, "--tp", 4, "--dist-timeout", 4, count=4)
    assert_all_fail_saying(deployment, "Nodes 1, 3 did not join within 4 s")


def test_missing_node_0(deployment):
    deployment.add_node(1, "--tp", 2, "--dist-timeout", 1)
    assert_all_fail_saying(deployment, f"Node 0 did not answer at 127.0.0.1:{deployment.dist_port} within 1 s")


def test_repeated_rank(deployment):
    for rank in (0, 1, 1):
        deployment.add_node(rank, "--dp", 3, count=3)
    assert_all_fail_saying(deployment, "Two nodes were started with --node-rank 1")


def test_repeated_rank_does_not_harm_a_running_deployment(deployment, single_host_answer):
    deployment.start("nodes")
    extra = deployment.add_node(1, "--tp", 2)
    assert extra.wait() == 1
    assert "--node-rank 1 came after the deployment had started" in extra.log
    assert answer(deployment.front) == single_host_answer(2)


@pytest.mark.parametrize(("right", "wrong"), [(KEY, "another secret"), (KEY, None), (None, KEY)])
def test_wrong_secret_is_kept_out(deployment, single_host_answer, right, wrong):
    deployment.add_node(0, "--tp", 2, key=right)
    stranger = deployment.add_node(1, "--tp", 2, key=wrong)
    assert stranger.wait() == 1
    assert "SLUICE_CLUSTER_KEY differs" in stranger.log

    deployment.add_node(1, "--tp", 2, key=right)
    assert answer(deployment.front.wait_ready()) == single_host_answer(2)


def test_malformed_messages_are_ignored(deployment, single_host_answer):
    deployment.add_node(0, "--tp", 2, key=None).wait_for_log("Waiting for 1 other node")
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{deployment.dist_port}")
        stranger.send(b"\xff" * 100)
        deployment.front.wait_for_log("Ignoring a message")
    deployment.add_node(1, "--tp", 2, key=None)
    assert answer(deployment.front.wait_ready()) == single_host_answer(2)


def test_taken_meeting_port(deployment):
    with socket.create_server(("127.0.0.1", deployment.dist_port)):
        deployment.add_node(0, "--tp", 2)
        assert_all_fail_saying(deployment, f"--dist-init-addr: Port {deployment.dist_port} on 127.0.0.1 is already")
