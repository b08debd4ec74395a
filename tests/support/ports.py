"""Ports that stay free between a test's choosing one and its server's binding it."""

import collections
import contextlib
import random
import socket

# Below the range from which the kernel serves bind(0) and connect().
PORTS = range(20000, 32000)

_claims = collections.deque()
_CLAIMS_MAX = 200


def _claim(port):
    """An abstract socket named after the port keeps other test processes from choosing it."""
    claim = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError), socket.socket() as probe:
        claim.bind(f"\0sluice-test-port-{port}")
        probe.bind(("127.0.0.1", port))
        _claims.append(claim)
        if len(_claims) > _CLAIMS_MAX:
            _claims.popleft().close()
        return True
    claim.close()
    return False


def free_port(count=1):
    """The first of `count` consecutive ones."""
    for port in random.SystemRandom().sample(PORTS, 100):
        if all(_claim(port + i) for i in range(count)):
            return port
    raise AssertionError(f"No port in {PORTS} is free.")
