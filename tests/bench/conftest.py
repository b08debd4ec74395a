import json
import subprocess
from dataclasses import dataclass

import pytest

from support.programs import SLUICE
from support.server import FAULT, PATIENCE_SECONDS


@dataclass
class Run:
    results: list
    output: str
    log: str


@pytest.fixture
def bench(tmp_path):
    """`bench(name, *flags, status=0)` runs a benchmark, and returns what it added to its result file."""
    path = tmp_path / "results.jsonl"
    path.touch()

    def run(name, *flags, status=0):
        earlier = len(path.read_text().splitlines())
        command = [str(word) for word in (SLUICE, "bench", name, "--result-filename", path, *flags)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert process.returncode == status and not FAULT.search(process.stderr), process.stderr
        return Run(list(map(json.loads, path.read_text().splitlines()[earlier:])), process.stdout, process.stderr)

    return run
