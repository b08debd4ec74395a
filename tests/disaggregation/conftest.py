import contextlib

import pytest

from disaggregation.cluster import Cluster
from launch.tiny_model import write_tiny_model
from models.conftest import checkpoint, draft, finest_dtype

__all__ = ["checkpoint", "draft", "finest_dtype"]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cluster(tiny_model, device):
    with contextlib.closing(Cluster(tiny_model, device)) as empty:
        yield empty


@pytest.fixture(scope="module")
def single(tiny_model, device):
    """An ordinary server, to compare with."""
    with contextlib.closing(Cluster(tiny_model, device)) as alone:
        yield alone.plain().wait_ready()
