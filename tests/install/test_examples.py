"""The Dockerfile and deploy/: each passes its own checker, and the option parser accepts the commands that it runs.

Nothing here builds an image, or starts systemd, Slurm or Kubernetes.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from launch.tiny_model import CONFIG
from support.programs import ROOT, SLUICE

DEPLOY = ROOT / "deploy"
UNIT = (DEPLOY / "systemd/sluice.service").read_text()
PLAN_ONLY = ("--dry-run", "--dry-run-gpu-gib", "80")
# Experts and heads enough for every example's ranks.
WIDE_MODEL = CONFIG | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_attention_heads": 16,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def run(tmp_path):
    """`run(*command, **variables)` in a folder where each model that the examples name has a config.json."""
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3-235B-A22B", "a model"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(WIDE_MODEL))
    path = f"{tmp_path}:{SLUICE.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    def run_command(*command, **variables):
        environment = {"PATH": path, "HF_HUB_OFFLINE": "1", "HOME": str(tmp_path), **variables}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_command


def test_dockerfile(run):
    run("hadolint", ROOT / "Dockerfile")
    instructions = dict(re.findall(r"^(ENTRYPOINT|CMD) (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    run(*json.loads(instructions["ENTRYPOINT"]), *json.loads(instructions["CMD"]), *PLAN_ONLY)


def test_systemd_unit(run, tmp_path):
    # systemd looks for a bare name in the system's folders, and only warns of a setting that it does not know.
    (tmp_path / "sluice.service").write_text(UNIT.replace("ExecStart=sluice", f'ExecStart="{SLUICE}"'))
    units = ("./sluice.service", DEPLOY / "systemd/sluice-nvidia.service")
    assert not re.search(r"sluice\S*\.service", run("systemd-analyze", "verify", "--man=no", *units))

    (command,) = re.findall("^ExecStart=(.*)", UNIT, re.MULTILINE)
    words = [word.replace("${CREDENTIALS_DIRECTORY}", str(DEPLOY / "systemd")) for word in shlex.split(command)]
    run(*words, *PLAN_ONLY)


@pytest.mark.parametrize(("name", "servers"), [("multi-node", 1), ("disaggregated", 2)])
def test_kubernetes_manifest(run, name, servers):
    resources = list(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.33", strict=True)

    sets = [resource for resource in resources if resource["kind"] == "StatefulSet"]
    assert len(sets) == servers
    for stateful_set in sets:
        (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
        assert run("sluice", "--version").split() == container["image"].split(":")
        variables = {variable["name"]: variable.get("value", "secret") for variable in container["env"]}
        pod = {"HOSTNAME": f"{stateful_set['metadata']['name']}-1", "KUBERNETES_SERVICE_HOST": "kubernetes"}
        run(*container["command"], *container["args"], *PLAN_ONLY, **variables, **pod)


@pytest.mark.parametrize(
    ("name", "nodes", "steps"),
    [
        ("multi-node", 2, ["sluice-node --tp 16"]),
        (
            "disaggregated",
            3,
            [
                "--nodelist=a .* --prefill-servers b:8998 c:8998 --disaggregation-mode decode",
                "--nodelist=b .* --disaggregation-mode prefill",
                "--nodelist=c .* --disaggregation-mode prefill",
            ],
        ),
    ],
)
def test_slurm_script(run, tmp_path, name, nodes, steps):
    """srun's stand-in runs a step once, as its first task, and says so if it succeeded."""
    stand_ins = {
        "scontrol": "printf '%s\\n' a b c",
        "srun": 'step=$*; while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=0 "$@" >/dev/null && echo "Ran $step"',
    }
    for program, line in stand_ins.items():
        (tmp_path / program).write_text(f"#!/bin/bash\n{line}\n")
        (tmp_path / program).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_JOB_NODELIST": "a,b,c", "SLURM_GPUS_ON_NODE": "8"}
    output = run("bash", DEPLOY / f"slurm/{name}.sbatch", "a model", *PLAN_ONLY, **job)
    assert output.count("Ran ") == len(steps), output
    for step in steps:
        assert re.search(f"^Ran .*{step}", output, re.MULTILINE), output
