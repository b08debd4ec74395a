"""Pausing in its three modes, and giving memory back."""

import shutil

import pytest

from launch.deployment import generation
from training.client import FLAGS, Endless, in_background, load, meta, order, scores, scores_of, update


def generated_tokens(server):
    return next(
        float(line.split()[-1])
        for line in server.get("/metrics").text.splitlines()
        if line.startswith("sglang:generation_tokens_total") and 'is_streaming="true"' in line
    )


@pytest.mark.parametrize(("mode", "paused_load"), [("retract", (0, 1)), ("in_place", (1, 0))])
def test_a_paused_request_goes_on_as_if_nothing_had_happened(start, weights, fresh, mode, paused_load):
    server = start(weights(0), "--enable-metrics")
    stream = Endless(server)
    order(server, "/pause_generation", mode=mode)
    count = int(generated_tokens(server))
    held = in_background(scores, server)
    assert server.get("/health_generate").status_code == 200
    assert server.post("/flush_cache").status_code == (200 if mode == "retract" else 400)
    assert load(server) == paused_load
    assert generated_tokens(server) == count and not held.done()

    order(server, "/continue_generation")
    stream.wait_for(count + 12)
    stream.abort()
    assert held.result() == fresh(0)
    assert stream.scores[: count + 12] == scores(server, count + 12)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_only_a_pause_in_place_lets_a_reply_span_an_update(start, weights, fresh, mode):
    server = start(weights(0), "--enable-metrics")
    stream = Endless(server)
    order(server, "/pause_generation", mode=mode)
    count = int(generated_tokens(server))
    held = in_background(meta, server)
    assert update(server, weights(1), weight_version="v1").json()["num_paused_requests"] == (mode == "in_place")
    assert not held.done()
    order(server, "/continue_generation")
    assert (held.result()["weight_version"], scores_of(held.result())) == ("v1", fresh(1))
    if mode != "in_place":
        ending = stream.wait_ended()
        assert (ending["finish_reason"]["type"], ending["weight_version"]) == ("abort", "default")
        assert len(stream.scores) == count
        return

    stream.wait_for(count + 70)
    assert stream.abort()["weight_version"] == "v1"
    prompt = generation(0)["input_ids"] + [token for token, _ in stream.scores[: count + 70]]
    warm = scores(server, input_ids=prompt)
    assert warm == scores(server, input_ids=prompt, cache_salt="cold"), "KV of the old weights was a hit."


@pytest.mark.sanitized
def test_stopping_a_paused_server_ends_its_requests(start, weights):
    server = start(weights(0))
    stream = Endless(server)
    order(server, "/pause_generation", mode="in_place")
    assert server.stop() == 0
    assert stream.wait_ended()["finish_reason"]["type"] == "abort"
    assert "Giving up" not in server.log


def used_bytes(deployment, device):
    if device == "cpu":
        return deployment.find("worker-0").memory_info().rss
    import torch

    free, total = torch.cuda.mem_get_info()
    return total - free


def test_release_hands_the_memory_back(deploy, smollm2, device):
    flags = (*FLAGS, "--enable-memory-saver", "--skip-server-warmup")
    deployment = deploy(smollm2).start("local", tp=1, flags=flags)
    server = deployment.front
    before = scores(server, 2)
    usage = server.get("/server_info").json()["internal_states"][0]["memory_usage"]
    # The CPU's pool takes memory only as it is written.
    held_bytes = (usage["weight"] + (usage["kvcache"] if device == "cuda" else 0)) * 2**30
    occupied = used_bytes(deployment, device)
    assert order(server, "/release_memory_occupation") is None
    assert occupied - used_bytes(deployment, device) >= 0.95 * held_bytes
    refusal = server.post("/generate", generation(1))
    assert refusal.status_code == 503 and "/resume_memory_occupation" in refusal.text
    order(server, "/resume_memory_occupation")
    after = meta(server, 2)
    assert (after["cached_tokens"], scores_of(after)) == (0, before)


@pytest.mark.parametrize("has_backup", [False, pytest.param(True, marks=pytest.mark.sanitized)])
def test_a_trainer_writes_over_the_files_while_the_memory_is_released(start, weights, fresh, tmp_path, has_backup):
    served = shutil.copytree(weights(0), tmp_path / "served")
    server = start(served, "--enable-memory-saver", *["--enable-weights-cpu-backup"] * has_backup, tp=2)
    order(server, "/release_memory_occupation", tags=["weights", "kv_cache", "cuda_graph"])
    shutil.copytree(weights(1), served, dirs_exist_ok=True)
    order(server, "/resume_memory_occupation", tags=["weights"])
    assert "KV cache is released" in server.post("/continue_generation").text
    order(server, "/resume_memory_occupation", tags=["kv_cache"])
    if has_backup:
        assert scores(server) == fresh(0, tp=2)
    else:
        refusal = server.post("/generate", generation(1))
        assert refusal.status_code == 503 and "/update_weights_from_disk" in refusal.text
    assert update(server, served).json()["success"]
    assert scores(server) == fresh(1, tp=2)

    order(server, "/release_memory_occupation")
    assert update(server, weights(0)).json()["success"]
    order(server, "/resume_memory_occupation")
    assert scores(server) == fresh(0, tp=2)
    assert "kv_cache and cuda_graph" in server.post("/release_memory_occupation", {"tags": ["all"]}).text


def test_a_paused_request_outlives_the_release_of_its_kv(start, weights):
    server = start(weights(0), "--enable-memory-saver", "--enable-metrics")
    stream = Endless(server)
    order(server, "/pause_generation", mode="in_place")
    count = int(generated_tokens(server)) + 12
    for route in ("/release_memory_occupation", "/resume_memory_occupation", "/continue_generation"):
        order(server, route)
    stream.wait_for(count)
    stream.abort()
    assert stream.scores[:count] == scores(server, count, cache_salt="cold")
