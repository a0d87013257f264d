"""Hooks: their reach and their forward values."""

import copy

import pytest
import torch
from architectures import MODELS, training_step
from helpers import Fn, flat, leaf, line_marked
from hooked import grad_of, times
from torch import nn
from twin import assert_same_gradient, outcome

import gradtap
from gradtap import hook, rules


def test_a_rule_reads_the_input_of_an_in_place_relu():
    seen = []
    model = nn.Sequential(nn.ReLU(inplace=True), Fn(lambda m, x: x.add_(0)))
    model[0] = Fn(lambda m, x: m.relu(x) + 0, relu=model[0])
    with hook(model, nn.ReLU, grad_input=lambda call: seen.extend([call.input.tolist(), call.output.tolist()])):
        assert grad_of(model, -3.0, 2.0) == [0, 1]
    assert seen == [[-3, 2], [0, 2]]


def test_a_module_used_twice_has_its_own_values_each_time():
    seen = []
    model = Fn(lambda m, x: m.act(m.act(x) * 2), act=nn.ReLU())
    with hook(model, "act", grad_output=lambda call: seen.append((call.address, call.input.item()))):
        grad_of(model, 1.0)
        grad_of(model, 5.0)
    assert seen == [("act#1", 2), ("act#0", 1), ("act#1", 10), ("act#0", 5)]
    with hook(model, "act#1", grad_output=rules.scale(10)) as handle:
        assert grad_of(model, 1.0) == grad_of(model, 1.0) == [20]
    assert handle.count == 2


def test_a_new_grad_input_leaves_the_skip_path_and_the_parameters_alone():
    model = Fn(lambda m, x: m.fc(x) + 100 * x, fc=nn.Linear(1, 1, bias=False))
    nn.init.constant_(model.fc.weight, 3)
    for side, expected in [("grad_input", (106, 5)), ("grad_output", (106, 10)), ("grad_params", (103, 10))]:
        model.zero_grad()
        with hook(model, "fc", **{side: rules.scale(2)}):
            assert (*grad_of(model, 5.0), model.fc.weight.grad.item()) == expected


def test_with_tied_weights_only_this_calls_share_is_replaced():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, 3)
    with hook(model, "1", grad_params=rules.stop()):
        grad_of(model, 2.0)
    assert model[0].weight.grad == 6
    assert model[1].weight is model[0].weight


class Two(nn.Module):
    def forward(self, a, b):
        return {"sum": 5 * a + 2 * b, "first": a * 7}


def test_several_inputs_and_outputs_by_name_or_in_order():
    model, a, b = Two(), leaf(), leaf()
    fill = {"output.first": torch.tensor(10.0)}
    with hook(model, "", grad_output=lambda call: fill, grad_input=lambda call: (call.grad_inputs["a"], None)):
        model(b=b, a=a)["sum"].backward()
    assert (a.grad, b.grad) == (75, None)


def test_hooks_chain_in_the_order_added():
    model = times(1)
    for side in ("grad_input", "grad_output"):
        with hook(model, "", **{side: lambda c: getattr(c, c._side) + 1}), hook(model, "", **{side: rules.scale(10)}):
            assert grad_of(model, 1.0) == [20]


def test_hooks_bind_at_the_forward():
    model, x = times(1), leaf()
    before = model(x)
    with hook(model, "", grad_input=rules.scale(10)):
        inside = model(x)
    (before + inside + model(x)).backward()
    assert x.grad == 12
    assert not model._forward_hooks
    assert not model._forward_pre_hooks


def test_rules_stay_differentiable():
    class Ratio(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.sigmoid()
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return grad * y / x

    def penalty(model):
        x = leaf(3, 4).double()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 1)).double()
    twin = copy.deepcopy(model)
    twin[1] = Fn(lambda m, x: Ratio.apply(x))
    with hook(model, "1", grad_input=rules.ratio(eps=0)):
        torch.testing.assert_close(outcome(model, penalty), outcome(twin, penalty))


def test_a_trace_shows_each_replacement():
    def boost(call):  # here
        return call.grad_output * 200

    model = Fn(lambda m, x: gradtap.tap(m.fc(x).tanh(), "out", grad=rules.reverse()), fc=nn.Linear(2, 2))
    with (
        hook(model, "fc", grad_output=boost),
        gradtap.trace(model) as t,
        hook(model, torch.tanh, grad_input=rules.scale(2)),
    ):
        model(leaf(2)).sum().backward()
    (change,) = t["fc"].replaced
    assert (change.side, change.hook, change.line) == ("grad_output", "boost", line_marked("here"))
    assert torch.equal(change.after, change.before * 200)
    assert torch.equal(t["fc"].grad_output, change.after)
    assert t.taps["out"].grad.tolist() == [-1, -1]
    assert [change.key for change in t[""].replaced] == ["/tanh.input"]
    assert all(f"hook {name}" in flat(t.explain("")) for name in ("boost", "scale(2)", "reverse(1)"))
    assert "fc *" in str(t)


def test_a_tap_with_a_rule_rewrites_only_what_comes_back_through_it():
    x = leaf(2)
    tapped = gradtap.tap(x, grad=lambda call: call.grad_output * 10)
    (tapped.mul_(2) + x).sum().backward()
    assert x.grad.tolist() == [21, 21]


@pytest.mark.parametrize("name", MODELS)
def test_scaling_down_and_up_again_at_every_call_of_a_real_model(name):
    build, batch = MODELS[name]
    model = build().train()
    plain = outcome(copy.deepcopy(model), training_step(batch))
    back = {"grad_input": rules.scale(0.5), "grad_params": rules.scale(0.5)}
    leaves = lambda name, module: not list(module.children()) and name != "shared"  # noqa: E731
    with hook(model, "**", grad_input=lambda call: None), hook(model, leaves, grad_output=rules.scale(2), **back):
        hooked = outcome(model, training_step(batch))
    assert hooked[0] == plain[0]
    for got, expected in zip(hooked[2:], plain[2:], strict=True):
        assert_same_gradient(got, expected, name, rtol=1e-4, floor=1e-6)
