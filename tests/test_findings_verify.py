"""`wrong_backward`."""

import copy

import numpy as np
import pytest
import torch
from helpers import Fn, diagnose, only
from torch import nn
from twin import assert_same_bits, outcome

import gradtap


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom


def verified(custom, dtype=torch.float32, rows=8):
    model = Fn(lambda m, x: custom.apply(m.fc(x)), fc=nn.Linear(4, 4)).to(dtype)
    return diagnose(model, torch.randn(rows, 4, dtype=dtype), verify=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (torch.sin, lambda g, x: g * x.cos()),
        (torch.relu, lambda g, x: g * (x > 0)),
        (lambda x: x.relu().abs() + x, lambda g, x: g * (x > 0) + g),
        (lambda x: x.softmax(-1), lambda g, x: x.softmax(-1) * (g - (g * x.softmax(-1)).sum(-1, keepdim=True))),
        (lambda x: x.float().exp().to(x.dtype), lambda g, x: g * x.exp()),
        (lambda x: x @ torch.ones(4, 4, dtype=torch.float32).to(x.dtype), lambda g, x: g.sum(-1, True).expand_as(x)),
        (lambda x: x.amax(-1), lambda g, x: g[:, None] * (m := x == x.amax(-1, True)) / m.sum(-1, True)),
    ],
)
def test_a_right_backward_is_never_an_error(forward, backward, rows, dtype):
    findings = verified(function(forward, backward), dtype, rows).findings
    assert not findings or (dtype is torch.bfloat16 and all("could not check" in f.message for f in findings))


@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (torch.sin, lambda g, x: -g * x.cos()),
        (torch.sin, lambda g, x: g),
        (torch.square, lambda g, x: g * x),
        (torch.exp, lambda g, x: g * x.exp() * 1.05),
        (torch.exp, lambda g, x: x.exp()),
        (torch.relu, lambda g, x: g * (x < 0)),
        (lambda x: x.softmax(-1), lambda g, x: g * x.softmax(-1) * (1 - x.softmax(-1))),
        (lambda x: x.flip(0), lambda g, x: g),
        (lambda x: torch.from_numpy(np.sin(x.numpy().astype("float32"))), lambda g, x: g * x.sin()),
        (torch.square, lambda g, x: None),
    ],
)
def test_a_wrong_one_is(forward, backward, rows):
    finding = only(verified(function(forward, backward), rows=rows), "wrong_backward")
    assert "def backward" in finding.message
    assert "argument 'x'" in finding.message


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (torch.round, lambda g, x: g, "straight-through"),
        (torch.sign, lambda g, x: g * (x.abs() < 1), "straight-through"),
        (lambda x: x.clamp(-0.1, 0.1), lambda g, x: g, "straight through"),
        (lambda x: x.view_as(x), lambda g, x: -0.3 * g, "reversal"),
        (lambda x: x * np.random.default_rng().random(), lambda g, x: g, "could not check"),
    ],
)
def test_what_is_meant_or_cant_be_checked_is_a_note(forward, backward, words):
    (finding,) = verified(function(forward, backward)).findings
    assert (finding.kind, finding.severity) == ("wrong_backward", "note")
    assert words in finding.message


def test_it_waits_for_its_option_and_has_no_side_effects():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, calls):
            calls += 1
            ctx.noise = torch.rand_like(x)
            return x * ctx.noise

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.noise * 2, None

    model = Fn(lambda m, x: Noisy.apply(m.fc(x), m.calls), fc=nn.Linear(4, 4))
    model.register_buffer("calls", torch.zeros(()))
    traces = []

    def step(model, verify):
        with gradtap.trace(model, verify=verify) as t:
            (loss := model(torch.randn(8, 4)).sum()).backward()
        traces.append(t)
        return loss

    assert_same_bits(*(outcome(copy.deepcopy(model), lambda m, v=verify: step(m, v)) for verify in (False, True)))
    assert not traces[0].findings
    assert "(2 times that)" in only(traces[1], "wrong_backward").message
