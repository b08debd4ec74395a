"""The program's commands, and what one `sluice serve` does before and as it starts."""

import json
import os
import re
import socket
import stat
import subprocess

import pytest

from launch.deployment import answer
from recovery.byte_model import write_byte_model
from support.programs import SLUICE
from support.server import wait_until


def sluice(*arguments):
    return subprocess.run([SLUICE, *map(str, arguments)], capture_output=True, text=True, timeout=60, check=False)


def test_version():
    result = sluice("--version")
    assert result.returncode == 0
    assert re.fullmatch(r"sluice \d+\.\d+\.\d+\n", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "text"), [(["--help"], "sluice bench"), (["serve", "--help"], "--tp-size"), (["manual"], "--nnodes")]
)
def test_help(arguments, text):
    result = sluice(*arguments)
    assert result.returncode == 0
    assert text in result.stdout


@pytest.mark.parametrize(("arguments", "text"), [([], "Usage"), (["srve"], "'srve' is not a command")])
def test_wrong_command(arguments, text):
    result = sluice(*arguments)
    assert result.returncode == 2
    assert text in result.stderr


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--tp", 3], "1, 2"),
        (["--tp", 2, "--nnodes", 2], "--dist-init-addr"),
        (["--tp", 2, "--nnodes", 2, "--node-rank", 2, "--dist-init-addr", "127.0.0.1:1"], "--node-rank"),
        (["--tp", 4, "--nnodes", 3, "--dist-init-addr", "127.0.0.1:1"], "--nnodes"),
        (["--tp", 2, "--nnodes", 2, "--dist-init-addr", "::1:2000"], "[IPV6]:PORT"),
        (["--attention-backend", "hoper"], "hoper"),
        (["--decode-attention-backend", "hopper", "--device", "cpu"], "hopper needs a GPU"),
        (["--host", "192.0.2.1"], "--host: Cannot listen"),
    ],
)
def test_impossible_start_is_explained(deployment, flags, text):
    server = deployment.add(*flags)
    assert server.wait() in (1, 2)
    assert text in server.log
    deployment.wait_gone()


def test_taken_port_is_found_before_the_model_is_looked_for(deployment):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        server = deployment.add("--model-path", "/no/such/model", port=port)
        assert server.wait() == 1
    assert f"Port {port} on 127.0.0.1 is already in use" in server.log


def test_failure_in_a_worker_is_reported(deployment, tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-100])
    server = deployment.add("--model-path", tmp_path, "--tp", 2)
    assert server.wait() == 1
    assert "model.safetensors" in server.log
    deployment.wait_gone()


@pytest.mark.sanitized
def test_processes_are_named_and_keep_secrets(deployment):
    deployment.start("local", tp=2, dp=2, flags=("--api-key", "hunter2"))
    supervisor = deployment.find("supervisor-0")
    children = supervisor.children()
    titles = ["scheduler-0", "scheduler-1", "tokenizer", "worker-0", "worker-1", "worker-2", "worker-3"]
    assert sorted(child.cmdline() for child in children) == [[f"sluice::{title}"] for title in titles]
    assert not [child for child in children if "hunter2" in json.dumps(child.environ())]
    assert "hunter2" not in deployment.log
    assert "libcuda" not in str(supervisor.memory_maps())

    (folder,) = deployment.front.temporary_folder.glob("sluice-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    listeners = [link for child in children for link in child.net_connections() if link.status == "LISTEN"]
    assert deployment.front.port in [link.laddr.port for link in listeners]
    assert all(link.laddr.ip == "127.0.0.1" for link in listeners)


def test_printed_curl_line_works(serve):
    server = serve("--api-key", "it's $secret", port=0)
    (command,) = wait_until(lambda: re.findall(r"^  (curl .*)\n", server.log, re.MULTILINE), "the curl line")
    environment = {**os.environ, "API_KEY": "it's $secret", "no_proxy": "*"}
    reply = subprocess.run(["sh", "-c", command], capture_output=True, env=environment, check=True)
    assert "Paris" in json.loads(reply.stdout)["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("template", "route"), [("a", "/v1/chat/completions"), ("{% if", "/v1/completions")])
def test_printed_curl_line_suggests_chat_only_if_the_template_works(serve, tmp_path, template, route):
    (write_byte_model(tmp_path) / "tokenizer_config.json").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    server = serve("--max-total-tokens", 256, model=tmp_path)
    (command,) = wait_until(lambda: re.findall(r"^  (curl .*)\n", server.log, re.MULTILINE), "the curl line")
    assert f"{server.url}{route}'" in command


def test_standard_input_and_output_may_be_closed(deployment):
    answer(deployment.add(prefix=("sh", "-c", 'exec "$@" <&- >&-', "sh")).wait_ready())


def test_ready_descriptor_gets_the_url(deployment):
    server = deployment.add(port=0, prefix=("sh", "-c", 'exec "$@" 7>"$TMPDIR/url"', "sh"), env={"SLUICE_READY_FD": 7})
    server.wait_ready()
    url = wait_until((server.temporary_folder / "url").read_text, "the URL")
    assert url.endswith("\n")
    assert server.get(f"{url.strip()}/health").status_code == 200


@pytest.mark.parametrize(("threads", "spins"), [(1, True), (len(os.sched_getaffinity(0)) + 1, False)])
def test_only_threads_with_a_core_of_their_own_spin(deployment, threads, spins):
    deployment.add("--cpu-threads", threads, env={"OMP_WAIT_POLICY": None, "GOMP_SPINCOUNT": None}).wait_ready()
    environment = deployment.find("worker-0").environ()
    assert environment["OMP_WAIT_POLICY"] == "passive"
    assert ("GOMP_SPINCOUNT" in environment) == spins
    answer(deployment.front)
