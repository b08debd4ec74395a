import contextlib
import shutil

import pytest

from launch.deployment import Deployment
from recovery.byte_model import write_byte_model


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def deployment(byte_model, device, tmp_path):
    """With a copy of the model that the test may damage."""
    with contextlib.closing(Deployment(shutil.copytree(byte_model, tmp_path / "model"), device)) as empty:
        yield empty
