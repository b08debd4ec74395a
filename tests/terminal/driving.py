"""Running a command as a script does, or as someone at a terminal does."""

import contextlib
import os
import pty
import select
import subprocess
import termios

from support.programs import SLUICE
from support.server import FAULT, PATIENCE_SECONDS, wait_until


def environment(**overrides):
    merged = {**os.environ, "OPENAI_API_KEY": None, "NO_COLOR": None, "EDITRC": os.devnull, **overrides}
    return {name: str(value) for name, value in merged.items() if value is not None}


def sluice(*arguments, given=b"", status=0, env=None, prefix=(), program=SLUICE):
    """Returns its standard output and its standard error. A status of None allows any."""
    result = subprocess.run(
        [str(word) for word in (*prefix, program, *arguments)],
        input=given.encode() if isinstance(given, str) else given,
        capture_output=True,
        env=environment(**(env or {})),
        timeout=PATIENCE_SECONDS,
    )
    output, log = result.stdout.decode(), result.stderr.decode()
    assert status in (None, result.returncode) and not FAULT.search(log), (result.returncode, output, log)
    return output, log


@contextlib.contextmanager
def running(*arguments, **options):
    command = [str(word) for word in (SLUICE, *arguments)]
    # A shell leaves SIGINT ignored in what it starts in the background, and that is inherited.
    with subprocess.Popen(["env", "--default-signal=INT", *command], env=environment(), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    """A command with a pseudo-terminal as its controlling terminal."""

    def __init__(self, *arguments):
        self.outside, inside = pty.openpty()
        self.shown, self._seen = b"", 0
        command = ["setsid", "--ctty", "env", "--default-signal=INT", SLUICE, *arguments]
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=inside, stdout=inside, stderr=inside, env=environment(TERM="xterm")
        )
        os.close(inside)

    def _read(self):
        with contextlib.suppress(OSError):  # EIO, once the command has ended
            while select.select([self.outside], [], [], 0)[0]:
                self.shown += os.read(self.outside, 65536)

    def expect(self, text):
        """Waits for `text`, after what was last expected."""

        def has_appeared():
            has_ended = self.process.poll() is not None
            self._read()
            found = text.encode() in self.shown[self._seen :]
            assert found or not has_ended, f"It ended before showing {text!r}: {self.shown!r}"
            return found

        wait_until(has_appeared, repr(text))
        self._seen = self.shown.index(text.encode(), self._seen) + len(text.encode())

    def is_cooked(self):
        return bool(termios.tcgetattr(self.outside)[3] & termios.ICANON)

    def press(self, keys):
        os.write(self.outside, keys.encode())

    def at_prompt(self, keys, prompt=">>> "):
        self.expect(prompt)
        wait_until(lambda: not self.is_cooked(), "the line editor")
        self.press(keys)

    def wait(self):
        wait_until(lambda: self._read() or self.process.poll() is not None, "the command's end")
        self._read()
        assert not FAULT.search(self.shown.decode(errors="replace")), self.shown
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.outside)
