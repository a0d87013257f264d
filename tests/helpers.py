import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradtap

ROOT = Path(__file__).parent.parent


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 has no TorchScript")


class Fn(nn.Module):
    """A module from a function of the module and its input."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def squares(*shape):
    def step(model):
        loss = model(leaf(*shape) * 1.0).square().sum()
        loss.backward()
        return loss

    return step


def row(result, name, kind):
    (found,) = [r for r in result.rows() if r["name"] == name and r["kind"] == kind]
    return found


def flat(text):
    """Text without its line breaks and padding."""
    return " ".join(str(text).split())


def line_marked(mark):
    """The number of the calling function's line that ends with `# <mark>`."""
    lines, first = inspect.getsourcelines(sys._getframe(1).f_code)
    (number,) = [first + i for i, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return number


def python(*args, cwd=None, **env):
    command = [sys.executable, *map(str, args)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **env}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def diagnose(model, x=None, **options):
    with gradtap.trace(model, **options) as t:
        model(torch.randn(8, 4) if x is None else x).square().mean().backward()
    return t


def problems(result):
    return [finding for finding in result.findings if finding.severity != "note"]


def only(result, kind):
    """The one finding that is not a note, which must be of this kind."""
    assert [finding.kind for finding in problems(result)] == [kind], "\n".join(map(str, result.findings))
    return problems(result)[0]
