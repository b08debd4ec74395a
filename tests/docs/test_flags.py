"""The commands and flags that the pages name exist."""

import functools
import re
import subprocess

from docs.pages import find_in_pages, list_files, read_page
from support.programs import ROOT, SLUICE

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*(?![\w*{-])")
COMMAND = re.compile(r"(?:^|[\s(/])(?:sluice (bench [a-z-]+|[a-z]+\b)|sluice-node|run serve)([^|;&#]*)")
STARTS_A_SERVER = {"serve", "bench offline", "chat", "batch"}
FLAG_MANUAL = ROOT / "docs" / "flags.md"
# Other programs' flags, which the prose names away from their commands.
FOREIGN_FLAGS = {"--allow-run-as-root", "--bind-to", "--mca", "--policy", "--worker-urls"}


@functools.cache
def sluice(*words):
    return subprocess.run([SLUICE, *words], capture_output=True, text=True, timeout=60, check=True).stdout


def list_commands():
    benchmarks = re.findall(r"^  ([a-z-]+) ", sluice("bench", "--help"), re.MULTILINE)
    return {*re.findall(r"^  sluice ([a-z]+)", sluice("--help"), re.MULTILINE), *(f"bench {b}" for b in benchmarks)}


def flags_of(command):
    own = set(FLAG.findall(sluice(*command.split(), "--help"))) | {"--help"}
    return own | set(re.findall(r"`(--[\w-]+)`", sluice("manual"))) if command in STARTS_A_SERVER else own


@functools.cache
def list_all_flags():
    scripts = "".join(path.read_text() for path in list_files("*.py"))
    return FOREIGN_FLAGS.union(re.findall(r'add_argument\("(--[\w-]+)"', scripts), *map(flags_of, list_commands()))


def find_unknown(path):
    page = read_page(path)
    for line in page.lines + page.spans if path != FLAG_MANUAL else []:
        for command, arguments in COMMAND.findall(line):
            command = command or "serve"
            if command in list_commands():
                yield from (f"{command} {flag}" for flag in FLAG.findall(arguments) if flag not in flags_of(command))
            else:
                yield command
        if line in page.spans and line.startswith("--"):
            yield from (flag for flag in FLAG.findall(line) if flag not in list_all_flags() | {"--version"})


def test_named_commands_and_flags_exist():
    assert find_in_pages(find_unknown) == []


def test_faults_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nmpirun --oversubscribe sluice serve --tp 2 \\\n  --num-prompts 1 | grep --count a\n"
        "sluice bench offline --tp 2 --num-prompts 1\nsluice bench serve --tp 2\n```\n\n"
        "`sluice bench nothing`, `./run serve --por 1`, `--enable-metrics` and `--enable-nothing`.\n"
    )
    expected = ["serve --num-prompts", "bench serve --tp", "bench nothing", "serve --por", "--enable-nothing"]
    assert list(find_unknown(page)) == expected
