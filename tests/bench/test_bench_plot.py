"""The figure of `sluice bench plot`, read back through its own axes."""

import json
import math
import subprocess

import pytest

from bench.figure import Figure
from support.programs import SLUICE
from support.server import FAULT, PATIENCE_SECONDS

pytestmark = pytest.mark.sanitized


def result(label, concurrency, throughput, milliseconds, **others):
    latencies = {}
    for name, factor in [("ttft", 1), ("tpot", 0.1), ("e2e_latency", 7)]:
        latencies |= {f"median_{name}_ms": milliseconds * factor, f"p99_{name}_ms": 1.5 * milliseconds * factor}
    load = {"max_concurrency": concurrency, "concurrency": concurrency, "request_rate": None}
    return {"label": label, "completed": 10, "output_throughput": throughput, **load, **latencies, **others}


def lines_of(*results):
    return "".join(json.dumps(one) + "\n" for one in results)


@pytest.fixture
def plot(tmp_path):
    """`plot(*texts)` draws files with those texts. It returns the figure or, with a status other than 0, the log."""

    def run(*texts, flags=(), status=0):
        names = [f"results-{i}.jsonl" for i in range(len(texts))]
        for name, text in zip(names, texts, strict=True):
            (tmp_path / name).write_bytes(text.encode())
        command = [SLUICE, "bench", "plot", *names, *flags]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert process.returncode == status and not FAULT.search(process.stderr), process.stderr
        assert (tmp_path / "sweep.svg").exists() == (status == 0)
        return process.stderr if status else Figure(tmp_path / "sweep.svg")

    return run


@pytest.mark.parametrize(("lowest", "highest"), [(20, 20), (31, 44), (3, 900), (0.02, 4e6)])
def test_markers_and_whiskers_stand_at_their_values(plot, lowest, highest):
    middle = math.sqrt(lowest * highest)
    runs = [("a", 1, 130, lowest), ("a", 8, 900, middle), ("a", 64, 2300, highest), ("b", 1, 55, middle)]
    figure = plot(lines_of(result(*runs[2]), result(*runs[3])), lines_of(result(*runs[0]), result(*runs[1])))
    assert figure.labels == ["a", "b"]
    for panel, factor in zip(figure.panels, [1, 0.1, 7], strict=True):
        for marker, (label, load, throughput, milliseconds) in zip(panel.markers, runs, strict=True):
            assert marker.title.startswith(f"{label}, load {load}:")
            assert marker.y == pytest.approx(figure.y_of(throughput), abs=0.2)
            assert marker.x == pytest.approx(panel.x_of(milliseconds * factor), abs=0.2)
            assert marker.tail_x == pytest.approx(panel.x_of(1.5 * milliseconds * factor), abs=0.2)
        assert panel.lines == [[(one.x, one.y) for one in part] for part in (panel.markers[:3], panel.markers[3:])]


def test_labels_stay_text(plot):
    figure = plot(lines_of(result("</text><script>&'é\0\x1b\uffff", 1, 10, 10)))
    assert figure.labels == ["</text><script>&'é\ufffd\ufffd\ufffd"]


def test_failures_show(plot):
    failed = [result("a", 2, 20, 20, failed_requests=3), result("a", 4, 0, 30, completed=0)]
    figure = plot(lines_of(result("a", 1, 10, 10), *failed))
    assert [marker.is_hollow for marker in figure.panels[0].markers] == [False, True]


def test_ordinary_variants_of_a_file(plot):
    results = [result("a", 1, 10, 10), result("a", 2, 20, 20)]
    clean = plot(lines_of(*results)).source
    offline = {"successful_requests": 4, "output_throughput": 99}
    assert plot("\ufeff" + lines_of(offline, *results).replace("\n", "\r\n\r\n").rstrip()).source == clean


@pytest.mark.parametrize(
    ("texts", "flags", "status", "message"),
    [
        ([], [], 2, "Name a file"),
        ([""], ["--output", "a.svg"], 2, "Unknown argument --output"),
        ([""], ["--plot", "results-0.jsonl"], 2, "must end in .svg"),
        ([""], ["missing.jsonl"], 1, "missing.jsonl"),
        (["\n"], [], 1, "nothing to plot"),
        (["\n{"], [], 1, "results-0.jsonl, line 2: Invalid JSON"),
        (["[]"], [], 1, "line 1: This is not a result"),
        ([lines_of(result("a", 1, -1, 1))], [], 1, "output_throughput must be from 0"),
        ([lines_of(result("a", 1, 1, math.inf))], [], 1, "median_ttft_ms"),
        ([lines_of(result(7, 1, 1, 1))], [], 1, "label"),
    ],
)
def test_bad_input_is_named(plot, texts, flags, status, message):
    assert message in plot(*texts, flags=flags, status=status)
