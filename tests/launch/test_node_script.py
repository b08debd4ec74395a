"""What the per-node script reads from each scheduler's environment."""

import os
import shutil
import subprocess

import pytest

from launch.deployment import SCRIPT

SLURM = {"SLURM_STEP_NUM_NODES": "4", "SLURM_NODEID": "3"}
POD = {"KUBERNETES_SERVICE_HOST": "api", "SLUICE_NNODES": "4", "SLUICE_LEADER": "llm-0.llm"}


@pytest.mark.parametrize(
    ("environment", "address"),
    [
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[07-09,12]"}, "gpu07:20000"),
        (SLURM | {"SLURM_STEP_NODELIST": "spare,gpu[1-3]"}, "spare:20000"),
        (SLURM | {"SLURM_JOB_NODELIST": "rack[2-3]-gpu[10,11]", "SLUICE_DIST_PORT": "7"}, "rack2-gpu10:7"),
        ({"LWS_GROUP_SIZE": "4", "LWS_WORKER_INDEX": "3", "LWS_LEADER_ADDRESS": "llm-0.ns"}, "llm-0.ns:20000"),
        (POD | {"HOSTNAME": "llm-3"}, "llm-0.llm:20000"),
        (POD | {"HOSTNAME": "llm-x7k2-9", "JOB_COMPLETION_INDEX": "3"}, "llm-0.llm:20000"),
        ({"SLUICE_NNODES": "4", "SLUICE_NODE_RANK": "3", "SLUICE_LEADER": "fd00::1"}, "[fd00::1]:20000"),
    ],
)
def test_flags_come_from_the_environment(tmp_path, environment, address):
    script = shutil.copy(SCRIPT[0], tmp_path)
    (tmp_path / "sluice").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "sluice").chmod(0o755)
    environment = environment | {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output([script, "--model", "my $model"], env=environment, text=True)
    expected = ["serve", "--model", "my $model", "--nnodes", "4", "--node-rank", "3", "--dist-init-addr", address]
    assert printed.splitlines() == expected
