import copy

import pytest
import torch
from helpers import Fn, flat, mlp
from torch import nn

import gradtap
from gradtap import GradtapError, compare, hook, rules


def traced(model, dtype=torch.float32, keep="grads"):
    torch.manual_seed(1)
    with gradtap.trace(model, keep=keep) as t:
        model(torch.randn(16, 8).to(dtype)).float().sin().mean().backward()
    return t


@pytest.fixture
def model():
    return nn.Sequential(mlp(8), Fn(lambda m, x: m.net(x) * 2 + x, net=mlp(8)), nn.Linear(8, 8), nn.BatchNorm1d(8))


def test_a_refactoring_or_another_precision_agrees(model):
    refactored = copy.deepcopy(model)
    refactored[1].function = lambda m, x: x + (y := m.net(x)) + y
    assert compare(traced(model), traced(refactored, keep="stats")).first is None
    assert compare(traced(model), traced(refactored.double(), torch.float64)).first is None
    assert "agree" in str(compare(traced(model), traced(refactored.float())))


def test_the_tolerance_follows_the_dtype(model):
    for dtype, expected in [(torch.float32, "0.2"), (torch.bfloat16, None)]:
        plain = traced(model.to(dtype), dtype)
        with hook(model, "0.2", grad_input=rules.scale(1.01)):
            assert compare(plain, traced(model, dtype)).first == expected


def test_a_permuted_gradient_differs_in_saved_traces(model, tmp_path, invoke):
    traced(model).save(tmp_path / "a.json")
    with hook(model, "1.net.1", grad_input=lambda call: call.grad_input.flip(0)):
        traced(model).save(tmp_path / "b.json")
    assert compare(gradtap.load(tmp_path / "a.json"), gradtap.load(tmp_path / "b.json")).first == "1.net.1"
    assert "They first part in 1.net.1" in flat(invoke("diff", "a.json", "b.json").out)


def test_a_difference_in_a_parents_own_code_is_the_parents(model):
    other = copy.deepcopy(model)
    other[1].function = lambda m, x: (y := m.net(x)) + y.detach() + x
    assert compare(traced(model), traced(other)).first == "1"


def test_a_changed_forward_is_found_by_its_ops_and_lone_calls_are_listed(model):
    other = copy.deepcopy(model)
    other[0][1] = nn.ReLU()
    other.append(nn.Identity())
    result = compare(traced(model), traced(other))
    assert result.first == "0.1"
    assert "tanh against relu" in flat(result)
    assert "Only in B: 4" in flat(result)


def test_bad_input(model):
    with pytest.raises(GradtapError, match="two traces or two runs"):
        compare(traced(model), "b.json")


def test_parameter_gradients_that_no_call_shows():
    attend = Fn(lambda m, x: m.a(x, x, x)[0] @ m.p[0], a=nn.MultiheadAttention(8, 2))
    attend.p = nn.ParameterList([torch.randn(8, 8)])
    model = nn.Sequential(nn.Linear(8, 8), attend)
    before = traced(model)
    assert compare(before, traced(model)).first is None  # although `.grad` has doubled
    for parameter, where in ((model[0].weight, "0"), (attend.p[0], "1")):
        with parameter.register_hook(lambda grad: grad * 2):
            assert compare(before, traced(model)).first == where
    attend.a.out_proj.weight.requires_grad_(False)
    comparison = compare(before, traced(model))
    assert comparison.first == "1.a"
    assert "1.a.out_proj.weight" in flat(str(comparison))
