import pytest
import torch
from helpers import Fn, leaf
from torch import nn

import gradtap
from gradtap import GradtapError, hook, rules


def through(rule, seed, scaler=None):
    x = leaf(len(seed))
    loss = (gradtap.tap(x, grad=rule) * torch.tensor(seed)).sum()
    (scaler.scale(loss) if scaler else loss).backward()
    return x.grad / (scaler.get_scale() if scaler else 1)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.scale(2), [6, -8]),
        (rules.reverse(), [-3, 4]),
        (rules.reverse(torch.tensor(0.5)), [-1.5, 2]),
        (rules.stop(), [0, 0]),
        (rules.clip(value=3.5), [3, -3.5]),
        (rules.clip(norm=1), [0.6, -0.8]),
        (rules.clip(norm=10), [3, -4]),
        (rules.guided(), [3, 0]),
    ],
    ids=repr,
)
def test_values_in_true_units(rule, expected, scaled):
    assert through(rule, [3.0, -4.0], torch.amp.GradScaler("cpu") if scaled else None).tolist() == pytest.approx(
        expected
    )


def test_noise_in_true_units():
    assert through(rules.noise(0.1), [0.0] * 10_000, torch.amp.GradScaler("cpu")).std() == pytest.approx(0.1, rel=0.05)


def test_the_norm_is_joint_and_survives_huge_gradients():
    model = nn.Linear(1, 1)
    with hook(model, "", grad_params=rules.clip(norm=5)):
        (model(torch.tensor([0.75])) * 1e30).sum().backward()
    assert (model.weight.grad.item(), model.bias.grad.item()) == pytest.approx((3, 4))


def test_straight_through_supplies_a_graph():
    model, x = Fn(lambda m, x: (x > 0).float()), leaf(3)
    with hook(model, "", grad_input=rules.straight_through()):
        (model(x) * torch.tensor([1.0, 2, 3])).sum().backward()
    assert x.grad.tolist() == [1, 2, 3]


def test_an_elementwise_rule_on_another_shape_says_so():
    model = nn.Linear(2, 3)
    with pytest.raises(GradtapError, match="output's shape"), hook(model, "", grad_input=rules.straight_through()):
        model(leaf(2)).sum().backward()


def test_a_rule_keeps_only_what_it_needs():
    model = nn.Tanh()
    for rule, keeps in [(rules.guided(), False), (rules.ratio(), True)]:
        with hook(model, "", grad_input=rule):
            assert (model(leaf(2)).grad_fn.memo.arguments is not None) == keeps


@pytest.mark.parametrize(
    "make", [rules.clip, lambda: rules.clip(norm=-1), lambda: rules.scale("2"), lambda: rules.noise(-1)]
)
def test_bad_arguments(make):
    with pytest.raises(GradtapError):
        make()
