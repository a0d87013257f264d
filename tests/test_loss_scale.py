"""The loss scale, against the ratio of the gradient to that of the same loss with no scaler."""

import functools
import gc

import pytest
import torch
from forks import forked
from helpers import flat, leaf, mlp, row
from torch.utils.checkpoint import checkpoint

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
    "by a helper, halved": lambda s, y: backward(halved(s.scale(y))),
    "a generator": lambda s, y: torch.autograd.backward(list(s.scale(part for part in y))),
    "cast after": lambda s, y: s.scale(y.sum()).double().nan_to_num().backward(),
    "unscaled, by a helper": lambda s, y: halved(y).backward(),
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


def test_where_there_is_no_one_scale_it_says_so():
    scaler = used_scaler(1024.0)
    with pytest.raises(GradtapError, match="only a part"):
        (lambda s, y: (s.scale(y[0]) + y[1]).backward())(scaler, probed()[1])
    with pytest.raises(GradtapError, match="different scales"):
        (lambda s, y: (s.scale(y[0]) + used_scaler(8.0).scale(y[1])).backward())(scaler, probed()[1])
    with gradtap.trace() as t:
        y = leaf(2).exp()
        (scaler.scale(y[0]) + y[1]).backward()
    assert "only a part" in flat(t)


class Slotted:
    __slots__ = ("scaler",)

    def __call__(self, loss):
        return self.scaler.scale(loss)


def in_slots(scaler):
    held = Slotted()
    held.scaler = scaler
    return held


HOLDERS = {
    "a dict": lambda scaler: lambda loss, parts={"scaler": scaler}: parts["scaler"].scale(loss),
    "a closure": lambda scaler: lambda loss: scaler.scale(loss),
    "slots": in_slots,
    "a bound method": lambda scaler: scaler.scale,
    "a partial": lambda scaler: functools.partial(scaler.scale),
    "compiled code": lambda scaler: torch.compile(lambda loss: scaler.scale(loss + 0), backend="aot_eager"),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_trace_hook_and_watch_agree_however_the_scaler_is_held(holder, frozen, tmp_path):
    model, x = mlp(), torch.randn(8, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0), used_scaler(1024.0)
    scale, hooked = HOLDERS[holder](scaler), []
    (true,) = torch.autograd.grad(loss := model(x).square().mean(), model[0].weight)

    def step():
        scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    try:
        if frozen:
            gc.freeze()
        with gradtap.trace(model) as t:
            step()
        with gradtap.hook(model, "0", grad_output=lambda call: hooked.append(call.loss_scale)):
            step()
        with gradtap.watch(model, tmp_path):
            step()
    finally:
        gc.unfreeze()
    run = gradtap.load(tmp_path)
    assert [t["0"].loss_scale, *hooked] == [1024, 1024]
    assert [row(result, "0.weight", "param_grad")["norm"] for result in (t, run)] == pytest.approx(
        [true.norm().item()] * 2
    )
    assert row(run, "", "loss")["mean"] == pytest.approx(loss.item())


def test_a_method_that_was_bound_before_gradtap_was_first_used():
    code = """
import torch
scale = torch.amp.GradScaler("cpu", init_scale=1024.0).scale
import gradtap
x = torch.ones(1, requires_grad=True)
scale(gradtap.tap(x, grad=gradtap.rules.clip(value=10)).sum() * 2).backward()
print(x.grad.item() / 1024)
"""
    assert forked("-c", code).stdout == "2.0\n"


def test_a_hook_that_is_closed_still_knows_it():
    model, seen = mlp(), []
    with gradtap.hook(model, "0", grad_output=lambda call: seen.append(call.loss_scale)):
        loss = checkpoint(model, leaf(2, 4), use_reentrant=True).sum()
    used_scaler(64.0).scale(loss).backward()
    assert seen == [64]
