"""Registering the simulated device changes a process for good, so its tests run in another."""

import pytest
from forks import forked
from helpers import ROOT
from simdevice import build


@pytest.mark.skipif(not build.has_compiler(), reason=build.NO_COMPILER)
def test_on_the_simulated_device():
    # The outer run's cache of failed tests is not the inner run's.
    done = forked("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_device", cwd=ROOT)
    if done.returncode:
        pytest.fail(f"pytest tests/on_device gave status {done.returncode}:\n{done.stdout}{done.stderr}", pytrace=False)
