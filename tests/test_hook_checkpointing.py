"""Hooks under activation checkpointing."""

import pytest
import torch
from helpers import Fn, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradtap import hook, rules


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["act#1", "/tanh#1", "step"])
def test_under_checkpointing(where, reentrant, closed):
    def forward(m, x):
        def part(h):
            return (m.step(m.act(m.fc(h))) * h).tanh()

        for _ in range(3):
            x = checkpoint(part, x, use_reentrant=reentrant) if m.training else part(x)
        return x

    model = Fn(forward, fc=nn.Linear(4, 4), act=nn.Sigmoid(), step=Fn(lambda m, x: (x > 0.2).float()))
    x, found = leaf(2, 4), []
    for training in (False, True):
        model.train(training).zero_grad()
        with (
            hook(model, "step", grad_input=rules.straight_through()),
            hook(model, where, grad_output=rules.scale(7)) as handle,
        ):
            loss = model(x).sum()
            if not closed:
                loss.backward()
        if closed:
            loss.backward()
        found.append((model.fc.weight.grad, handle.count))
    torch.testing.assert_close(found[1], found[0])
    assert found[0][0].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_that_checkpoints_the_use_of_its_own_parameter(reentrant):
    model = Fn(lambda m, x: checkpoint(lambda h: h * m.w, x, use_reentrant=reentrant) + m.w)
    model.w, seen = nn.Parameter(torch.tensor(3.0)), []
    with hook(model, "", grad_params=lambda call: seen.append(call.grad_params["w"]) or seen[0] * 10):
        loss = model(torch.tensor(5.0, requires_grad=True))
    loss.backward()
    assert (seen, model.w.grad) == ([6], 60)
