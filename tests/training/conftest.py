import contextlib
import functools

import pytest

from launch.deployment import Deployment
from launch.tiny_model import write_tiny_model
from training.client import FLAGS, scores


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """`weights(seed)` is a tiny checkpoint that tests share, and must not change."""
    return functools.cache(lambda seed: write_tiny_model(tmp_path_factory.mktemp(f"weights-{seed}"), seed=seed))


@pytest.fixture
def dtype(device):
    """The type in which the device comes closest to PEFT."""
    return "float32" if device == "cpu" else "float16"


@pytest.fixture
def deploy(device):
    """`deploy(folder)` is an empty Deployment that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(contextlib.closing(Deployment(folder, device)))


@pytest.fixture
def start(deploy):
    """`start(folder, *flags, tp=1, dp=1)` is a server whose bits do not depend on the batch."""

    def start_one(folder, *flags, tp=1, dp=1):
        return deploy(folder).start("local", tp, dp, (*FLAGS, *flags)).front

    return start_one


@pytest.fixture(scope="session")
def fresh(weights, device):
    """`fresh(seed, *flags, tp=1)` is what a server that started on those weights answers."""

    @functools.cache
    def ask(seed, *flags, tp=1):
        with contextlib.closing(Deployment(weights(seed), device)) as deployment:
            deployment.start("local", tp, 1, (*FLAGS, *flags))
            return scores(deployment.front)

    return ask
