"""The words that the program offers, and what Tab makes of them in bash, zsh and fish."""

import os
import pty
import re
import select
import subprocess

import pytest

from support.programs import ROOT, SLUICE
from support.server import wait_until

SCRIPTS = ROOT / "deploy/completion"
# What is typed, and the line after Tab. The folder holds one file, my-flags.yaml.
LINES = {
    "sluice ser": "sluice serve",
    "sluice bench tu": "sluice bench tune-moe",
    "sluice serve model --tp 2 --mem-fraction-s": "sluice serve model --tp 2 --mem-fraction-static",
    "sluice serve --dtype bf": "sluice serve --dtype bfloat16",
    "sluice serve --dtype=bf": "sluice serve --dtype=bfloat16",
    "sluice serve --port=1 --load-format du": "sluice serve --port=1 --load-format dummy",
    "sluice bench kernels --device cu": "sluice bench kernels --device cuda",
    "sluice serve --config my": "sluice serve --config my-flags.yaml",
    "sluice serve --config=my": "sluice serve --config=my-flags.yaml",
}


def sluice(*words):
    return subprocess.run([SLUICE, *words], capture_output=True, text=True, timeout=60, check=True).stdout


def offers(*words):
    lines = sluice(*words[:-1], f"--list-completions={words[-1]}").splitlines()
    return [word for word, _meaning in (line.split("\t") for line in lines)]


def listed_flags(*command):
    headings = re.findall(r"^  (--.*)", sluice(*command, "--help"), re.MULTILINE)
    return set(re.findall(r"--[\w-]+", " ".join(headings))) | {"--help"}


@pytest.mark.sanitized
def test_every_command_offers_the_flags_in_its_help():
    commands = re.findall(r"^  sluice ([a-z]+)", sluice("--help"), re.MULTILINE)
    benchmarks = re.findall(r"^  ([a-z-]+) ", sluice("bench", "--help"), re.MULTILINE)
    assert offers("") == commands
    assert offers("bench", "") == benchmarks
    for command in [(name,) for name in commands] + [("bench", name) for name in benchmarks]:
        own = listed_flags(*command)
        assert set(offers(*command, "-")) in (own, own | listed_flags("serve")), command


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--v"], ["--version"]),
        (["nothing", ""], []),
        (["serve", ""], []),
        (["serve", "--port", ""], []),
        (["serve", "--", ""], []),
        (["serve", "--no-such-flag=", "--no-such-flag="], []),
        (["serve", "--sampling_defaults", ""], ["model", "openai"]),
        (["serve", "--dry-run", "--nno"], ["--nnodes"]),
        (["bench", "offline", "--load-format=d"], ["--load-format=dummy"]),
        (["manual", "--format", "ma"], ["markdown", "man"]),
    ],
)
def test_offers(words, expected):
    assert offers(*words) == expected


@pytest.fixture
def place(tmp_path):
    """Where a shell runs, as arguments of Popen."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work/my-flags.yaml").touch()
    path = f"{SLUICE.parent}:{os.environ['PATH']}"
    return {"cwd": tmp_path / "work", "env": {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm"}}


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        (["bash", "--norc"], "source ~/_sluice"),
        (["zsh", "-f"], "bindkey -e; fpath+=(~); autoload compinit; compinit -u -D"),
    ],
    ids=["bash", "zsh"],
)
def test_tab_in_a_terminal(place, tmp_path, shell, setup):
    (tmp_path / "_sluice").write_text((SCRIPTS / f"sluice.{shell[0]}").read_text())
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def takes_keys():
        """Both shells turn on bracketed paste once their line editor has the terminal."""
        if select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 65536))
        return b"\x1b[?2004h" in screen

    process = subprocess.Popen(["setsid", "--ctty", *shell], stdin=terminal, stdout=terminal, stderr=terminal, **place)
    try:
        wait_until(takes_keys, "the first prompt")
        # Control-A goes back to the start, where a command is put that records the completed line.
        for line in [setup, *(f"{typed}\t\x01>>~/lines echo " for typed in LINES)]:
            screen.clear()
            os.write(keyboard, f"{line}\n".encode())
            wait_until(takes_keys, f"the prompt after {line!r}")
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert (tmp_path / "lines").read_text().splitlines() == list(LINES.values())


def test_fish(place):
    script = "source $argv[1]; for line in $argv[2..]; complete --do-complete $line; end"
    command = ["fish", "--no-config", "--command", script, SCRIPTS / "sluice.fish", *LINES]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, **place).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == [line.split()[-1] for line in LINES.values()]
