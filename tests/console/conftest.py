import contextlib
import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from disaggregation.cluster import Cluster
from recovery.conftest import byte_model, deployment
from support.server import PATIENCE_SECONDS

__all__ = ["byte_model", "deployment"]

DEBIAN_CHROMIUM = Path("/usr/lib/chromium/chromium")


@pytest.fixture
def cluster(byte_model, device):
    with contextlib.closing(Cluster(byte_model, device)) as empty:
        yield empty


@pytest.fixture(scope="module")
def browser():
    """$SLUICE_CHROMIUM, or Debian's, or Playwright's own. It ends with the module, because Playwright's event loop
    would be in the way of later tests that run one."""
    program = os.environ.get("SLUICE_CHROMIUM") or (DEBIAN_CHROMIUM if DEBIAN_CHROMIUM.exists() else None)
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture
def page(browser):
    """A new tab. The test fails if a script throws, or if the page does what its security policy forbids."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE_SECONDS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda entry: faults.append(entry.text) if "Security Policy" in entry.text else None)
        yield page
        page.unroute_all(behavior="ignoreErrors")
    assert not faults
