"""/update_weights_from_disk changes every rank or none, and no reply mixes two versions."""

import json
import os
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from recovery.workload import metric
from support.server import wait_until
from training.client import FLAGS, Endless, Traffic, in_background, meta, order, scores, scores_of, update


def assert_rolled_back(reply, cause):
    assert reply.status_code == 400 and reply.json()["success"] is False
    assert "rolled back" in reply.json()["message"] and cause in reply.json()["message"], reply.text


def write_shards(source, folder, spoil):
    """Two shards. `spoil` changes the tensors of the last."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    last = {name: tensors.pop(name) for name in list(tensors) if "layers.1." in name}
    spoil(last)
    save_file(tensors, folder / "model-00001-of-00002.safetensors")
    save_file(last, folder / "model-00002-of-00002.safetensors")
    return folder


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (2, 1), (1, 2)])
def test_an_update_under_traffic_equals_a_fresh_server(start, weights, fresh, tp, dp):
    server = start(weights(0), tp=tp, dp=dp)
    expected = {"default": fresh(0, tp=tp), "v1": fresh(1, tp=tp)}
    assert expected["default"] != expected["v1"]
    with Traffic(server) as traffic:
        assert update(server, weights(1), weight_version="v1").json()["success"]
    assert {reply["weight_version"] for reply in traffic.replies} == set(expected)
    assert all(scores_of(reply) == expected[reply["weight_version"]] for reply in traffic.replies)
    assert all(scores(server, data_parallel_rank=rank) == expected["v1"] for rank in range(dp))
    info = server.get("/model_info").json()
    assert (info["weight_version"], info["model_path"]) == ("v1", str(weights(1)))


@pytest.mark.sanitized
def test_a_failed_update_needs_nothing_of_the_old_files(start, weights, fresh, tmp_path):
    served = shutil.copytree(weights(0), tmp_path / "served")
    server = start(served)
    shutil.rmtree(served)
    name = "model.layers.1.mlp.down_proj.weight"
    cut = write_shards(weights(1), served, lambda last: None)
    os.truncate(cut / "model-00002-of-00002.safetensors", 20000)
    other_theta = shutil.copytree(weights(1), tmp_path / "theta")
    config = json.loads((other_theta / "config.json").read_text())
    (other_theta / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5}))
    cases = {
        "model-00002-of-00002": cut,
        "lack the tensor": write_shards(weights(1), tmp_path / "lacking", lambda last: last.pop(name)),
        "shape": write_shards(weights(1), tmp_path / "shape", lambda last: last.update({name: last[name][:8]})),
        "no place": write_shards(weights(1), tmp_path / "extra", lambda last: last.update(extra=last[name])),
        "RoPE": other_theta,
        "No such file": tmp_path / "nowhere",
    }
    with Traffic(server) as traffic:
        for cause, folder in cases.items():
            assert_rolled_back(update(server, folder, weight_version="v1"), cause)
    assert all((reply["weight_version"], scores_of(reply)) == ("default", fresh(0)) for reply in traffic.replies)

    bare = write_shards(weights(1), tmp_path / "bare", lambda last: None)
    (bare / "config.json").unlink()
    (bare / "optimizer.safetensors").write_bytes(b"not for the server")
    prompt = {"input_ids": list(range(3, 203))}
    assert [meta(server, **prompt)["cached_tokens"] > 0 for _ in range(2)] == [False, True]
    assert update(server, bare).json()["success"]
    assert meta(server, **prompt)["cached_tokens"] == 0 and scores(server) == fresh(1)


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)])
def test_one_host_with_a_stale_copy_stops_the_update_everywhere(deploy, weights, fresh, tmp_path, tp, dp):
    """The second node has read every byte by the time that it finds out, and the first has found nothing wrong."""
    deployment = deploy(weights(0))
    for node, seed in enumerate((1, 2)):
        home = shutil.copytree(weights(seed), tmp_path / f"node-{node}" / "new").parent
        deployment.add_node(node, "--tp", tp, "--dp", dp, *FLAGS, prefix=("env", "-C", home))
    server = deployment.front.wait_ready()
    with Traffic(server) as traffic:
        assert_rolled_back(update(server, "new"), "differ between hosts")
    assert all(scores_of(reply) == fresh(0, tp=tp) for reply in traffic.replies)
    assert all(scores(server, data_parallel_rank=rank) == fresh(0, tp=tp) for rank in range(dp))

    shutil.copytree(weights(1), tmp_path / "node-1" / "new", dirs_exist_ok=True)
    assert update(server, "new").json()["success"]
    assert all(scores(server, data_parallel_rank=rank) == fresh(1, tp=tp) for rank in range(dp))


@pytest.mark.sanitized
def test_an_update_waits_for_running_requests_or_aborts_them(start, weights, fresh):
    server = start(weights(0))
    stream = Endless(server)
    updating = in_background(update, server, weights(1), weight_version="v1")
    server.wait_for_log("waits for 1 running")
    held = in_background(meta, server)
    stream.wait_for(len(stream.scores) + 12)
    assert not updating.done() and not held.done()
    assert stream.abort()["weight_version"] == "default" and stream.scores[:12] == fresh(0)
    assert updating.result().json()["success"]
    assert (held.result()["weight_version"], scores_of(held.result())) == ("v1", fresh(1))

    stream = Endless(server)
    assert update(server, weights(0), weight_version="v2", abort_all_requests=True).json()["success"]
    ending = stream.wait_ended()
    assert (ending["finish_reason"]["type"], ending["weight_version"]) == ("abort", "v1")

    stream = Endless(server)
    assert order(server, "/update_weight_version", new_version="v3")["new_version"] == "v3"
    assert stream.wait_ended()["weight_version"] == "v2"
    assert meta(server)["weight_version"] == "v3"


def test_a_restarted_instance_returns_with_the_new_weights_and_the_pause(deploy, weights, fresh):
    deployment = deploy(weights(0)).start("local", tp=1, flags=(*FLAGS, "--enable-metrics"))
    server = deployment.front
    assert update(server, weights(1), keep_pause=True).json()["success"]
    held = in_background(scores, server)
    deployment.find("worker-0").kill()
    wait_until(lambda: metric(server, "num_restarts_total") == 1, "the crash")
    wait_until(lambda: server.get("/health").status_code == 200, "the restart")
    assert not held.done()
    order(server, "/continue_generation")
    assert held.result() == fresh(1)


def test_refusals(start, weights):
    server = start(weights(0), "--admin-api-key", "secret")
    cases = [
        ("/update_weights_from_disk", {}, "model_path is required"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "NUL"),
        ("/update_weights_from_disk", {"model_path": "a", "load_format": "pt"}, "load_format"),
        ("/update_weight_version", {"new_version": 3}, "new_version must be a string"),
        ("/pause_generation", {"mode": "nap"}, "abort, retract or in_place"),
        ("/release_memory_occupation", {}, "--enable-memory-saver"),
        ("/resume_memory_occupation", {}, "--enable-memory-saver"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "b"}, "--enable-lora"),
        ("/unload_lora_adapter", {"lora_name": "a"}, "--enable-lora"),
    ]
    for route, body, cause in cases:
        assert server.post(route, body).status_code == 401
        reply = server.post(route, body, headers={"Authorization": "Bearer secret"})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"], reply.text
    assert server.post("/continue_generation").status_code == 401
    reply = server.post("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]})
    assert reply.status_code == 400 and "/update_weights_from_disk" in reply.text
