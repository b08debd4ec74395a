import json
import subprocess

import pytest

from support.programs import LIBEXEC


@pytest.fixture(scope="package")
def driver():
    """`driver(action, **request)` returns {"text": ...} or {"error": ...}; template_driver.c lists the actions."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([LIBEXEC / "template_driver"], **pipes) as process:

        def ask(action, **request):
            process.stdin.write(json.dumps({"action": action, **request}, default=str).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0
