import functools

import pytest

from models.checkpoints import write_checkpoint
from models.drafts import make_draft


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is a folder that tests share, and must not change."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def draft(checkpoint, tmp_path_factory):
    """`draft(kind)` is a models.drafts.Draft that tests share."""
    return functools.cache(lambda kind: make_draft(kind, checkpoint, lambda: tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def finest_dtype(device):
    """The type in which the device comes closest to the reference."""
    return "float32" if device == "cpu" else "float16"
