"""Profiling writes a trace for each rank."""

import json

import pytest

from models.reference import NEW_TOKENS, generate, random_prompt
from support.server import wait_until

pytestmark = pytest.mark.sanitized


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_each_rank_records_its_steps(serve, checkpoint, tmp_path):
    server = serve("--tp", 2, "--gpu-id-step", 0, model=checkpoint("llama"))
    folder = tmp_path / "new" / "traces"
    assert server.post("/start_profile", {"output_dir": str(folder)}).status_code == 200
    generate(server, [random_prompt(30)])
    assert server.post("/stop_profile").status_code == 200

    paths = list(folder.glob("*.trace.json"))
    assert len(paths) == 2
    for events in map(spans, paths):
        steps = [(event["name"], event["args"]["rows"]) for event in events if "args" in event]
        assert steps == [("prefill", 30)] + [("decode", 1)] * (NEW_TOKENS - 1)
        assert {"plan", "forward", "head", "report"} <= {event["name"] for event in events}
        assert all(event["dur"] > 0 for event in events)


def test_a_recording_can_stop_by_itself(serve, checkpoint, tmp_path):
    server = serve(model=checkpoint("llama"))
    (tmp_path / "file").touch()
    refusal = server.post("/start_profile", {"output_dir": str(tmp_path / "file")})
    assert refusal.is_error
    assert "Cannot write traces" in refusal.text

    assert server.post("/start_profile", {"output_dir": str(tmp_path), "num_steps": 3}).status_code == 200
    generate(server, [random_prompt(30)])
    [path] = wait_until(lambda: list(tmp_path.glob("*.trace.json")), "the trace")
    assert sum("args" in event for event in spans(path)) == 3
