"""`sluice batch`: its two files, resuming, and a server that is busy or away."""

import json
import os
import signal
import subprocess
import threading

import pytest

from support.ports import free_port
from support.server import PATIENCE_SECONDS, wait_until
from terminal.driving import Terminal, running, sluice

pytestmark = pytest.mark.sanitized


def request(name, /, **overrides):
    line = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"model": "m", "prompt": name}}
    return json.dumps(line | overrides)


class Batch:
    def __init__(self, folder, server):
        self.server, self.input, self.output = server, folder / "in.jsonl", folder / "out.jsonl"
        self.write(*map(request, "abc"))

    def write(self, *lines):
        self.input.write_text("".join(line + "\n" for line in lines))

    def command(self, *flags):
        return ("batch", self.input, self.output, "--url", self.server.url, *flags)

    def run(self, *flags, **options):
        """Returns the log. The server then holds the requests of this run alone."""
        self.server.bodies.clear()
        return sluice(*self.command(*flags), **options)[1]

    def sent(self):
        return sorted(body["prompt"] for body in self.server.bodies)

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def answered(self):
        return [result["custom_id"] for result in self.results() if not result["error"]]

    def wait_for_lines(self, count):
        wait_until(lambda: self.output.exists() and self.output.read_bytes().count(b"\n") >= count, "results")

    def hold(self, prompt):
        """The answer to that prompt waits until the server is released."""
        self.server.answer = lambda body: (body["prompt"] != prompt or self.server.released.wait()) and (200, body)


@pytest.fixture
def batch(tmp_path, scripted):
    return Batch(tmp_path, scripted)


def test_the_stored_format_stays_as_it_is(batch):
    """The id is what a later release matches with the input, in order to resume."""
    batch.write(request("a"))
    batch.server.answer = lambda body: (200, {"id": "r1", "usage": {"prompt_tokens": 5, "completion_tokens": 7}})
    assert "5 tokens in, 7 out" in batch.run()
    assert batch.output.read_text() == (
        '{"id":"batch_req_d7b34f9b61549b84be5c5e46be6743e1","custom_id":"a","response":{"status_code":200,'
        '"request_id":"r1","body":{"id":"r1","usage":{"prompt_tokens":5,"completion_tokens":7}}},"error":null}\n'
    )


def test_a_body_is_passed_on_unstreamed_and_with_a_model(batch):
    body = {"prompt": "é\0\n😀", "seed": 2**63 + 1, "logit_bias": {"7": float("-inf")}, "top_p": 0.1}
    name = 'x"\n\0\x1b'
    batch.write(request(name, url="/generate", body=body | {"stream": True, "stream_options": {}}))
    batch.run()
    assert (batch.server.routes, batch.server.bodies) == (["/generate"], [body | {"model": "scripted"}])
    assert batch.answered() == [name]


def test_results_are_written_at_once_and_end_in_the_inputs_order(batch):
    batch.hold("a")
    with running(*batch.command()) as process:
        batch.wait_for_lines(2)
        assert sorted(batch.answered()) == ["b", "c"]
        assert "Another batch is writing" in sluice(*batch.command(), status=1)[1]
        batch.server.released.set()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert [result["response"]["body"]["prompt"] for result in batch.results()] == batch.answered() == list("abc")
    assert sorted(os.listdir(batch.input.parent)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    "layout", ["\ufeff{}\r\n{}\r\n{}\r\n", "\n{}\n \t\n\n{}\n{}\n\n", "{}\n\ufeff{}\n  {} ", "\ufeff\r\n{}\n{}\r\n{}"]
)
def test_ordinary_variants_of_the_input_give_the_same_output(batch, layout):
    batch.run()
    clean = batch.output.read_bytes()
    batch.output.unlink()
    batch.input.write_bytes(layout.format(*map(request, "abc")).encode())
    batch.run()
    assert batch.output.read_bytes() == clean


def test_each_bad_line_gets_an_error_line(batch):
    cases = [
        (b'{"custom_id": "x", ', None, "Invalid JSON"),
        (b'{"custom_id": "\xe9"}', None, "utf-8"),
        (b"[1]", None, "must be a JSON object, not an array"),
        (b"{}", None, "custom_id is missing"),
        (request("d", custom_id=4).encode(), None, "custom_id must be a string, not an integer"),
        (request("e", method="GET").encode(), "e", "method must be POST"),
        (request("f", url="/flush_cache").encode(), "f", 'not "/flush_cache"'),
        (request("g", url="/v1/completions\0").encode(), "g", "url must be one of"),
        (request("h", body="text").encode(), "h", "body must be an object, not a string"),
        (request("a").encode(), "a", "Line 1 already has this custom_id"),
        (b"x" * (2**26 + 1), None, "longer than 64 MiB"),
    ]
    batch.input.write_bytes(
        b"\n".join([request("a").encode(), b"", *(case[0] for case in cases), request("z").encode()])
    )
    log = batch.run(status=3)
    assert "errors for 11 of 13" in log
    assert batch.sent() == batch.answered() == ["a", "z"]
    for number, (result, (_, name, cause)) in enumerate(zip(batch.results()[1:-1], cases, strict=True), start=3):
        error = result["error"]
        assert (result["custom_id"], result["response"]) == (name, None)
        assert (error["code"], error["line"]) == ("invalid_line", number)
        assert cause in error["message"]


def test_a_second_run_replaces_only_the_failures(batch, tmp_path):
    (tmp_path / "real").touch(mode=0o640)
    mode = (tmp_path / "real").stat().st_mode
    batch.output.symlink_to("real")
    batch.write(request("a"), "oops", request("c"), request("d"))
    answers = {"a": (400, {"error": {"message": "No.\x1b"}}), "c": (200, {}), "d": (200, b"<html>")}
    batch.server.answer = lambda body: answers[body["prompt"]]
    assert "Line 1: No.\\x1b" in batch.run(status=3)
    refused, _, _, garbled = batch.results()
    assert (refused["response"]["status_code"], refused["response"]["body"]) == answers["a"]
    assert refused["error"] == {"code": "request_failed", "message": "No.\x1b", "line": 1}
    assert garbled["error"]["code"] == "invalid_response"

    batch.write(*map(request, "abcde"))
    batch.server.answer = lambda body: (200, {})
    assert "already answers 1 of 5" in batch.run()
    assert batch.sent() == list("abde")
    assert [result["custom_id"] for result in batch.results()] == batch.answered() == list("abcde")
    assert batch.output.is_symlink()
    assert batch.output.stat().st_mode == mode


def test_a_run_resumes_from_a_cut_anywhere_in_a_line(batch):
    batch.write(*map(request, ["a", "bé", "c"]))
    batch.run()
    whole = batch.output.read_bytes()
    first, second = whole.index(b"\n") + 1, whole.rindex(b"\n", 0, -1) + 1
    cuts = {0: 3, 3: 3, first - 1: 2, first: 2, first + 1: 2, whole.index("é".encode()) + 1: 2, second - 2: 2}
    for kept, missing in [*((whole[:cut], count) for cut, count in cuts.items()), (whole[: first + 5] + bytes(99), 2)]:
        batch.output.write_bytes(kept)
        batch.run()
        assert (len(batch.sent()), batch.output.read_bytes()) == (missing, whole), kept


def test_an_output_that_an_editor_saved_resumes(batch):
    batch.run()
    expected = batch.results()
    _, second, third = batch.output.read_bytes().splitlines()
    batch.output.write_bytes(b"\xef\xbb\xbf" + third + b"\r\n\r\n" + second)
    batch.run()
    assert (batch.sent(), batch.results()) == (["a"], expected)
    assert b"\xef\xbb\xbf" not in batch.output.read_bytes()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_no_answer(batch, ending):
    batch.hold("b")
    with running(*batch.command(), stderr=subprocess.PIPE, text=True) as process:
        batch.wait_for_lines(2)
        wait_until(lambda: len(batch.sent()) == 3, "the held request")
        process.send_signal(ending)
        assert ("has 2 of 3 results" in process.stderr.read()) == (ending != signal.SIGKILL)
        assert process.wait() == -ending
    batch.server.released.set()
    batch.run()
    assert (batch.sent(), batch.answered()) == (["b"], list("abc"))


def test_a_failed_write_is_reported_and_resumed(batch):
    assert "File too large" in batch.run("--max-concurrency", 1, prefix=["prlimit", "--fsize=300"], status=1)
    batch.run()
    assert (batch.sent(), batch.answered()) == (["b", "c"], list("abc"))


def test_a_finished_batch_needs_no_server(batch):
    batch.run()
    before = batch.output.read_bytes()
    assert "is complete" in sluice("batch", batch.input, batch.output, "/no/such/model")[1]
    assert batch.output.read_bytes() == before


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_the_output(batch, link):
    before = batch.input.read_bytes()
    if link:
        link(batch.input, batch.output)
    else:
        batch.output = batch.input
    assert "is the input" in batch.run(status=1)
    assert batch.input.read_bytes() == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda batch: batch.output.write_text("notes, with no newline"), "not a result"),
        (lambda batch: batch.output.write_text(request("a") + "\n"), "not a result"),
        (lambda batch: batch.output.write_text('{"id":"batch_req_1","error":{"code":"expired"}}\n'), "not a result"),
        (lambda batch: batch.output.write_text(2 * batch.output.read_text()), 'second answer to "a"'),
        (lambda batch: batch.write(request("a"), request("c")), 'It answers "b", and'),
        (lambda batch: batch.write(request("a", body={}), request("b"), request("c")), 'another request than "a"'),
    ],
)
def test_an_output_that_is_not_this_inputs_is_left_alone(batch, spoil, cause):
    batch.run()
    spoil(batch)
    before = batch.output.read_bytes()
    assert cause in batch.run(status=1)
    assert (batch.sent(), batch.output.read_bytes()) == ([], before)


def test_files_that_cannot_serve_are_named(batch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "blank").write_text("\n\n")
    (tmp_path / "wide").write_text(request("a"), encoding="utf-16")
    for source, target, cause in [
        ("none", "out", "No such file"),
        ("pipe", "out", "not a regular file"),
        ("blank", "out", "has no requests"),
        ("wide", "out", "UTF-16"),
        ("in.jsonl", "pipe", "not a regular file"),
        ("in.jsonl", "none/out", "Cannot write"),
    ]:
        assert cause in sluice("batch", tmp_path / source, tmp_path / target, "--port", free_port(), status=1)[1]
    assert "Name the two files" in sluice("batch", batch.input, "--tp", 2, status=2)[1]
    assert not (tmp_path / "out").exists()


def test_an_input_that_changes_during_the_run_stops_it(batch):
    padding = " " * 2**17  # beyond what is read ahead
    batch.write(request("a"), padding + request("b"))
    batch.server.answer = lambda body: batch.write(request("a"), padding + request("x")) or (200, {})
    assert "changed while the batch ran" in batch.run("--max-concurrency", 1, status=1)
    assert batch.answered() == ["a"]


def test_concurrency_is_used_and_bounded(batch):
    batch.write(*map(request, "abcdefghi"))
    together, room = threading.Barrier(3, timeout=PATIENCE_SECONDS), threading.Semaphore(3)

    def answer(body):
        if not room.acquire(blocking=False):
            return 400, {}
        together.wait()
        room.release()
        return 200, {}

    batch.server.answer = answer
    batch.run("--max-concurrency", 3)
    assert batch.answered() == list("abcdefghi")


def test_a_busy_or_absent_server_is_asked_again(batch):
    troubles = [(503, {}), (429, {}), None, (502, b"")]
    batch.server.answer = lambda body: troubles.pop() if troubles else (200, {})
    assert "trying again" in batch.run("--max-concurrency", 1)
    assert (batch.sent(), batch.answered()) == (list("aaaaabc"), list("abc"))


def test_a_server_that_stays_away_leaves_no_error_lines(batch):
    batch.server.answer = lambda body: (200, {}) if body["prompt"] == "a" else (503, b"Stopping")
    log = batch.run("--retry-seconds", 0, "--max-concurrency", 1, status=1)
    assert "For line 2: HTTP 503: Stopping" in log
    assert [result["custom_id"] for result in batch.results()] == ["a"]


def test_only_a_terminal_gets_a_bar(batch):
    batch.hold("c")
    with Terminal(*batch.command()) as terminal:
        terminal.expect("67%  2/3")
        batch.server.released.set()
        assert terminal.wait() == 0
    batch.output.unlink()
    assert "\r" not in batch.run()
