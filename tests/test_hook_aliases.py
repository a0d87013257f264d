"""Hooks on calls whose tensors share memory, or carry more than values."""

import contextlib
import copy

import pytest
import torch
from helpers import Fn, leaf
from hooked import grad_of
from torch import nn
from twin import outcome

from gradtap import GradtapError, hook, rules


def test_a_hook_on_a_call_that_returns_its_input_acts_on_the_returned_tensor_only():
    model = Fn(lambda m, h: 2 * m.same(h) + 3 * h, same=nn.Identity())
    with hook(model, "same", grad_output=rules.scale(10)):
        assert grad_of(model, 1.0) == [23]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, h: m.same(h).relu_() + h,
        lambda m, h: m.relu(h) + h,
        lambda m, h: (m.same(h)[:1].mul_(3), h * h)[1],
        lambda m, h: (m.data(h), h * 2)[1] + m.data(h),
        lambda m, h: (m.append(items := [h]), items[0] * items[1] * (items[0] is h))[1],
    ],
)
def test_aliases_stay_aliases(forward):
    data = Fn(lambda m, h: (h.data.clamp_(max=1), h * 1)[1])
    append = Fn(lambda m, items: items.append(items[0] * 2))
    model = Fn(forward, same=nn.Identity(), relu=nn.ReLU(inplace=True), data=data, append=append)
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    expected = (model(x * 1), grad_of(model, -1.0, 2.0))
    with hook(model, "*", grad_input=lambda call: None):
        assert torch.equal(model(x * 1), expected[0])
        assert grad_of(model, -1.0, 2.0) == expected[1]


def test_what_aliases_make_impossible_is_refused():
    def rewritten_under(m, h):
        same = m.same(h)
        h.mul_(2)
        return same

    def keeps(m, h):
        m.kept = h * 2
        return m.kept

    for model in (
        Fn(rewritten_under, same=nn.Identity()),
        Fn(lambda m, h: m.keeps(h).mul_(3) + m.keeps.kept, keeps=Fn(keeps)),
        Fn(lambda m, h: m.both((h, h[:1])), both=Fn(lambda m, pair: pair[0].mul_(2) + pair[1])),
    ):
        with pytest.raises(GradtapError, match="can't"), hook(model, "*", grad_output=lambda call: None):
            grad_of(model, 1.0)


def test_a_parameter_reached_by_a_private_reference_is_refused():
    model = Fn(lambda m, x: x * m.kept[0])
    model.w = nn.Parameter(torch.ones(()))
    model.kept = [model.w]
    with pytest.raises(GradtapError, match="reference of its own"), hook(model, "", grad_params=rules.stop()):
        grad_of(model, 1.0)


def late_write(first, second, close=lambda: None):
    """Two outermost forwards, and only then a write to what the first returned."""
    x = torch.tensor([[[-1.0, 2.0]]], requires_grad=True)
    h = x * 1
    y = first(h)
    z = second(x)
    close()
    y.mul_(3)
    return x, (h * h).sum() + y.sum() + z.sum()


@pytest.mark.parametrize("first", [nn.Identity(), nn.Flatten(), nn.Sequential(nn.Flatten(), nn.Identity())])
def test_an_alias_lasts_beyond_its_forward(first):
    model = nn.ModuleDict({"first": first, "second": nn.Tanh()})
    x, plain = late_write(first, model.second)
    expected = torch.autograd.grad(plain, x)
    with hook(model, "**", grad_output=lambda call: None):
        x, loss = late_write(first, model.second)
        assert loss == plain
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    x, loss = late_write(first, model.second, hook(model, "**", grad_output=lambda call: None).close)
    assert loss == plain
    with pytest.raises(GradtapError, match="after the hook was closed"):
        loss.backward()


def test_an_alias_through_hooks_inside_one_another():
    model = Fn(
        lambda m, h: m.inner(h).mul_(3) + h * h, inner=nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity()))
    )
    plain = grad_of(model, 1.0, 2.0)
    with hook(model, "**", grad_input=lambda call: None):
        assert grad_of(model, 1.0, 2.0) == plain


def test_an_alias_of_a_tensor_that_is_gone_costs_and_refuses_nothing():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Flatten()), leaf(2, 3, 4)
    expected = torch.autograd.grad(model(x).relu_().sum(), x)
    with hook(model, "1", grad_output=lambda call: None):
        y = model(x)
        assert not torch.overrides.has_torch_function((y,))
    torch.testing.assert_close(torch.autograd.grad(y.relu_().sum(), x), expected)


def binary(m, x):
    """BinaryConnect, as it is commonly written."""
    if not hasattr(m.weight, "real_values"):
        m.weight.real_values = m.weight.data.clone()
    m.weight.data = m.weight.real_values.sign() * m.weight.gain
    x.data = x.data.round()
    y = x * x.step @ m.weight
    y.step = x.step * 2
    return y


def test_attributes_and_assignments_to_data_pass_the_gates():
    def run(hooked):
        torch.manual_seed(0)
        model, x = Fn(binary, weight=nn.Parameter(torch.randn(4, 4))), leaf(4)
        h = x.exp()
        model.weight.gain, h.step = 2, 3
        sides = dict.fromkeys(("grad_input", "grad_params"), lambda call: None)
        with hook(model, "", **sides) if hooked else contextlib.nullcontext():
            y = model(h)
            (y * y.step).sum().backward()
        return [y, h, x.grad, model.weight, model.weight.grad, model.weight.real_values]

    torch.testing.assert_close(run(True), run(False))


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def test_tuple_subclasses_keep_their_kind():
    def forward(m, x):
        packed, _ = m.rnn(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))
        pair = m.swap(Pair(nn.utils.rnn.pad_packed_sequence(packed)[0], x))
        assert type(pair) is Pair
        return pair[0] + pair[1]

    def step(model):
        model(x := leaf(3, 2, 4)).square().sum().backward()
        return x.grad

    model = Fn(forward, rnn=nn.GRU(4, 4), swap=Fn(lambda m, pair: Pair(pair[1] * 2, pair[0] * 3)))
    plain = outcome(copy.deepcopy(model), step)
    with hook(model, "*", grad_input=lambda call: {key: call.vjp()[key] for key in call.grad_inputs}):
        torch.testing.assert_close(outcome(model, step), plain)
