"""Runs each fuzz target: briefly and from a fixed seed, or for $SLUICE_FUZZ_SECONDS from a new one."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from fuzz.models import write_models
from fuzz.seeds import SEEDS

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "fuzz"
SECONDS = int(os.environ.get("SLUICE_FUZZ_SECONDS", 0))
# The runs of a brief check, and the sources whose short strings the fuzzer is given as words.
TARGETS = {
    "request": (2000, "tokenizer_proc/api"),
    "encoder_request": (1000, "tokenizer_proc/api"),
    "image": (1000, None),
    "audio": (500, None),
    "template": (3000, "tokenizer_proc/template/jinja"),
    "reply": (5000, "tokenizer_proc/parsers"),
    "tokenizer": (1500, "tokenizer_proc/text"),
    "safetensors": (3000, "tp_worker/weights"),
    "model_config": (2000, "common"),
    "adapter_config": (1000, "tp_worker/adapters"),
    "flags": (1000, "common/options"),
    "chat_files": (500, "tokenizer_proc/template"),
    "draft": (300, "tp_worker/speculate"),
    "token_map": (1000, None),
    "expert_tuning": (500, None),
    "structural_tag": (500, None),
    "dataset": (500, None),
    "batch": (300, "terminal/batch"),
    "hub": (1000, None),
    "events": (1000, None),
    "outputs": (1000, None),
    "scheduler": (3000, None),
    "step": (10000, None),
    "supervisors": (1000, None),
    "peers": (500, None),
    "pages": (2000, None),
}


def write_dictionary(path, folder):
    sources = sorted((ROOT / folder).glob("*.c"))
    words = {word for source in sources for word in re.findall(r'"[\w<>|/=-]{2,40}"', source.read_text(), re.ASCII)}
    path.write_text("".join(f"{word}\n" for word in sorted(words)))
    return path


@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("target", TARGETS)
def test_target(target, tmp_path):
    runs, sources = TARGETS[target]
    write_models(tmp_path)
    for number, seed in enumerate(SEEDS[target]):
        (tmp_path / f"seed-{number}").write_bytes(seed)
    flags = [
        f"--target={target}",
        "-seed_inputs=" + ",".join(f"seed-{number}" for number in range(len(SEEDS[target]))),
        "-max_len=2048",
        "-timeout=120",
        f"-artifact_prefix={BUILD}/{target}-",
    ]
    if sources:
        flags.append(f"-dict={write_dictionary(tmp_path / 'words', sources)}")
    if SECONDS:
        corpus = BUILD / "corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        flags += [f"-max_total_time={SECONDS}", corpus]
    else:
        # Compared values include addresses, so steering by them would make each run differ.
        flags += ["-seed=1", f"-runs={runs}", "-use_cmp=0", "-use_memmem=0"]

    run = subprocess.run([BUILD / "libexec" / "fuzz", *flags], cwd=tmp_path, capture_output=True, check=False)
    log = run.stderr.decode(errors="replace")
    assert run.returncode == 0, log[-6000:]
    print(*re.findall(r"^#\d+\s+DONE.*", log, re.MULTILINE))
    assert re.search(r"^#\d+\s+NEW", log, re.MULTILINE) or SECONDS, "The fuzzer found no path beyond its seeds."
