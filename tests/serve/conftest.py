"""The official clients, connected to the `server` of the test's module."""

import pytest

from serve.api_support import anthropic_client, openai_client


@pytest.fixture
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic_client(server) as client:
        yield client
