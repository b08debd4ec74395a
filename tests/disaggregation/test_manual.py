"""The commands of docs/disaggregation.md, as they stand, on a host of their own so that their ports are free."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from disaggregation.hosts import network_of_hosts
from support.programs import SLUICE
from support.server import FAULT, READY_LINE, wait_until

MANUAL = Path(__file__).parents[2] / "docs" / "disaggregation.md"


def test_commands(checkpoint, tmp_path):
    start_servers, ask_decode, start_router, ask_router = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.S)
    path = os.pathsep.join([str(SLUICE.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {
        "MODEL": str(checkpoint("llama")),
        "PATH": path,
        "TMPDIR": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    log = tmp_path / "log"
    with network_of_hosts(1) as (host,), contextlib.ExitStack() as running:

        def start(commands):
            with log.open("ab") as output:
                options = {"stdout": output, "stderr": output, "start_new_session": True}
                shell = subprocess.Popen([*host.prefix, "bash", "-c", f"{commands}wait"], env=environment, **options)
            running.callback(shell.wait)
            running.callback(os.killpg, shell.pid, signal.SIGKILL)

        def run(commands):
            return subprocess.run([*host.prefix, "bash", "-c", commands], env=environment, capture_output=True).stdout

        def count_transfers():
            return float(run(ask_decode.splitlines()[-1]).split()[-1])

        running.callback(lambda: print(log.read_text(errors="replace")))
        start(start_servers)
        wait_until(lambda: log.read_text().count(READY_LINE) == 2, "both servers")
        wait_until(lambda: "Using the prefill server at 127.0.0.1:8998" in log.read_text(), "the servers to meet")
        assert b'"output_ids":[' in run(ask_decode)
        assert count_transfers() == 1
        start(start_router)
        wait_until(lambda: b'"output_ids":[' in run(ask_router), "an answer through the router")
        assert count_transfers() == 2
    assert not FAULT.search(log.read_text(errors="replace"))
