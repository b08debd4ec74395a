import pytest
import torch


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def exact(device):
    """The flags under which a device comes closest to the reference."""
    return ("--dtype", "float32" if device == "cpu" else "float16")


@pytest.fixture(scope="session")
def tolerance(device):
    """For values near 1, and logprobs. float16 has 11 bits where float32 has 24."""
    return 5e-4 if device == "cpu" else 5e-2


@pytest.fixture(scope="session")
def two_ranks(device):
    """On a GPU, both ranks share it."""
    return ("--tp", 2, *(("--gpu-id-step", 0) if device == "cuda" else ()))
