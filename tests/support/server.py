"""Running `sluice serve` for a test."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from support.ports import free_port
from support.programs import SLUICE

READY_LINE = "The server is fired up and ready to roll!"
FAULT = re.compile(r"(?:ERROR|WARNING): \w+Sanitizer|runtime error:|Broken invariant")
PATIENCE_SECONDS = 180


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain for {what}."
        time.sleep(0.02)
    return value


class Server:
    """One `sluice serve`, in a session of its own, with its output in a file.

    `flags` may be numbers or paths. `prefix` goes before the program, as mpirun does. `env` is laid over the
    environment, and None removes a variable. `client` is an httpx.Client for `url`.
    """

    def __init__(self, *flags, port=None, env=None, prefix=(), command=(SLUICE, "serve")):
        self.port = free_port() if port is None else port
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self._folder = tempfile.TemporaryDirectory(prefix="sluice-test-")
        self.temporary_folder = Path(self._folder.name) / "tmp"
        self.temporary_folder.mkdir()
        self._log_path = Path(self._folder.name) / "log"
        self._status_was_read = False

        environment = {**os.environ, "TMPDIR": str(self.temporary_folder), **(env or {})}
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*prefix, *command, "--port", self.port, *flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={name: str(value) for name, value in environment.items() if value is not None},
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        def has_appeared():
            has_ended = self.process.poll() is not None
            found = text in self.log
            assert found or not has_ended, f"The server ended before it logged {text!r}:\n{self.log}"
            return found

        wait_until(has_appeared, f"the log to say {text!r}")

    def wait_ready(self):
        self.wait_for_log(READY_LINE)
        return self

    def get(self, route, **options):
        return self.client.get(route, **options)

    def post(self, route, body=None, **options):
        return self.client.post(route, json=body, **options)

    def wait(self, seconds=PATIENCE_SECONDS):
        """Returns the exit status, which is then the test's to judge."""
        self._status_was_read = True
        return self.process.wait(seconds)

    def stop(self):
        """Drains the server, and returns its exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.wait()

    def close(self):
        """Fails on a sanitizer's report, and on an unclean end that the test did not ask about."""
        self.client.close()
        try:
            status = 0 if self._status_was_read else self.stop()
        finally:
            if self.process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
            log = self.log
            self._folder.cleanup()
            print(log)  # pytest shows it when the test has failed
        assert not FAULT.search(log), log
        assert status == 0, f"The server ended with status {status}:\n{log}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
