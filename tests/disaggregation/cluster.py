"""Prefill and decode servers, and what tests ask of them."""

import contextlib
import os
import random
import re
import signal

import psutil

from launch.deployment import KEY
from support.ports import free_port
from support.server import Server, wait_until

# Tests that lose no peer on purpose must not lose one to a crowded machine.
ENDLESS_PATIENCE = ("--disaggregation-timeout", 600)


class Cluster:
    """Servers of one model, which all end with it."""

    def __init__(self, model, device):
        self.model = model
        self._flags = ("--device", device, "--cpu-threads", 1, "--max-total-tokens", 16384, "--enable-metrics")
        self._flags += ("--gpu-id-step", 0, *ENDLESS_PATIENCE)
        self._stack = contextlib.ExitStack()

    def plain(self, *flags, model=None, env=None, **options):
        model = model or self.model
        tokenizer = () if (model / "tokenizer.json").exists() else ("--skip-tokenizer-init",)
        env = {"SLUICE_CLUSTER_KEY": KEY, **(env or {})}
        return self._stack.enter_context(Server(model, *self._flags, *tokenizer, *flags, env=env, **options))

    def prefill(self, *flags, bootstrap_port=None, host="127.0.0.1", **options):
        bootstrap_port = bootstrap_port or free_port()
        mode = ("--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", bootstrap_port)
        server = self.plain(*mode, *flags, **options)
        server.bootstrap_port = bootstrap_port
        server.address = f"{host}:{bootstrap_port}"
        return server

    def decode(self, prefills, *flags, **options):
        """Returns once all of them are ready, but perhaps before they have met."""
        addresses = [prefill.wait_ready().address for prefill in prefills]
        peers = ("--prefill-servers", *addresses) if addresses else ()
        return self.plain("--disaggregation-mode", "decode", *peers, *flags, **options).wait_ready()

    def pair(self, prefill_flags=(), decode_flags=(), **options):
        prefill = self.prefill(*prefill_flags, **options)
        decode = self.decode([prefill], *decode_flags, **options)
        wait_for_peers(decode, 1)
        return prefill, decode

    @contextlib.contextmanager
    def stopped(self, server, title=None):
        """Freezes the server's processes, or only the one with this title."""
        processes = [one for one in processes_of(server) if not title or one.cmdline() == [f"sluice::{title}"]]
        assert processes
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def close(self):
        self._stack.close()


def processes_of(server):
    supervisor = psutil.Process(server.process.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def kill(server):
    processes = processes_of(server)
    os.killpg(server.process.pid, signal.SIGKILL)
    server.wait()

    def is_dead(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return True

    wait_until(lambda: all(map(is_dead, processes)), "the server's processes to end")


def readings(server, name):
    """One for each replica."""
    values = [float(value) for value in re.findall(rf"^sglang:{name}{{.*}} (\S+)$", server.get("/metrics").text, re.M)]
    assert values, name
    return values


def metric(server, name):
    return sum(readings(server, name))


def wait_for_peers(server, count):
    wait_until(lambda: set(readings(server, "num_disaggregation_peers")) == {count}, f"{count} peers")


def wait_until_empty(*servers):
    """No page is held, and no request is left."""
    names = ("num_used_tokens", "num_running_reqs", "num_queue_reqs", "num_prefill_inflight_queue_reqs")
    wait_until(lambda: not any(metric(server, name) for server in servers for name in names), "all pages to be free")


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, 259), k=length)


def request_for(prompts, sampling=None, **fields):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, **(sampling or {})}
    return {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, **fields}


def answers(server, prompts, sampling=None, **fields):
    """For each prompt, its tokens with their log-probabilities."""
    reply = server.post("/generate", request_for(prompts, sampling, **fields))
    assert reply.status_code == 200, reply.text
    return [one["meta_info"]["output_token_logprobs"] for one in reply.json()]


def assert_agree(actual, expected, device):
    """To the bit on the CPU. A GPU sums a prompt's last token in another order when it runs alone."""
    if device == "cpu":
        assert actual == expected
    else:
        assert all(abs(one[0][0] - other[0][0]) < 0.05 for one, other in zip(actual, expected, strict=True))
