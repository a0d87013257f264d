"""Tests on the simulated device. They need a process of their own, which tests/test_device.py gives them.

To run them directly: pytest tests/on_device
"""

import importlib
from pathlib import Path

import pytest
from simdevice import build

HERE = Path(__file__).parent


@pytest.fixture(scope="session", autouse=True)
def sim(request):
    """The module `simdevice.device`, with the devices registered."""
    if not build.has_compiler():
        pytest.skip(build.NO_COMPILER)
    has_other_tests = any(HERE not in item.path.parents for item in request.session.items)
    if has_other_tests or request.config.pluginmanager.has_plugin("simdevice.device_thread"):
        pytest.fail("Run tests/on_device with no other tests, and without the device_thread plugin.", pytrace=False)
    return importlib.import_module("simdevice.device")


@pytest.fixture(scope="session")
def started_engine(sim):
    """Here it must not start before the devices are there."""
