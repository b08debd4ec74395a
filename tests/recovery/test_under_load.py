"""What must still work while the server is full: a rank that lags, a feature's first use, and a drain."""

import json
import random
import re
import threading
import time

import numpy
from safetensors.numpy import save_file

from launch.tiny_model import HIDDEN
from recovery.sockets import receive, send, stall_a_reader
from recovery.workload import KINDS, Pending, loads, request_of, result_of, wait_idle
from serve.api_support import post, wait_for_requests
from support.server import wait_until


def hold_back_at_random(process, should_end):
    chance = random.Random(1)
    while not should_end.wait(chance.uniform(0, 0.01)):
        process.suspend()
        time.sleep(chance.uniform(0, 0.005))
        process.resume()


def test_a_lagging_rank_under_overload_changes_no_result(deployment, device):
    server = deployment.start("local", flags=("--max-running-requests", 3, "--max-queued-requests", 3)).front
    bodies = [request_of(kind, 24) for kind in KINDS]
    expected = [result_of(post(server, "/generate", **body)) for body in bodies]
    should_end = threading.Event()
    holder = threading.Thread(target=hold_back_at_random, args=(deployment.find("worker-1"), should_end))
    holder.start()
    served, refusals = set(), 0
    try:
        while len(served) < len(bodies) or refusals < 30:
            picks = [(len(served) + refusals + i) % len(bodies) for i in range(16)]
            connections = [send(server, "/generate", bodies[pick]) for pick in picks]
            for pick, (status, reply) in zip(picks, map(receive, connections), strict=True):
                assert status in (200, 503)
                refusals += status == 503
                if status == 200:
                    served.add(pick)
                    assert device != "cpu" or result_of(json.loads(reply)) == expected[pick]
    finally:
        should_end.set()
        holder.join()
    wait_idle(server)
    assert "Restarting" not in server.log


def write_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name, draw = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight", numpy.random.default_rng(0).normal
    shapes = {"A": (4, HIDDEN), "B": (HIDDEN, 4)}
    tensors = {name.format(side): draw(0, 0.3, shape).astype(numpy.float32) for side, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def test_each_feature_works_when_it_is_first_used_on_a_full_server(serve, byte_model, tmp_path):
    """A worker is refused any device memory once it has its pool, so a feature that took some would fail here."""
    flags = ("--max-total-tokens", 512, "--max-running-requests", 8, "--enable-priority-scheduling")
    server = serve(*flags, "--lora-paths", f"tuned={write_adapter(tmp_path / 'tuned')}", model=byte_model)
    crowd = request_of("greedy", 400)
    crowd["sampling_params"] |= {"n": 1024}
    plain = Pending(server, crowd)
    wait_until(lambda: loads(server)[0]["num_used_tokens"] > 400, "the pool to fill")

    def ask(kind, sampling=None, **fields):
        body = request_of(kind, 12, priority=1, **fields)
        body["sampling_params"] |= sampling or {}
        return post(server, "/generate", **body)

    assert re.fullmatch(r"[a-f]{5}-[0-9]{3}é ", ask("grammar")["text"])
    assert len(ask("logprobs")["meta_info"]["output_top_logprobs"]) == 12
    assert len({reply["text"] for reply in ask("seeded", {"n": 3})}) == 3
    assert ask("greedy", lora_path="tuned")["output_ids"] != ask("greedy")["output_ids"]
    assert loads(server)[0]["num_waiting_reqs"] > 0
    plain.end()
    wait_idle(server)
    assert "Restarting" not in server.log


def test_a_drain_finishes_ten_streams_and_waits_for_a_client_that_has_stopped_reading(deployment):
    """check_load.py has the deadline, for a client that never reads again."""
    server = deployment.add("--cpu-threads", 1).wait_ready()
    with stall_a_reader(server) as stalled:
        worker = deployment.find("worker-0")
        worker.suspend()
        streams = [Pending(server, request_of("seeded", 20, stream=True)) for _ in range(10)]
        wait_for_requests(server, 10)
        server.process.terminate()
        wait_until(lambda: server.get("/health").status_code == 503, "the drain to begin")
        assert server.post("/generate", request_of("greedy", 1)).status_code == 503
        worker.resume()
        assert [len(stream.reply()["output_ids"]) for stream in streams] == [20] * 10
        status, events = receive(stalled)
    assert status == 200 and events.endswith(b"data: [DONE]\n\n")
    assert server.wait() == 0
