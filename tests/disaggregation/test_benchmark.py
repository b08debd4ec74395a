"""`sluice bench transfer` runs, and checks the bytes that it moves. No figure is judged."""

import json
import subprocess

from support.programs import SLUICE


def test_it_moves_the_pages(device, tmp_path):
    result = tmp_path / "result.jsonl"
    shape = ["--layers", "3", "--kv-heads", "2", "--head-dim", "64", "--tokens", "4000", "--rounds", "2"]
    command = [SLUICE, "bench", "transfer", "--device", device, *shape, "--result-filename", result]
    subprocess.run(command, check=True, timeout=300)
    assert json.loads(result.read_text())["bytes"] == 3 * 2 * 2 * 64 * 2 * 4032
