"""The first example of each page, run as it is written."""

import re
import shlex
from pathlib import Path

import pytest

from models.checkpoints import write_checkpoint
from support.server import Server
from training.peft_adapters import RECIPES, write_adapter

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    base = write_checkpoint(folder / "base", "llama")
    write_checkpoint(folder / "checkpoints" / "step-1", "llama", max_shard_size="1MB")
    write_adapter(folder / "adapters" / "sql", base, **RECIPES["narrow"])
    write_adapter(folder / "adapters" / "poet", base, **RECIPES["all"])
    return folder


@pytest.mark.parametrize("page", ["lora.md", "weight-updates.md"])
def test_example(home, device, page):
    text = (DOCS / page).read_text()
    command, program = (re.search(f"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("sh", "python"))
    flags = shlex.split(command.removeprefix("sluice serve"))
    extras = ("--device", device, "--cpu-threads", 1, "--enable-deterministic-inference")
    with Server(*flags, *extras, prefix=("env", "-C", home)) as server:
        server.wait_ready()
        names = {}
        exec(program.replace("http://127.0.0.1:30000", server.url), names)
        names["server"].close()
