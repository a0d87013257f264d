"""`grad_input` hooks on calls whose outputs have no path to their inputs."""

import copy

import pytest
import torch
from helpers import Fn, leaf
from hooked import Through
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import outcome

from gradtap import GradtapWarning, hook, rules


def step(model):
    x = leaf(5, 4)
    (model(x * 1) * torch.randn(5, 4)).sum().backward()
    return x.grad


@pytest.mark.parametrize("rule", [rules.straight_through(), lambda call: call.grad_output])
@pytest.mark.parametrize(
    "forward", [lambda m, x: m.table[torch.cdist(x, m.table).argmin(1)], lambda m, x: (x > 0).float() * m.table[0]]
)
def test_an_output_with_a_graph_only_to_a_parameter(forward, rule):
    model = Fn(forward, table=nn.Parameter(torch.randn(6, 4)))
    twin = Fn(lambda m, x: Through.apply(x, forward(m, x)), table=copy.deepcopy(model.table))
    with hook(model, "", grad_input=rule):
        torch.testing.assert_close(outcome(model, step), outcome(twin, step))


def test_a_step_beside_outputs_that_keep_what_they_have():
    def three(m, x):
        return (x > 0).float(), x.square().mean(), x.detach().std()

    def use(mask, aux, spread):
        return mask * float(spread.numpy()) + aux

    model = Fn(lambda m, x: use(*m.inner(x)), inner=Fn(three))
    twin = Fn(lambda m, x: use(Through.apply(x, three(m, x)[0]), *three(m, x)[1:]))
    with hook(model, "inner", grad_input=lambda call: call.grad_outputs["output.0"] + call.grad_input):
        torch.testing.assert_close(outcome(model, step), outcome(twin, step))


@pytest.mark.parametrize("where", [torch.gt, "sign"])
def test_an_output_that_cant_have_a_graph_warns(where):
    model = Fn(lambda m, x: m.sign(x) * x, sign=Fn(lambda m, x: x > 0))
    with pytest.warns(GradtapWarning, match="boolean"), hook(model, where, grad_input=rules.straight_through()):
        step(model)


class Rotary(nn.Module):
    """It reads its input for the shape only, as Llama's does."""

    @torch.no_grad()
    def forward(self, x):
        return torch.arange(x.numel()).view_as(x).cos()


def layers(m, x):
    angles = m.rotary(x)
    assert angles.numpy().any()
    for _ in range(2):
        x = checkpoint(lambda h: m.fc(h) * angles, x, use_reentrant=True)
    return x


@pytest.mark.parametrize(
    ("where", "function"),
    [
        *((where, lambda call: None) for where in ("**", "*", nn.Module, lambda name, module: True)),
        *((["rotary", "fc"], rule) for rule in (rules.scale(1), rules.reverse(-1), rules.clip(norm=1e9))),
    ],
)
def test_no_graph_is_supplied_unless_a_function_is_aimed_at_the_call(where, function):
    model = Fn(layers, rotary=Rotary(), fc=nn.Linear(4, 4))
    plain = outcome(copy.deepcopy(model), step)
    with hook(model, where, grad_input=function):
        torch.testing.assert_close(outcome(model, step), plain)


@pytest.mark.parametrize("where", ["0", "*", Rotary, lambda name, module: isinstance(module, Rotary)])
def test_a_selector_of_one_kind_of_module_is_aimed(where):
    model = nn.Sequential(Rotary())
    with hook(model, where, grad_input=lambda call: call.grad_output):
        torch.testing.assert_close(outcome(model, step), outcome(Fn(lambda m, x: x), step))
