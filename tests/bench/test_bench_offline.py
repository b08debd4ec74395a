"""`sluice bench offline`, with the server that it starts, and the other commands that need no mock."""

import socket
import subprocess

import pytest
from tokenizers import Tokenizer

from support.ports import free_port
from support.programs import SLUICE
from support.server import wait_until

SMALL = ("--num-prompts", 4, "--random-input-len", 12, "--random-output-len", 3, "--random-range-ratio", 1)
TINY_MODEL = ("--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 1}')


@pytest.fixture
def flags(smollm2, device):
    return (smollm2, *TINY_MODEL, "--device", device, "--cpu-threads", 1, "--max-total-tokens", 2048, *SMALL)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.sanitized
def test_result_profile_and_clean_end(bench, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_TORCH_PROFILER_DIR", str(tmp_path))
    port = free_port()
    run = bench("offline", *flags, "--port", port, "--profile", "--api-key", "a", "--admin-api-key", "b")
    [result] = run.results
    assert (result["successful_requests"], result["total_input_tokens"], result["total_output_tokens"]) == (4, 48, 12)
    assert result["total_throughput"] == pytest.approx(60 / result["total_latency"])
    assert result["last_gen_throughput"] is not None
    assert list(tmp_path.glob("*trace*"))
    assert not is_listening(port)


def test_refused_prompts_fail_the_run(bench, flags):
    run = bench("offline", *flags, "--context-length", 10, "--skip-warmup", status=1)
    assert run.results[0]["successful_requests"] == 0
    assert "4 of 4 requests failed" in run.log and "context length" in run.log


def test_a_server_that_cannot_start_fails_the_run(bench, flags):
    run = bench("offline", *flags, "--json-model-override-args", '{"architectures": ["Unheard"]}', status=1)
    assert "Unheard" in run.log and "did not start" in run.log
    assert "--no-such-flag" in bench("offline", *flags, "--no-such-flag", status=2).log


def test_a_kept_server_ends_with_the_benchmark(flags):
    port = free_port()
    command = [str(word) for word in (SLUICE, "bench", "offline", *flags, "--port", port, "--do-not-exit")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("The server stays" in line for line in process.stderr)
            assert is_listening(port)
        finally:
            process.kill()
        wait_until(lambda: not is_listening(port), "the server to end")


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_bench_serve_drives_sluice(bench, small_server, backend):
    [result] = bench("serve", "--port", small_server.port, "--backend", backend, "--flush-cache", *SMALL).results
    assert (result["completed"], result["total_output_tokens"]) == (4, 12)


@pytest.fixture(scope="module")
def small_server(serve_for_module):
    return serve_for_module(*TINY_MODEL, "--max-total-tokens", 2048)


@pytest.mark.sanitized
def test_tokenizer_benchmark_encodes_the_whole_text(bench, smollm2, tmp_path):
    lines = ["One line.\n", "\n", "An é, and no line end"]
    (tmp_path / "text").write_text("".join(lines))
    [result] = bench("tokenizer", "--model", smollm2, "--text", tmp_path / "text", "--lines-per-prompt", 1).results
    reference = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    assert result["tokens"] == sum(len(reference.encode(line)) for line in lines)


@pytest.mark.parametrize("name", ["offline", "serve", "tokenizer"])
def test_help(bench, name):
    assert "result-filename" in bench(name, "--help").output
