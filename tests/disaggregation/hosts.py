"""Hosts on one switch, as network namespaces."""

import contextlib
import itertools
import os
import subprocess

import httpx
import pytest

from launch.test_two_hosts import Host, ip
from support.server import PATIENCE_SECONDS

_networks = itertools.count()


class TransportOnHost(httpx.HTTPTransport):
    def __init__(self, host):
        super().__init__()
        self._host = host

    def handle_request(self, request):
        with self._host.entered():
            return super().handle_request(request)


class SwitchedHost(Host):
    def adopt(self, server):
        """Lets any thread talk to a server that runs on this host."""
        server.client.close()
        server.client = httpx.Client(
            base_url=server.url, timeout=PATIENCE_SECONDS, trust_env=False, transport=TransportOnHost(self)
        )
        return server

    @contextlib.contextmanager
    def slowed(self):
        """It sends 50 kB a second."""
        queue = ["tc", "-n", self.name, "qdisc"]
        limit = "rate 400kbit burst 8kb latency 200ms"
        subprocess.run([*queue, "add", "dev", "cable", "root", "tbf", *limit.split()], check=True)
        try:
            yield
        finally:
            subprocess.run([*queue, "delete", "dev", "cable", "root"], check=True)


@contextlib.contextmanager
def network_of_hosts(count):
    if os.geteuid() != 0:
        pytest.skip("Making network namespaces takes root.")
    switch = f"sluice{os.getpid()}n{next(_networks)}"
    hosts = [SwitchedHost(f"{switch}h{i}", f"10.78.0.{i + 1}", f"fd78::{i + 1}") for i in range(count)]
    with contextlib.ExitStack() as made:
        for name in (switch, *(host.name for host in hosts)):
            ip(f"netns add {name}")
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add switch up type bridge")
        for number, host in enumerate(hosts):
            ip(f"-n {host.name} link add cable up type veth peer name port{number} netns {switch}")
            ip(f"-n {switch} link set port{number} master switch up")
            ip(f"-n {host.name} address add {host.address}/24 dev cable")
            ip(f"-n {host.name} address add {host.address6}/64 dev cable nodad")
            ip(f"-n {host.name} link set lo up")
        yield hosts
