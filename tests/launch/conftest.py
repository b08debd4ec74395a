import contextlib

import pytest

from launch.deployment import Deployment, answer
from launch.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def deployment(tiny_model, device):
    with contextlib.closing(Deployment(tiny_model, device)) as empty:
        yield empty


@pytest.fixture(scope="session")
def single_host_answer(tiny_model, device):
    """`single_host_answer(tp)`, from one `sluice serve`."""
    answers = {}

    def look_up(tp):
        if tp not in answers:
            with contextlib.closing(Deployment(tiny_model, device)) as alone:
                answers[tp] = answer(alone.start("local", tp=tp).front)
            assert len({token for token, _ in answers[tp]}) > 3, "An answer this dull would hide a wrong one."
        return answers[tp]

    return look_up
