"""The three ways of starting a deployment, behind one interface."""

import contextlib
import signal
import threading

import httpx
import psutil

from support.ports import free_port
from support.programs import BUILD
from support.server import Server, wait_until

KEY = "a secret that the tests' nodes share"
GONE_SECONDS = 10
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe")
MPI_ENVIRONMENT = {
    # Open MPI's own leaks cannot be told from ours, because it unloads the plug-ins that made them.
    "ASAN_OPTIONS": "detect_leaks=0",
    # Some containers forbid one process to read another's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}
SCRIPT = (BUILD / "bin" / "sluice-node",)


class Deployment:
    """Servers that belong together. The first has the API."""

    def __init__(self, model, device):
        self.model = model
        self.servers = []
        self.dist_port = free_port()
        self._flags = ("--device", device, "--max-total-tokens", 65536)
        if not (model / "tokenizer.json").exists():
            self._flags += ("--skip-tokenizer-init",)
        if device == "cuda":
            self._flags += ("--gpu-id-step", 0)
        self._stack = contextlib.ExitStack()

    @property
    def front(self):
        return self.servers[0]

    @property
    def log(self):
        return "\n".join(server.log for server in self.servers)

    def add(self, *flags, **options):
        server = self._stack.enter_context(Server("--model-path", self.model, *self._flags, *flags, **options))
        self.servers.append(server)
        return server

    def add_node(self, rank, *flags, count=2, host="127.0.0.1", key=KEY, **options):
        place = ("--nnodes", count, "--node-rank", rank, "--dist-init-addr", f"{host}:{self.dist_port}")
        return self.add(*place, *flags, env={"SLUICE_CLUSTER_KEY": key}, **options)

    def add_mpirun(self, ranks, *flags, mpirun_flags=(), prefix=()):
        return self.add(*flags, prefix=(*prefix, *MPIRUN, "-np", ranks, *mpirun_flags), env=MPI_ENVIRONMENT)

    def start(self, launcher, tp=2, dp=1, flags=(), wait=True):
        flags = ("--tp", tp, "--dp", dp, *flags)
        if launcher == "local":
            self.add(*flags)
        elif launcher == "mpirun":
            self.add_mpirun(tp if "--enable-dp-attention" in flags else tp * dp, *flags)
        else:
            self.add_node(0, *flags)
            self.add_node(1, *flags)
        if wait:
            self.front.wait_ready()
        return self

    def processes(self):
        """Everything that the servers started, orphans included: all inherit a TMPDIR that nothing else has."""
        marks = {str(server.temporary_folder) for server in self.servers}
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TMPDIR") in marks
        ]

    def find(self, title):
        """`title` is as `ps` shows it after "sluice::", or "supervisor-N" for the parent of worker N."""
        if title.startswith("supervisor"):
            return self.find(title.replace("supervisor", "worker")).parent()
        (process,) = wait_until(
            lambda: [process for process in self.processes() if process.info["cmdline"] == [f"sluice::{title}"]], title
        )
        return process

    def wait_gone(self):
        """Returns the servers' exit statuses once no process and no socket of theirs is left."""
        wait_until(lambda: not self.processes(), "every process to end", GONE_SECONDS)
        assert not [path for server in self.servers for path in server.temporary_folder.glob("sluice-*")]
        return [server.wait() for server in self.servers]

    def close(self):
        with self._stack:
            with contextlib.suppress(psutil.NoSuchProcess):
                if self.servers and self.front.process.poll() is None:
                    self.stop()
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def stop(self):
        """Drains by SIGUSR1, which every launcher passes on."""
        self.front.process.send_signal(signal.SIGUSR1)
        return [server.wait() for server in self.servers]


def generation(tokens, **fields):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": list(range(5, 45)), "sampling_params": sampling, **fields}


def answer(server, **fields):
    """Twelve greedy tokens, each with its log-probability."""
    reply = server.post("/generate", generation(12, return_logprob=True, **fields))
    assert reply.status_code == 200, reply.text
    scored = [(token, logprob) for logprob, token, _ in reply.json()["meta_info"]["output_token_logprobs"]]
    assert len(scored) == 12
    return scored


class Stream(threading.Thread):
    """A streaming client. It is made once its first token has come."""

    def __init__(self, server, tokens=30000):
        super().__init__(daemon=True)
        self.server = server
        self.tokens = tokens
        self.events = []
        self.was_cut = False
        self.start()
        wait_until(lambda: self.events or not self.is_alive(), "the first token")
        assert self.events and "error" not in self.events[0], self.events

    def run(self):
        try:
            body = generation(self.tokens, stream=True)
            with httpx.stream("POST", f"{self.server.url}/generate", json=body, timeout=None, trust_env=False) as reply:
                for line in reply.iter_lines():
                    if line:
                        self.events = [*self.events[-2:], line.removeprefix("data: ")]
        except httpx.TransportError:
            self.was_cut = True

    def was_told_of_failure(self):
        return not self.was_cut and any('"error"' in event or '"abort"' in event for event in self.events)
