import copy

import pytest
import torch
from helpers import Fn, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtap


def residual():
    return Fn(lambda m, x: x + m.block(m.norm(x)).relu_(), norm=nn.LayerNorm(4), block=mlp())


def convolutional():
    return nn.Sequential(nn.Conv1d(5, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))


def checkpointed():
    return Fn(lambda m, x: checkpoint(m.block, m.fc(x), use_reentrant=False), fc=mlp(), block=mlp())


def checkpointed_reentrant():
    return Fn(lambda m, x: checkpoint(m.block, m.fc(x), use_reentrant=True), fc=mlp(), block=mlp())


def traced_rows(model, x, device):
    model = copy.deepcopy(model).to(device)
    x = x.to(device)
    with gradtap.trace(model) as t:
        model(x).square().sum().backward()
    return t.rows()


def roughly(value):
    if isinstance(value, float):
        return pytest.approx(value, rel=1e-4, abs=1e-6)
    return value


@pytest.mark.parametrize("device", ["sim:0", "sim:1"])
@pytest.mark.parametrize("make_model", [residual, convolutional, checkpointed, checkpointed_reentrant])
def test_rows_equal_those_on_the_cpu(make_model, device):
    model = make_model()
    x = torch.randn(3, 5, 4)
    expected = traced_rows(model, x, "cpu")
    assert {"grad_output", "grad_input", "param_grad"} <= {row["kind"] for row in expected}
    for row, cpu_row in zip(traced_rows(model, x, device), expected, strict=True):
        assert row == {column: roughly(value) for column, value in cpu_row.items()}


@pytest.mark.parametrize("by", ["samples", "terms"])
@pytest.mark.parametrize("make_model", [residual, convolutional, checkpointed, checkpointed_reentrant])
def test_a_split_equals_that_on_the_cpu(make_model, by):
    model, x, found = make_model(), torch.randn(3, 5, 4), []
    for device in ("cpu", "sim:0"):
        with gradtap.trace(moved := copy.deepcopy(model).to(device), split=by) as t:
            out = moved(x.to(device))
            (out.square().sum() + out.sum()).backward()
        found.append([t.split.norms(), t.split.shares()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
