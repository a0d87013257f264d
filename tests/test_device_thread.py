"""The plugin behind `make test-device-thread`. If it did nothing, that target would pass all the same."""

import pytest
from forks import forked
from helpers import ROOT
from simdevice import build

PROBE = """
import threading

import pytest
import torch


def thread_of_backward():
    names = []
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda grad: names.append(threading.current_thread().name))
    x.sum().backward()
    return names[0]


def test_thread():
    assert thread_of_backward() == "device"
    with torch.autograd.set_multithreading_enabled(False):
        assert thread_of_backward() == "MainThread"


def test_an_error_reaches_the_caller():
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()
"""


@pytest.mark.skipif(not build.has_compiler(), reason=build.NO_COMPILER)
def test_the_plugin_moves_the_backward_to_another_thread(tmp_path):
    probe = tmp_path / "test_probe.py"
    probe.write_text(PROBE)
    plugins = ["-p", "simdevice.device_thread", "-p", "no:cacheprovider"]
    done = forked("-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", *plugins, probe)
    assert done.returncode == 0, done.stdout + done.stderr
