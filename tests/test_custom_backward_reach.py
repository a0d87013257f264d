"""Custom backwards on forwards that do more than return new tensors."""

import copy

import numpy as np
import pytest
import torch
from helpers import Fn, leaf
from torch import nn
from torch.nn.utils import prune
from twin import outcome

from gradtap import GradtapError, custom_backward, hook, rules


def by_vjp(call):
    return call.vjp()


def by_nested_backward(call):
    call.module(call.input).backward(call.grad_output)


def step(model):
    x = leaf(8, 4)
    model(model(x * 1)).square().sum().backward()
    return x.grad


class Keeping(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.fc, self.keep = nn.Linear(4, 4), keep

    def forward(self, x, items):
        y = self.fc(x)
        self.aux = self.keep(self, x, y)
        items.append(self.aux)
        return y


def without_grad(m, x, y):
    with torch.no_grad():
        return y.mean()


def kept_step(model, use):
    x, items = leaf(3, 4), [torch.ones(())] * (use == "list")
    loss = model(x, items).square().sum()
    assert items[-1] is model.aux
    (loss + model.aux.sum() if use else loss).backward()
    return x.grad


CARRYING = [lambda m, x, y: y.square().mean(), lambda m, x, y: y, lambda m, x, y: x[0], lambda m, x, y: m.fc.weight.T]
CONSTANT = [lambda m, x, y: y.detach(), lambda m, x, y: (y > 0).to(y), lambda m, x, y: torch.ones_like(y), without_grad]


@pytest.mark.parametrize("use", ["attribute", "list"])
@pytest.mark.parametrize("keep", CARRYING)
def test_a_gradient_by_a_side_exit_is_refused(keep, use):
    with pytest.raises(GradtapError, match="kept and did not return"):
        kept_step(custom_backward(Keeping(keep), by_vjp), use)


@pytest.mark.parametrize(("keep", "use"), [*((k, None) for k in CARRYING), *((k, "list") for k in CONSTANT)])
def test_what_is_kept_and_gets_no_gradient_is_harmless(keep, use):
    def run(model):
        return kept_step(model, use) + kept_step(model, use)

    plain = Keeping(keep)
    torch.testing.assert_close(outcome(custom_backward(copy.deepcopy(plain), by_vjp), run), outcome(plain, run))


def test_a_captured_tensor_is_seen_through_an_op_that_returns_it():
    weight = leaf(4)
    with pytest.raises(GradtapError, match="neither its arguments"):
        step(custom_backward(lambda x: x * weight.contiguous(), lambda call: call.grad_output))


def test_the_backward_may_use_what_the_forward_kept():
    def forward(m, x):
        m.slope = x.cos()
        return x.sin()

    x = leaf(3)
    sine = custom_backward(Fn(forward), lambda call: (call.input * call.module.slope).backward(call.grad_output))
    sine(x.exp()).sum().backward()
    torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())


VIEWS = [lambda x: x, lambda x: x.view_as(x), lambda x: x[1:].T]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("written", [0, 1])
def test_a_view_stays_a_view_and_a_write_to_either_end_is_refused(view, written):
    def run(function):
        torch.manual_seed(0)
        h = (leaf(4, 6) * 1)[:, ::2]
        ends = [h, function(h)]
        ends[written].mul_(3)
        return ends[0].square().sum() + ends[1].sum()

    loss = run(custom_backward(view, by_vjp))
    assert loss == run(view)
    with pytest.raises(GradtapError, match="shares its memory"):
        loss.backward()


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_tensor_that_is_gone_may_be_written(view):
    x = leaf(3, 3)
    found = [torch.autograd.grad(f(x * 2).relu_().sum(), x) for f in (view, custom_backward(view, by_vjp))]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("backward", [by_vjp, by_nested_backward])
@pytest.mark.parametrize(
    "build", [lambda: nn.LazyLinear(4), lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh())]
)
def test_lazy_modules(build, backward):
    calls, found = [], []
    for model in (build(), custom_backward(build(), lambda call: calls.append(call) or backward(call))):
        torch.manual_seed(0)
        found.append([step(model), step(model), *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*found)
    assert len(calls) == 4


def test_a_forward_that_writes_its_own_parameter():
    def run(model):
        (loss := model(torch.tensor([0, 1])).exp().sum()).backward()
        return loss

    plain = nn.Embedding(3, 4, max_norm=1)
    torch.testing.assert_close(outcome(custom_backward(copy.deepcopy(plain), by_vjp), run), outcome(plain, run))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("wrap", "backward"),
    [
        (nn.utils.weight_norm, by_vjp),
        (nn.utils.weight_norm, by_nested_backward),
        (nn.utils.spectral_norm, by_vjp),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), by_vjp),
        (nn.utils.parametrizations.spectral_norm, by_vjp),
    ],
)
def test_a_weight_computed_from_the_parameters(wrap, backward, inside):
    def build():
        torch.manual_seed(0)
        layer = wrap(nn.Linear(4, 4))
        return nn.Sequential(layer) if inside else layer

    def run(model):
        return step(model) + step(model)

    torch.testing.assert_close(outcome(custom_backward(build(), backward), run), outcome(build(), run))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_second_derivative_through_a_computed_weight():
    def build():
        torch.manual_seed(0)
        return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)

    def penalty(model):
        slopes = torch.autograd.grad(model(x := leaf(3, 4)).sin().sum(), [x, model.weight_orig], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return x.grad

    torch.testing.assert_close(outcome(custom_backward(build(), by_vjp), penalty), outcome(build(), penalty))


def test_a_function_that_calls_itself_in_its_backward():
    sine = custom_backward(torch.sin, lambda call: sine(call.input).backward(call.grad_output))
    sine(x := leaf(3)).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_such_a_function_keeps_its_second_derivative():
    def again(call):
        return torch.autograd.grad(sine(call.input), call.input, call.grad_output, create_graph=True)

    sine = custom_backward(torch.sin, again)
    flip = custom_backward(lambda x: torch.from_numpy(np.flip(x.numpy()).copy()), lambda call: flip(call.grad_output))
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: sine(flip(x)), x, check_undefined_grad=False)


def test_as_a_method():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

        def scaled(self, x):
            return x * self.gain

        def forward(self, x):
            return self.fc(self.squash(self.scaled(x)))

        squash = torch.tanh

    class Custom(Plain):
        scaled = custom_backward(
            Plain.scaled,
            lambda call: {"x": call.grad_output * call.module.gain, "gain": (call.grad_output * call.input).sum(0)},
        )
        squash = custom_backward(torch.tanh, by_vjp)

    class Whole(Plain):
        forward = custom_backward(Plain.forward, by_nested_backward)

    plain = Plain()
    for custom in (Custom(), Whole()):
        custom.load_state_dict(plain.state_dict())
        torch.testing.assert_close(outcome(custom, step), outcome(copy.deepcopy(plain), step))


def test_a_hook_around_a_custom_backward():
    plain = nn.Linear(4, 4)
    custom = custom_backward(copy.deepcopy(plain), by_vjp)
    with hook(custom, "", grad_params=rules.scale(1), grad_input=lambda call: call.vjp()["input"]):
        torch.testing.assert_close(outcome(custom, step), outcome(plain, step))
