import functools
import gc
import os
import sys
import warnings
from typing import NamedTuple

import checked
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from gradtap._cli.main import main
from gradtap._measure import moments
from gradtap._torch import wrappers
from gradtap._torch.wrappers import METHODS

# test_device.py runs the first in a process of their own, and `make test-slow` the second.
collect_ignore = ["on_device", "slow"]

pytest.register_assert_rewrite("twin")
torch.set_num_threads(1)
os.environ["COLUMNS"] = "80"
warnings.filterwarnings("ignore", module="transformers")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    max_examples=int(os.environ.get("EXAMPLES", 120)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def started_engine():
    """Started after a compile, a CUDA build's engine counts a fake device, and then no forked replay can run."""
    torch.ones((), requires_grad=True).backward()


def is_wrapped(method):
    """Dynamo puts wrappers of its own on some of the same methods."""
    return method.__code__.co_filename == wrappers.__file__


def global_state():
    return {
        "module pre-hooks": len(module_hooks._global_forward_pre_hooks),
        "module hooks": len(module_hooks._global_forward_hooks),
        "optimizer pre-hooks": len(optimizer_hooks._global_optimizer_pre_hooks),
        "optimizer hooks": len(optimizer_hooks._global_optimizer_post_hooks),
        "function modes": torch._C._len_torch_function_stack(),
        "wrapped methods": [is_wrapped(getattr(*place)) for places in METHODS.values() for place in places],
        "collector": gc.isenabled(),
        "grad mode": torch.is_grad_enabled(),
    }


@pytest.fixture(autouse=True, scope="module")
def libraries_set_aside():
    """With torch and transformers in its sight, each full collection takes a good part of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_and_clean():
    """Fails any test that leaves a global hook or a mode behind."""
    torch.manual_seed(0)
    before = global_state()
    yield
    assert global_state() == before


@pytest.fixture(params=["as installed", "with no kernel"])
def each_install(request, monkeypatch):
    if request.param == "with no kernel":
        monkeypatch.setattr(moments, "kernel", None)


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.xdist_group("inductor"))])
def backend(request):
    """Of `torch.compile`. Inductor would spend most of its time on finding and compiling vector instructions."""
    from torch._inductor import config

    with config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": False}):
        yield request.param


class Invoked(NamedTuple):
    out: str
    err: str
    status: int


@pytest.fixture
def invoke(monkeypatch, capfd, tmp_path):
    """Runs the command in this process, and gives what it printed."""

    def invoke(*args, status=0):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["gradtap", *map(str, args)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        with pytest.raises(SystemExit) as stop:
            main()
        result = Invoked(*capfd.readouterr(), stop.value.code or 0)
        assert status in (None, result.status)
        return result

    return invoke


@pytest.fixture
def check(invoke, tmp_path):
    return functools.partial(checked.check, invoke, tmp_path)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
