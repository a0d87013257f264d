"""`call.loss_scale` against the ratio of the gradient to that of the same loss with no scaler."""

import gc

import pytest
import torch
from helpers import leaf

import gradtap
from gradtap import GradtapError


def probed():
    seen = []
    x = leaf(3)
    return x, gradtap.tap(x, grad=lambda call: seen.append(call.loss_scale)).exp(), seen


class Plugin:
    def __init__(self, scaler):
        self.scaler = scaler

    def prepare(self, loss):
        return self.scaler.scale(loss)

    def backward(self, loss):
        loss.backward()


def backward(loss):
    loss.backward()


def halved(y):
    return y.sum() * 0.5


def in_two_statements(scaler, y):
    loss = y.sum()
    if scaler is not None:
        loss = scaler.scale(loss)
    loss = loss / 4
    loss.backward()


def unscaled_after_a_scaled_one(scaler, y):
    loss = scaler.scale(leaf())
    loss.backward()
    loss = halved(y)
    loss.backward()


def by_an_alias(scaler, y):
    scale = scaler.scale
    scale(y.sum()).backward()


STEPS = {
    "plain": lambda s, y: s.scale(y.sum()).backward(),
    "two parts": lambda s, y: (s.scale(y[0]) + s.scale(y[1:].sum())).backward(),
    "summed after": lambda s, y: s.scale(y).sum().backward(),
    "a list": lambda s, y: torch.autograd.backward(s.scale([y[0], y[1:].sum()])),
    "halved after": lambda s, y: (s.scale(y.sum()) * 0.5).backward(),
    "retained": lambda s, y: Plugin(s).prepare(y.sum()).backward(retain_graph=True),
    "by a helper": lambda s, y: backward(s.scale(y.sum())),
    "by a plugin": lambda s, y: (plugin := Plugin(s)).backward(plugin.prepare(y.sum())),
    "two statements": in_two_statements,
    "an alias": by_an_alias,
    "unscaled": lambda s, y: (y.sum() * 0.5).backward(),
    "unscaled, by a tensor": lambda s, y: (y * torch.ones(3)).sum().backward(),
    "unscaled, retained": lambda s, y: halved(y).backward(retain_graph=True),
    "unscaled, beside a scaled one": unscaled_after_a_scaled_one,
}


def used_scaler(scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    scaler.scale(torch.ones(()))
    return scaler


@pytest.mark.parametrize("name", STEPS)
def test_it_is_the_factor_that_the_gradients_carry(name):
    bystander, found = used_scaler(8.0), []
    for scaler in (torch.amp.GradScaler("cpu", enabled=False), used_scaler(1024.0)):
        x, y, seen = probed()
        STEPS[name](scaler, y)
        found.append(((x.grad / x.exp()).mean().item(), *seen))
    (plain, one), (scaled, factor) = found
    assert (one, factor) == (1, pytest.approx(scaled / plain))
    assert bystander.get_scale() == 8


def test_where_it_cant_be_known_it_says_so():
    scaler = used_scaler(1024.0)
    with pytest.raises(GradtapError, match="can't be told"):
        (lambda s, y: halved(y).backward())(scaler, probed()[1])
    with pytest.raises(GradtapError, match="only a part"):
        (lambda s, y: (s.scale(y[0]) + y[1]).backward())(scaler, probed()[1])


def test_the_heap_is_not_searched_at_every_step(monkeypatch):
    def steps():
        for _ in range(5):
            for name in ("plain", "unscaled", "unscaled, retained", "unscaled, beside a scaled one"):
                STEPS[name](scaler, probed()[1])
            scaler.update(512.0)

    scaler = used_scaler(1024.0)
    steps()
    for search in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, search, lambda *_: pytest.fail("searched again"))
    steps()
