"""The soak and the checks of scale, outside CI. $SLUICE_SOAK_SECONDS sets the soak's length."""

import json
import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from recovery.sockets import receive, send, stall_a_reader
from recovery.workload import ENDLESS, KINDS, Pending, loads, request_of, wait_idle, wait_running
from support.server import wait_until

SOAK_SECONDS = int(os.environ.get("SLUICE_SOAK_SECONDS", 1200))
MIB = 1 << 20
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
SCORED = {"return_logprob": True, "top_logprobs_num": 128}
LARGE_CALL = {"function": {"name": "f", "arguments": '{"a": [' + "{}," * 10**6 + "1]}"}}
BAD = [b"{", b'{"text": []}', b'{"input_ids": [-1]}', b'{"text": "a", "sampling_params": {"regex": "(a"}}']


def resident_bytes(deployment):
    return {process.info["cmdline"][0]: process.memory_info().rss for process in deployment.processes()}


def one_of_everything(server, chance):
    body = request_of(chance.choice(list(KINDS)), chance.randrange(1, 120), stream=chance.random() < 0.5)
    body["text"] = body["text"] * chance.randrange(3) + str(chance.random())
    body["sampling_params"] |= {"n": chance.choice([1, 1, 3]), "stop": "zz", "stream_interval": 16}
    chat = chance.choice(["/v1/chat/completions", "/v1/messages"])
    leaver = send(server, "/generate", request_of("grammar", 400, stream=True))
    aborted = send(server, "/generate", request_of("seeded", 400, rid=(name := f"{chance.random()}.")))
    assert receive(send(server, "/generate", body))[0] == 200
    leaver.close()
    assert receive(send(server, "/abort_request", {"rid": name}))[0] == receive(aborted)[0] == 200
    assert receive(send(server, chat, CHAT | {"stream": chance.random() < 0.5}))[0] == 200
    assert receive(send(server, "/generate", chance.choice(BAD)))[0] == 400


@pytest.mark.timeout(SOAK_SECONDS + 600)
def test_soak(deployment):
    server = deployment.add("--max-total-tokens", 2048, "--cpu-threads", 1).wait_ready()

    def keep_busy(seed, end):
        chance, rounds = random.Random(seed), 0
        while time.monotonic() < end:
            one_of_everything(server, chance)
            rounds += 1
        return rounds

    readings = []
    for half in range(2):
        with ThreadPoolExecutor(8) as pool:
            end = time.monotonic() + SOAK_SECONDS / 2
            rounds = sum(pool.map(keep_busy, range(8 * half, 8 * half + 8), [end] * 8))
        wait_idle(server)
        readings.append(resident_bytes(deployment))
        print(f"{rounds} rounds, then MiB:", {name: round(size / MIB, 1) for name, size in readings[-1].items()})
    for name, size in readings[1].items():
        assert size < readings[0][name] + 4 * MIB, f"{name} grew in the second half."
    assert server.post("/flush_cache").status_code == 200 and "Restarting" not in server.log


@pytest.mark.timeout(SOAK_SECONDS + 600)
def test_shards_serve_again_after_a_long_rest(deployment):
    server = deployment.start("local", tp=4, dp=4, flags=("--enable-dp-attention", "--cpu-threads", 1)).front
    before = server.post("/generate", request_of("greedy", 8)).json()
    time.sleep(SOAK_SECONDS)
    for shard in range(4):
        after = server.post("/generate", request_of("greedy", 8, data_parallel_rank=shard)).json()
        assert after["output_ids"] == before["output_ids"]
    assert "Restarting" not in server.log


def test_a_drain_ends_by_its_deadline(deployment):
    server = deployment.add("--cpu-threads", 1).wait_ready()
    with stall_a_reader(server):
        endless = request_of("greedy", ENDLESS, stream=True)
        endless["sampling_params"] |= {"n": 64, "stream_interval": 1000}
        unfinished = Pending(server, endless)
        wait_until(lambda: unfinished.last_line, "the stream to begin")
        server.process.terminate()
        assert "shut down before the request had finished" in unfinished.reply()["error"]["message"]
        assert server.wait(10) == 0
    assert "Giving up on 2 requests after draining for 60 s" in server.log


def test_four_thousand_streams_at_once(deployment):
    count = 4000
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    server = deployment.add("--cpu-threads", 1).wait_ready()
    worker = deployment.find("worker-0")
    worker.suspend()  # so that none ends before the last has come
    body = {"input_ids": [5], "stream": True, "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    streams = [send(server, "/generate", body) for _ in range(count)]
    wait_until(lambda: server.get("/get_load").json()[0]["num_reqs"] == count, "all to be open")
    worker.resume()
    for status, events in map(receive, streams):
        *_, last, done = events.strip().split(b"\n\n")
        assert status == 200 and done == b"data: [DONE]"
        assert len(json.loads(last.removeprefix(b"data: "))["output_ids"]) == 4
    wait_idle(server)


def host_cost(processes):
    """Seconds on a core, and the greatest resident size."""
    seconds = peak_bytes = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as statistics:
                seconds += int(statistics.read().split()[0]) / 1e9
        with open(f"/proc/{process.pid}/status") as status:
            peak_bytes += next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return seconds, peak_bytes


def long_prompt(server, scale):
    reply = server.post("/generate", request_of("greedy", 1) | {"text": f"{scale:03}ab de. " * 160 * scale})
    assert reply.json()["meta_info"]["prompt_tokens"] == 1600 * scale


def large_batch(server, scale):
    reply = server.post("/generate", request_of("greedy", 2) | {"text": [f"{scale}{i}" for i in range(400 * scale)]})
    assert len(reply.json()) == 400 * scale


def long_queue(server, scale):
    body = request_of("greedy", 2) | {"text": "a"}
    assert {receive(each)[0] for each in [send(server, "/generate", body) for _ in range(90 * scale)]} == {200}


@pytest.mark.parametrize("work", [long_prompt, large_batch, long_queue])
def test_ten_times_the_size_costs_the_host_about_ten_times_as_much(deployment, work):
    """Of the tokenizer process and the scheduler. A prompt's attention, in the worker, grows with its square."""
    server = deployment.add("--cpu-threads", 1).wait_ready()
    host = [deployment.find(title) for title in ("tokenizer", "scheduler-0")]
    start_seconds, start_bytes = host_cost(host)
    work(server, 1)
    middle_seconds, middle_bytes = host_cost(host)
    work(server, 10)
    end_seconds, end_bytes = host_cost(host)
    seconds = middle_seconds - start_seconds, end_seconds - middle_seconds
    mib = (middle_bytes - start_bytes) / MIB, (end_bytes - start_bytes) / MIB
    print(f"{work.__name__}: {seconds[0]:.4f} s and {mib[0]:.1f} MiB, then {seconds[1]:.4f} s and {mib[1]:.1f} MiB")
    assert seconds[1] < 20 * seconds[0] and mib[1] < 20 * max(mib[0], 0.1)


def sampling(**fields):
    return {"text": "a", "sampling_params": fields}


def test_refusals_come_within_a_second(deployment):
    server = deployment.add("--max-running-requests", 1, "--max-queued-requests", 1, "--cpu-threads", 1).wait_ready()
    beyond = {
        "body": (413, b" " * (64 * MIB + 1)),
        "depth": (400, b"[" * 100000),
        "containers": (400, b'{"a": [' + b"{}," * 2**20 + b"1]}"),
        "values": (400, b'{"a": [' + b"1," * 2**24 + b"1,1]}"),
        "context": (400, {"text": "ab " * 110000}),
        "context, by far": (400, {"text": "ab " * (20 * MIB)}),
        "context, in a batch": (400, {"text": ["ab " * 20000] * 1000}),
        "context, in ids": (400, {"input_ids": [5] * 330000}),
        "choices": (400, sampling(n=1025)),
        "sequences": (400, sampling(n=1024) | {"text": ["a"] * 65}),
        "stops": (400, sampling(stop=["a"] * 1025)),
        "grammar": (400, sampling(regex="a" * (MIB + 1))),
        "stop bytes": (400, sampling(stop="a" * 8193)),
        "stop regexes": (400, sampling(n=1024, stop_regex=["a"] * 17)),
        "stop tokens": (400, sampling(stop_token_ids=[5] * 257)),
        "biases": (400, sampling(logit_bias=dict.fromkeys(range(1025), 1))),
        "submitted bytes": (400, sampling(n=1024, regex="a" * MIB)),
        "reported values": (400, sampling(n=1024, max_new_tokens=9000) | SCORED),
        "name": (400, sampling() | {"rid": "a" * 1025}),
        "tools": (400, CHAT | {"tools": [{"function": {"name": str(i)}} for i in range(1025)]}),
        "arguments": (400, CHAT | {"messages": [{"role": "assistant", "tool_calls": [LARGE_CALL] * 20}]}),
        "queue": (503, sampling()),
    }
    running = Pending(server, request_of("greedy", ENDLESS))
    wait_running(server, 1)
    queued = Pending(server, request_of("greedy", ENDLESS))
    wait_until(lambda: loads(server)[0]["num_waiting_reqs"], "the queue to fill")
    tokenizer, seconds = deployment.find("tokenizer"), {}
    for limit, (status, body) in beyond.items():
        work_before, _ = host_cost([tokenizer])
        connection = send(server, "/v1/chat/completions" if limit in ("tools", "arguments") else "/generate", body)
        start = time.monotonic()
        assert receive(connection)[0] == status, limit
        seconds[limit] = time.monotonic() - start
        print(f"{limit}: {seconds[limit]:.3f} s, and {host_cost([tokenizer])[0] - work_before:.3f} s on a core")
    queued.end(), running.end()
    assert max(seconds.values()) < 1
