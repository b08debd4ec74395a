"""Fixtures for the tests of every area. `pytest --device cuda` runs the same suite on a GPU."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support.server import Server

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="the device that servers run on")


def pytest_configure():
    # Servers would inherit nohup's ignoring of hangups. A handler does as much for pytest, and is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def smollm2():
    """The folder of SmolLM2-135M-Instruct. $SLUICE_SMOLLM2 names a copy, for a host without a network."""
    if copy := os.environ.get("SLUICE_SMOLLM2"):
        return Path(copy)
    from huggingface_hub import hf_hub_download

    [folder] = {Path(hf_hub_download(SMOLLM2, name)).parent for name in SMOLLM2_FILES}
    return folder


def servers(request, device):
    with contextlib.ExitStack() as running:

        def start(*flags, model=None, wait=True, **options):
            model = model or request.getfixturevalue("smollm2")
            # A small share of the device, so that servers can run side by side. A later flag overrides an earlier one.
            share = ("--cpu-threads", 1) if device == "cpu" else ("--max-total-tokens", 65536)
            defaults = ("--model-path", model, "--device", device, *share)
            server = running.enter_context(Server(*defaults, *flags, **options))
            return server.wait_ready() if wait else server

        yield start


@pytest.fixture
def serve(request, device):
    """`serve(*flags, model=SmolLM2, wait=True, **options)` returns a support.server.Server that ends with the test."""
    yield from servers(request, device)


@pytest.fixture(scope="module")
def serve_for_module(request, device):
    """The same, for a fixture that a module's tests share."""
    yield from servers(request, device)
