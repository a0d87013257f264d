"""`call.vjp()` in a hook."""

import copy

import pytest
import torch
from helpers import Fn, leaf
from torch import nn
from twin import outcome

import gradtap
from gradtap import GradtapError, hook, rules


def test_vjp_gives_the_ordinary_backward_with_the_forwards_dropout_and_no_second_update_of_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    found = {}

    def compare(call):
        found.update(call.vjp())
        torch.testing.assert_close(found["input"], call.grad_input)
        return call.vjp(2 * call.grad_output)["input"]

    x = leaf(8, 4)
    with hook(model, "", grad_input=compare), hook(model, "1", grad_input=rules.scale(3)):
        model(x).square().sum().backward()
    torch.testing.assert_close(found["0.weight"], model[0].weight.grad)
    torch.testing.assert_close(x.grad, 2 * found["input"])
    assert model[1].num_batches_tracked == 1


def step(model):
    x = leaf(3, 4)
    model(x * 1).square().sum().backward()
    return x.grad


def by_vjp(call):
    found = call.vjp()
    return {key: found[key] for key in call.grad_inputs}


def test_one_tensor_under_several_names():
    model = Fn(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(4, 2))
    plain = outcome(copy.deepcopy(model), step)
    with hook(model, "attention", grad_input=by_vjp):
        torch.testing.assert_close(outcome(model, step), plain)


class Cache:
    def __init__(self):
        self.layers = [[]]


class Attend(nn.Module):
    """With each key twice, it gives the same output and half the gradient."""

    def forward(self, x, cache):
        cache.layers[0].append(x * 2)
        keys = torch.cat(cache.layers[0])
        return (x @ keys.T).softmax(1) @ keys


def counting(m, x):
    m.calls += 1
    return x * m.calls


@pytest.mark.parametrize(
    ("inner", "forward", "reason"),
    [
        (lambda: Fn(counting, calls=0), lambda m, x: m.inner(x), "came out different"),
        (Attend, lambda m, x: m.inner(x, Cache()), "argument 'cache'"),
        (lambda: Fn(lambda m, x: Attend()(x, m.cache), cache=Cache()), lambda m, x: m.inner(x), "earlier run"),
    ],
)
@pytest.mark.parametrize("custom", [False, True])
def test_state_that_cant_be_put_back_raises(inner, forward, reason, custom):
    model = Fn(forward, inner=gradtap.custom_backward(inner(), by_vjp) if custom else inner())
    with (
        pytest.raises(GradtapError, match=reason),
        hook(model, "inner", grad_input=rules.scale(1) if custom else by_vjp),
    ):
        step(model)


def test_the_second_run_leaves_attributes_and_lists_as_they_were():
    class Logging(nn.Module):
        calls = 0

        def forward(self, x, log):
            self.calls += 1
            self.last = x.sin()
            log.append(self.last)
            return x.cos()

    model, log, x = Logging(), [], leaf(3)
    with hook(model, "", grad_input=lambda call: call.vjp()[next(iter(call.inputs))] * len(call.inputs)):
        model(x, log).sum().backward()
    torch.testing.assert_close(x.grad, -x.sin())
    assert (model.calls, len(log)) == (1, 1)
    assert model.last is log[0]


@pytest.mark.parametrize("where", ["", "0"])
def test_lazy_modules(where):
    def run(model):
        return [step(model), step(model), model[1].running_mean]

    def build():
        return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh())

    torch.manual_seed(0)
    plain, model = run(build()), build()
    torch.manual_seed(0)
    with hook(model, where, grad_input=by_vjp):
        torch.testing.assert_close(run(model), plain)


def test_a_forward_that_writes_its_own_parameter():
    def run(model):
        loss = (model(torch.tensor([0, 1])) * model(torch.tensor([1, 2]))).sum()
        loss.backward()
        return loss

    model = nn.Embedding(3, 4, max_norm=1)
    plain = outcome(copy.deepcopy(model), run)
    with hook(model, "", grad_params=lambda call: call.vjp()):
        torch.testing.assert_close(outcome(model, run), plain)
