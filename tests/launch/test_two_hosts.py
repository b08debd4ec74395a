"""Two hosts, as network namespaces joined by a virtual cable. Each also has a bridge with one and the same address, as
hosts with Docker do."""

import contextlib
import ctypes
import os
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from launch.deployment import KEY, SCRIPT, Stream, answer

CLONE_NEWNET = 0x40000000


@dataclass
class Host:
    name: str
    address: str
    address6: str

    @property
    def prefix(self):
        """Runs a command on this host, under its own host name."""
        return (
            "ip",
            "netns",
            "exec",
            self.name,
            "unshare",
            "--uts",
            "sh",
            "-c",
            'hostname "$0" && exec "$@"',
            self.name,
        )

    @contextlib.contextmanager
    def entered(self):
        """Sockets and threads that the caller makes meanwhile are on this host."""
        libc = ctypes.CDLL(None)
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            assert libc.setns(away.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                libc.setns(home.fileno(), CLONE_NEWNET)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts(monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("Making network namespaces takes root.")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "cable")
    pair = [Host(f"sluice{os.getpid()}h{i}", f"10.77.0.{i + 1}", f"fd77::{i + 1}") for i in range(2)]
    with contextlib.ExitStack() as made:
        for host in pair:
            ip(f"netns add {host.name}")
            made.callback(ip, f"netns delete {host.name}")
            ip(f"-n {host.name} link add decoy type veth peer name decoy-end")
            ip(f"-n {host.name} address add 172.17.0.1/16 dev decoy")
        ip(f"-n {pair[0].name} link add cable type veth peer name cable netns {pair[1].name}")
        for host in pair:
            ip(f"-n {host.name} address add {host.address}/24 dev cable")
            ip(f"-n {host.name} address add {host.address6}/64 dev cable nodad")
            for link in ("lo", "decoy", "decoy-end", "cable"):
                ip(f"-n {host.name} link set {link} up")
        yield pair


def start_by_script(deployment, hosts, leader, *flags):
    for rank, host in enumerate(hosts):
        slurm = {"SLURM_STEP_NUM_NODES": 2, "SLURM_NODEID": rank, "SLUICE_LEADER": leader, "SLUICE_CLUSTER_KEY": KEY}
        deployment.add(*flags, prefix=host.prefix, command=SCRIPT, env=slurm, port=30000)
    return deployment.front.wait_ready()


def start_by_mpirun(deployment, hosts, tmp_path, *flags):
    remote_shell = tmp_path / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(hosts[1].prefix)} sh -c "$*"\n')
    remote_shell.chmod(0o755)
    mpirun_flags = ["-H", ",".join(f"{host.address}:2" for host in hosts), "--mca", "plm_rsh_agent", remote_shell]
    for framework in ("oob", "btl"):
        mpirun_flags += ["--mca", f"{framework}_tcp_if_include", "cable"]
    return deployment.add_mpirun(4, *flags, mpirun_flags=mpirun_flags, prefix=hosts[0].prefix).wait_ready()


def assert_two_hosts_give(expected, deployment, hosts, instances):
    places = [os.stat(f"/proc/{deployment.find(f'worker-{i}').pid}/ns/net").st_ino for i in range(4)]
    assert places == [os.stat(f"/run/netns/{hosts[i // 2].name}").st_ino for i in range(4)]
    with hosts[0].entered():
        for instance in range(instances):
            assert answer(deployment.front, data_parallel_rank=instance) == expected
    assert set(deployment.stop()) == {0}
    deployment.wait_gone()


@pytest.mark.parametrize(("tp", "dp", "family"), [(4, 1, "address"), (4, 1, "address6"), (2, 2, "address")])
def test_per_node_script(hosts, deployment, single_host_answer, tp, dp, family):
    start_by_script(deployment, hosts, getattr(hosts[0], family), "--tp", tp, "--dp", dp)
    assert_two_hosts_give(single_host_answer(tp), deployment, hosts, dp)


@pytest.mark.parametrize(("tp", "dp"), [(4, 1), (2, 2)])
def test_mpirun(hosts, deployment, single_host_answer, tmp_path, tp, dp):
    start_by_mpirun(deployment, hosts, tmp_path, "--tp", tp, "--dp", dp)
    assert_two_hosts_give(single_host_answer(tp), deployment, hosts, dp)


def test_pulled_cable_ends_both_hosts(hosts, deployment):
    front = start_by_script(deployment, hosts, hosts[0].address, "--tp", 2)
    with hosts[0].entered():
        stream = Stream(front)
    ip(f"-n {hosts[1].name} link set cable down")
    assert deployment.wait_gone() == [1, 1]
    stream.join()
    assert stream.was_told_of_failure(), stream.events


def test_a_name_that_is_loopback_on_node_0_only(hosts, deployment, single_host_answer):
    """As a host's own name often is. Sluice takes 127.1 for a name, and every resolver makes it 127.0.0.1."""
    for rank, leader in enumerate(["127.1", hosts[0].address]):
        deployment.add_node(rank, "--tp", 4, host=leader, prefix=hosts[rank].prefix, port=30000)
    deployment.front.wait_ready()
    assert_two_hosts_give(single_host_answer(4), deployment, hosts, 1)


def test_an_ipv6_address_on_a_host_that_has_none(hosts, deployment):
    ip(f"-n {hosts[0].name} -6 address flush dev lo")
    flags = ("--tp", 2, "--dist-timeout", 1)
    nodes = [deployment.add_node(rank, *flags, host="[::1]", prefix=hosts[0].prefix) for rank in range(2)]
    assert [node.wait() for node in nodes] == [1, 1]
    assert f"Cannot listen on port {deployment.dist_port} of ::1" in nodes[0].log
    assert f"Node 0 did not answer at [::1]:{deployment.dist_port}" in nodes[1].log
