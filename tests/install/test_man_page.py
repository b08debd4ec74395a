"""`sluice manual --format man`, as mandoc reads it."""

import re
import subprocess

import pytest

from support.programs import SLUICE

pytestmark = pytest.mark.sanitized


def run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def flow(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def source():
    return run(SLUICE, "manual", "--format", "man")


def test_mandoc_finds_no_fault(source):
    """The page has no date, so that every build of a version gives the same one."""
    dated = source.replace('.TH SLUICE 1 ""', ".TH SLUICE 1 2000-01-01")
    assert run("mandoc", "-T", "lint", "-W", "warning", text=dated) == ""


def test_page_says_what_the_help_says(source):
    page = flow(re.sub(".\b", "", run("mandoc", "-T", "ascii", "-O", "width=1000", text=source)))
    flags = re.findall(r"^  --.*(?:\n      .*)+", run(SLUICE, "serve", "--help"), re.MULTILINE)
    commands = re.findall(r"^  sluice [a-z].*", run(SLUICE, "--help"), re.MULTILINE)
    assert len(flags) > 50 and len(commands) > 2
    assert [entry for entry in flags + commands if flow(entry) not in page] == []
