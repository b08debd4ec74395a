"""`sluice bench transfer` runs, and checks the bytes that it moves. No figure is judged."""

import json
import subprocess

import pytest

from support.programs import SLUICE


@pytest.mark.parametrize(
    ("layers", "heads", "width", "pages", "transport"),
    [
        pytest.param(3, 2, 64, 63, "auto", id="several pages in a read"),
        pytest.param(9, 8, 128, 7, "zmq", id="a page in bands, the last one short"),
        pytest.param(2, 16, 1024, 3, "zmq", id="a piece larger than a read"),
    ],
)
def test_it_moves_the_pages(device, tmp_path, layers, heads, width, pages, transport):
    result = tmp_path / "result.jsonl"
    shape = [f"--layers={layers}", f"--kv-heads={heads}", f"--head-dim={width}", f"--tokens={pages * 64 - 5}"]
    command = [SLUICE, "bench", "transfer", "--device", device, f"--transport={transport}", "--rounds=2", *shape]
    subprocess.run([*command, "--result-filename", result], check=True, timeout=300)
    assert json.loads(result.read_text())["bytes"] == layers * 2 * heads * width * 2 * pages * 64
