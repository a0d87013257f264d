"""`overwritten` and `freed`."""

import numpy as np
import pytest
import torch
from helpers import Fn, diagnose, leaf, line_marked, mlp, only, problems
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtap


def failing(model, step, match):
    with pytest.raises(RuntimeError, match=match) as error, gradtap.trace(model) as t:
        step()
    return t, "\n".join(error.value.__notes__)


def test_the_line_that_wrote_and_the_line_that_saved():
    def forward(m, x):
        other = m.fc(x).tanh()
        h = m.fc(x).sigmoid()  # saved
        used = h + 1
        h[:, 0] *= 2  # wrote
        h.add_(1)
        return m.fc(h + used + other).relu_()

    model = Fn(forward, fc=nn.Linear(4, 4))
    t, note = failing(model, lambda: model(leaf(2, 4)).sum().backward(), "inplace operation")
    assert only(t, "overwritten").line == line_marked("wrote")
    for text in (note, t.findings[0].message):
        assert "h[:, 0] *= 2" in text
        assert f"saved at {__file__}:{line_marked('saved')}" in text


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
def test_an_optimizer_step_as_the_writer(options):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step():
        out = model(leaf(2, 4))  # saved
        out.sum().backward(retain_graph=True)
        optimizer.step()  # wrote
        out.mean().backward()

    t, note = failing(model, step, "inplace operation")
    assert (only(t, "overwritten").line, t.findings[0].where) == (line_marked("wrote"), "2")
    assert f":{line_marked('saved')}" in note


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.x


def through_numpy(h):
    array = h.detach().numpy()
    array *= 2


@pytest.mark.parametrize(
    ("use", "write"),
    [
        (torch.square, lambda h: h.data.mul_(2)),
        (torch.square, lambda h: h.data[0].zero_()),
        (torch.square, lambda h: setattr(h, "data", h.data * 2)),
        (Stash.apply, lambda h: h.mul_(2)),
        (torch.square, through_numpy),
    ],
)
def test_writes_that_slip_past_the_version_check(use, write):
    x = leaf(2, 4)
    with gradtap.trace() as t:
        h = x * 1
        y = use(h)
        write(h)
        y.sum().backward()
    assert not torch.allclose(x.grad, 2 * x)
    assert only(t, "overwritten").line == write.__code__.co_firstlineno + 2 * (write is through_numpy)


def test_a_numpy_buffer_that_is_refilled_before_the_backward():
    model, buffer = mlp(), np.ones((2, 4), np.float32)
    with gradtap.trace(model) as t:
        out = model(torch.from_numpy(buffer))
        buffer[:] = 5
        out.sum().backward()
    assert "NumPy" in only(t, "overwritten").message


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_between_a_checkpoint_and_its_backward(reentrant):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with gradtap.trace(model) as t:
        first, second = (checkpoint(model, leaf(2, 4), use_reentrant=reentrant).sum() for _ in range(2))
        first.backward()
        optimizer.step()  # here
        second.backward()
    assert only(t, "overwritten").line == line_marked("here")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda h: (h + 1, h.data.mul_(2))[0],  # add saves nothing
        lambda h: (h.square(), h.data.clamp_(-100, 100))[0],  # it changes nothing
        lambda h: (h[:, :2].square().repeat(1, 2), h.data[:, 2:].zero_())[0],  # other entries
        lambda h: (h.square(), h.detach().numpy().sum())[0],
    ],
)
def test_harmless_writes(harmless):
    assert not problems(diagnose(Fn(lambda m, x: harmless(m.fc(x)), fc=nn.Linear(4, 4))))


def test_a_state_that_carries_the_graph_over():
    cell = nn.GRUCell(4, 4)

    def steps():
        state = torch.zeros(1, 4)
        for _ in range(2):
            scaled = state * 0.5  # used
            state = cell(leaf(1, 4), scaled)  # made
            state.sum().backward()  # backward

    t, note = failing(cell, steps, "second time")
    assert only(t, "freed").line == line_marked("used")
    assert f"the earlier backward is at {__file__}:{line_marked('backward')}" in note
    assert f"was made at {__file__}:{line_marked('made')}" in note
    assert "`state`" in note


def test_the_same_loss_twice():
    model = mlp()

    def twice():
        loss = model(leaf(4)).sum()
        loss.backward()  # first
        loss.backward()  # second

    t, note = failing(model, twice, "second time")
    assert only(t, "freed").line == line_marked("second")
    assert f":{line_marked('first')}" in note
