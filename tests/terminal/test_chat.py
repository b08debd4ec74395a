"""`sluice chat`, piped and at a terminal, against a server whose replies the tests choose."""

import os
import signal
import subprocess

import pytest

from support.ports import free_port
from terminal.driving import Terminal, running, sluice
from terminal.scripted_server import delta, reply

pytestmark = pytest.mark.sanitized


@pytest.fixture
def server(scripted):
    """Its Nth reply is "reply N"."""
    scripted.answer = lambda body: reply("reply ", str(len(scripted.bodies)))
    return scripted


def chat(server, given, *flags, status=0):
    return sluice("chat", "--url", server.url, *flags, given=given, status=status)


def contents(body):
    return [message["content"] for message in body["messages"]]


def stall_after(server, text):
    def events():
        yield delta(content=text)
        server.released.wait()

    return 200, events()


@pytest.mark.parametrize("given", ['/one "é"\n\ntwo\n', '\ufeff/one "é"\r\n\r\ntwo\r\n', '/one "é"\n\ntwo'])
def test_piped_input_is_one_message(server, given):
    assert chat(server, given) == ("reply 1\n", "")
    message = {"role": "user", "content": '/one "é"\n\ntwo'}
    assert server.bodies == [{"model": "scripted", "messages": [message], "stream": True}]


def test_flags_reach_the_request(server):
    flags = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 9, "--seed", 0, "--model", "other"]
    chat(server, "Hi", *flags, "--extra-request-body", '{"stop": ["x"]}')
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    settings = {"temperature": 0, "max_tokens": 9, "seed": 0, "stop": ["x"]}
    assert server.bodies == [{"model": "other", "messages": messages, "stream": True, **settings}]


def test_history_and_the_commands_that_change_it(server):
    script = "a\n\nb\n/retry\n/undo\n/system S\n/set top_p 0.5\nc\n/clear\n /d\n/exit\nnever\n"
    output, _ = chat(server, script, "--lines")
    assert output == "".join(f"reply {number}\n" for number in range(1, 6))
    assert list(map(contents, server.bodies)) == [
        ["a"],
        ["a", "reply 1", "b"],
        ["a", "reply 1", "b"],
        ["S", "a", "reply 1", "c"],
        ["S", " /d"],
    ]
    assert [body.get("top_p") for body in server.bodies] == [None, None, None, 0.5, 0.5]


def test_a_reply_cannot_steer_the_terminal(server):
    pieces = ["\x1b", "[2J\x1b]52;c;eA==\x07", "\x9b1m\x08\x7f\0", "a\r", "\nb\rc\té😀"]
    server.answer = lambda body: reply(*pieces)
    output, _ = chat(server, "a\nb\n", "--lines")
    assert output == 2 * "\\x1b[2J\\x1b]52;c;eA==\\x07\\x9b1m\\x08\\x7f\\x00a\nb\nc\té😀\n"
    assert contents(server.bodies[1])[1] == "".join(pieces)


def test_reasoning_goes_aside_and_is_not_sent_back(server):
    events = [delta(reasoning_content="Hm\x1b[2J"), delta(content="Yes"), delta("length")]
    server.answer = lambda body: (200, iter(events))
    assert chat(server, "a\nb\n", "--lines") == (2 * "Yes\n", 2 * "Hm\\x1b[2J\n[Cut off at the limit on tokens.]\n")
    assert contents(server.bodies[1]) == ["a", "Yes", "b"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, {"error": {"message": "Too long.\x1b[2J"}}), "Too long.\\x1b[2J"),
        ((502, b"Bad gateway"), "HTTP 502: Bad gateway"),
        ((200, [delta(content="a"), {"error": {"message": "It crashed."}}]), "It crashed."),
        ((200, [delta(content="a")]), "ended without a finish reason"),
        ((200, b"data: {oops\n\n"), "cannot be read"),
        (None, "The connection failed"),
    ],
)
def test_a_failed_reply_fails_the_command(server, answer, cause):
    server.answer = lambda body: answer
    assert cause in chat(server, "Hi", status=1)[1]


@pytest.mark.parametrize(
    ("given", "flags", "status", "cause"),
    [
        (" \n", [], 1, "The input is empty"),
        (b"ok\n\xe9\n", [], 1, "Line 2 of the input is not UTF-8"),
        ("Hi".encode("utf-16"), [], 1, "UTF-16"),
        ("\n/nope", ["--lines"], 1, "Line 2: /nope is not a command"),
        ("/set top-p 7", ["--lines"], 1, "from 0 to 1"),
        ("/set heat 7", ["--lines"], 1, "/set takes one of temperature, top-p,"),
        ("/retry", ["--lines"], 1, "The conversation is empty"),
        ("Hi", ["--tp", 2], 2, "--tp: with --base-url, no server is started"),
        ("Hi", ["--extra-request-body", "[]"], 2, "must be a JSON object"),
    ],
)
def test_bad_input_is_named_and_sends_nothing(server, given, flags, status, cause):
    assert cause in chat(server, given, *flags, status=status)[1]
    assert not server.bodies


def test_no_server_says_how_to_get_one():
    port = free_port()
    _, log = sluice("chat", "--port", port, given="Hi", status=1)
    assert f"No server answers at http://127.0.0.1:{port}" in log
    assert "name a model" in log


def test_a_piped_reply_is_streamed(server):
    server.answer = lambda body: stall_after(server, "early")
    with running("chat", "--url", server.url, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Hi")
        process.stdin.close()
        assert os.read(process.stdout.fileno(), 100) == b"early"
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT


def test_lines_are_edited_and_recalled(server):
    server.model = "name\x1b[2J"
    with Terminal("chat", "--url", server.url) as terminal:
        terminal.expect("Chatting with name\\x1b[2J.")
        terminal.at_prompt("héllox\x7f\r")
        terminal.expect("reply 1")
        terminal.at_prompt("\x1b[A again\r")
        terminal.expect("reply 2")
        terminal.at_prompt('"""\r')
        for line in ("one", "", "/two", '"""'):
            terminal.at_prompt(line + "\r", prompt="... ")
        terminal.expect("reply 3")
        terminal.at_prompt("\x04")
        assert terminal.wait() == 0
        assert terminal.is_cooked()
    assert contents(server.bodies[-1]) == ["héllo", "reply 1", "héllo again", "reply 2", "one\n\n/two"]


def test_a_stop_or_a_failure_costs_only_its_own_turn(server):
    answers = iter([stall_after(server, "partial"), (400, {"message": "Refused."}), reply("whole")])
    server.answer = lambda body: next(answers)
    with Terminal("chat", "--url", server.url) as terminal:
        terminal.at_prompt("a\r")
        terminal.expect("partial")
        terminal.press("\x03")
        terminal.expect("[Stopped.]")
        terminal.at_prompt("b\r")
        terminal.expect("Refused.")
        terminal.at_prompt("c\r")
        terminal.expect("whole")
        terminal.at_prompt("/exit\r")
        assert terminal.wait() == 0
    assert contents(server.bodies[-1]) == ["a", "partial", "c"]
