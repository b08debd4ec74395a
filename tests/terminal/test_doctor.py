"""`sluice doctor`, on hosts that the tests make up: a stand-in for NVIDIA's libraries, lower limits, other mounts."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.programs import BUILD, ROOT, SLUICE
from terminal.driving import sluice


def doctor(*flags, **options):
    """Returns each subject's verdict and text, with the advice, as one line."""
    output, log = sluice("doctor", *flags, **options)
    assert not log
    rows = re.findall(r"^(\w+) +(.{15})(.*(?:\n .*)*)", output.split("\n\n")[1], re.MULTILINE)
    return {subject.strip(): " ".join([verdict, *text.split()]) for verdict, subject, text in rows}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    source = Path(__file__).with_name("fake_nvidia.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}", source, "-o", folder / "fake.so"], check=True)
    shutil.copy(SLUICE, folder)
    return folder


@pytest.fixture
def installed(parts, tmp_path):
    """Runs a copy of the program, whose modules and NVIDIA's libraries are in tmp_path/lib/sluice."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sluice").hardlink_to(parts / "sluice")
    (tmp_path / "lib/sluice").mkdir(parents=True)
    for name in ("libcuda.so.1", "libnccl.so.2", "libsluice_cuda.so"):
        shutil.copy(parts / "fake.so", tmp_path / "lib/sluice" / name)

    def run(*flags, status=0, prefix=(), **variables):
        env = {
            "LD_LIBRARY_PATH": f"{tmp_path}/lib/sluice:{BUILD}/lib/sluice",
            "CUDA_VISIBLE_DEVICES": None,
            **variables,
        }
        return doctor(*flags, status=status, prefix=prefix, env=env, program=tmp_path / "bin/sluice")

    return run


@pytest.fixture
def mounted():
    """`mounted(script)` is a prefix that runs a command after that script, with mounts of its own."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("Making a mount namespace needs root.")
    return lambda script: ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


@pytest.mark.sanitized
def test_a_healthy_host(installed):
    rows = installed("--gpus", 2)
    assert rows["Driver"] == "ok Runs CUDA up to 13.1, and shows 2 GPUs."
    assert rows["GPU 0"] == rows["GPU 1"] == "ok Fake GPU, with 79.0 of 80.0 GiB free."
    assert rows["NCCL"] == "ok Version 2.27.3."
    assert rows["Peer access"].startswith("ok")
    assert re.match("absent This build has no libsluice_mpi.so.*install libopenmpi-dev", rows["MPI"])


@pytest.mark.parametrize(
    ("flags", "variables", "subject", "finding"),
    [
        ([], {"FAKE_STATUS": 34}, "Driver", "PROBLEM.*the driver's words.*stubs folder"),
        ([], {"FAKE_STATUS": 100}, "Driver", "PROBLEM.*--gpus all"),
        ([], {"FAKE_STATUS": 100, "CUDA_VISIBLE_DEVICES": ""}, "Driver", "PROBLEM.*Unset CUDA_VISIBLE_DEVICES"),
        ([], {"FAKE_STATUS": 802}, "Driver", "PROBLEM.*nvidia-fabricmanager"),
        ([], {"FAKE_STATUS": 803}, "Driver", "PROBLEM.*Restart after an upgrade"),
        ([], {"FAKE_STATUS": 999}, "Driver", "PROBLEM.*error 999.*nvidia_uvm"),
        ([], {"FAKE_DRIVER": 12080}, "CUDA backend", "PROBLEM.*CUDA 13.*Upgrade the driver"),
        ([], {"FAKE_BROKEN_GPU": 1}, "GPU 1", "PROBLEM The backend's words.*CUDA_VISIBLE_DEVICES"),
        ([], {"FAKE_FREE_GIB": 10}, "GPU 0", "WARNING.*10.0 of 80.0.*Another process"),
        ([], {"FAKE_PEERS": 0}, "Peer access", "WARNING GPU 0 cannot reach GPU 1"),
        (["--gpus", 3], {}, "GPUs", "PROBLEM --gpus asks for 3, and 2 can"),
        ([], {"FAKE_NCCL": 21212, "FAKE_GPUS": 1}, "NCCL", "absent.*too old.*libnccl2"),
        ([], {"FAKE_NCCL": 21212}, "NCCL", "WARNING.*too old"),
        (["--gpus", 2], {"FAKE_NCCL": 21212}, "NCCL", "PROBLEM.*too old"),
        ([], {"TMPDIR": "/no/such\x1b"}, "Socket folder", r"PROBLEM.*/no/such\\x1b.*TMPDIR"),
        ([], {"HF_HUB_CACHE": "/dev/null/hub"}, "Model cache", "WARNING Cannot download.*HF_HOME"),
        ([], {"HF_ENDPOINT": "hub"}, "Model cache", "WARNING HF_ENDPOINT must"),
    ],
)
def test_a_fault_is_named_with_its_remedy(installed, flags, variables, subject, finding):
    assert re.match(finding, installed(*flags, status=int(finding.startswith("PROBLEM")), **variables)[subject])


@pytest.mark.parametrize(
    ("library", "subject", "finding"),
    [
        ("libcuda.so.1", "Driver", "PROBLEM.*file too short.*install NVIDIA's driver"),
        ("libsluice_cuda.so", "CUDA backend", "PROBLEM.*file too short.*libcublas"),
        ("libnccl.so.2", "NCCL", "WARNING.*file too short.*libnccl2"),
        ("libsluice_mpi.so", "MPI", "absent.*file too short.*openmpi-bin"),
    ],
)
def test_a_library_that_does_not_load(installed, tmp_path, library, subject, finding):
    (tmp_path / "lib/sluice" / library).write_bytes(b"")
    assert re.match(finding, installed(status=int(finding.startswith("PROBLEM")))[subject])


def test_a_gpu_with_a_build_that_has_no_cuda(installed, tmp_path):
    (tmp_path / "lib/sluice/libsluice_cuda.so").unlink()
    assert re.match("PROBLEM This build has none.*nvcc", installed(status=1)["CUDA backend"])


def test_mpis_version_is_the_launchers():
    banner = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, check=True).stdout
    version = re.search(r"\d+\.\d+\.\d+", banner)[0]
    assert doctor(status=None)["MPI"] == f"ok Open MPI v{version} loads, and mpirun is on PATH."
    assert "neither mpirun nor srun" in doctor(status=None, env={"PATH": "/no/such"})["MPI"]


def test_low_limits(installed):
    rows = installed(prefix=["prlimit", "--nofile=256", "--nproc=1000", f"--as={2**46}"])
    assert re.match("WARNING The hard limit is 256.*LimitNOFILE", rows["Open files"])
    assert re.match("WARNING The limit is 1000.*ulimit -u", rows["Processes"])
    assert re.match("WARNING The limit is 65536.0 GiB.*ulimit -v", rows["Address space"])
    assert installed(prefix=["prlimit", "--nofile=256:4096"])["Open files"] == "ok The hard limit is 4096."


def test_shared_memory_and_rdma(installed, mounted):
    dev = "mount -t tmpfs none /dev; mkdir /dev/shm /dev/infiniband"
    rows = installed(prefix=mounted(f"{dev}; mount -t tmpfs -o size=2g none /dev/shm"))
    assert rows["Shared memory"] == "ok 2.0 GiB free in /dev/shm."
    assert rows["RDMA"].startswith("absent")

    script = f"{dev}; mount -t tmpfs -o size=64m none /dev/shm; touch /dev/infiniband/uverbs0; ulimit -l 64"
    rows = installed(prefix=mounted(script))
    assert re.match("WARNING Only 64 MiB.*--shm-size", rows["Shared memory"])
    assert re.match("WARNING This build has no libsluice_ucx.so.*libucx-dev", rows["RDMA"])
    assert re.match("WARNING The limit is 64 KiB.*ulimit -l unlimited", rows["Locked memory"])


def test_no_driver_is_a_problem_only_if_a_gpu_is_there_or_wanted(mounted):
    if "libcuda.so.1" not in doctor(status=None)["Driver"]:
        pytest.skip("This host has a driver.")
    bus = "mount -t tmpfs none /sys; mkdir -p /sys/bus/pci/devices/0; cd /sys/bus/pci/devices/0; echo 0x10de >vendor"
    audio, gpu = mounted(f"{bus}; echo 0x040300 >class"), mounted(f"{bus}; echo 0x030200 >class")
    assert doctor(prefix=audio)["Driver"].startswith("absent No NVIDIA driver")
    assert doctor("--gpus", 1, prefix=audio, status=1)["Driver"].startswith("PROBLEM No NVIDIA driver")
    assert doctor(prefix=gpu, status=1)["Driver"].startswith("PROBLEM This host has 1 NVIDIA GPU but no")
