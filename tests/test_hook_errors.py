"""Hooks that go wrong, and what is left afterwards."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, leaf, line_marked, mlp
from hooked import grad_of, times
from torch import nn

from gradtap import GradtapError, GradtapWarning, hook, rules


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.ones(1), r"expected shape \(2,\).*got shape \(1,\)"),
        (torch.ones(2).double(), "torch.float32.*got.*torch.float64"),
        (torch.ones(2, device="meta"), "on cpu; got.*on meta"),
        ({"y": torch.ones(2)}, "got the name 'y', expected some of 'x'"),
        ((None, None), "got 2 entries, expected 1"),
        (3.0, "got a float"),
    ],
)
def test_a_wrong_result_names_the_call_the_function_and_both_forms(returned, message):
    def wrong(call):  # here
        return returned

    model = Fn(lambda m, x: m.inner(x), inner=times(2))
    with pytest.raises(GradtapError, match=message) as error, hook(model, "inner", grad_input=wrong):
        grad_of(model, 1.0, 2.0)
    assert f"wrong ({__file__}:{line_marked('here')}) on 'inner'" in str(error.value)


def test_an_exception_keeps_its_type_and_the_next_step_works():
    divisors = [1, 0]
    model = times(2)
    with hook(model, "", grad_input=lambda call: call.grad_input * (1 / divisors.pop())):
        with pytest.raises(ZeroDivisionError) as error:
            grad_of(model, 1.0)
        assert grad_of(model, 1.0) == [2]
    assert "grad_input hook of ''" in error.value.__notes__[0]


def test_a_forward_that_raises_leaves_the_model_whole():
    model = nn.Linear(3, 1)
    with hook(model, "", grad_params=rules.scale(2)):
        with pytest.raises(RuntimeError, match="shapes"):
            grad_of(model, 1.0)
        assert isinstance(model.weight, nn.Parameter)
        grad_of(model, 1.0, 1.0, 1.0)
    assert model.bias.grad == 2


def test_an_in_place_edit_reaches_no_other_branch():
    def vandal(call):
        call.input.zero_()
        call.output.zero_()
        return call.grad_output.mul_(10)

    model = Fn(lambda m, x: m.exp(x) + x * x, exp=Fn(lambda m, x: x.exp()))
    with hook(model, "exp", grad_output=vandal):
        assert grad_of(model, 1.0) == pytest.approx([10 * torch.e + 2])
    with (
        pytest.warns(GradtapWarning, match="returned None"),
        hook(model, "exp", grad_output=lambda c: vandal(c) and None),
    ):
        assert grad_of(model, 1.0) == pytest.approx([torch.e + 2])


def test_what_is_not_at_hand_raises():
    model = times(2)
    with pytest.raises(GradtapError, match="save=False"), hook(model, "", grad_input=lambda c: c.input, save=False):
        grad_of(model, 1.0)
    with pytest.raises(GradtapError, match="not computed"), hook(model, "", grad_output=lambda c: c.grad_input):
        grad_of(model, 1.0)
    for options in ({}, {"grad_input": 3}, {"grad_input": rules.stop}, {"grad_output": rules.guided()}):
        with pytest.raises(GradtapError):
            hook(model, "", **options)


def test_a_copy_of_a_hooked_model_is_clean():
    model, buffer = mlp(), io.BytesIO()
    with hook(model, "**", grad_output=rules.stop()):
        torch.save(model, buffer)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert not any(m._forward_hooks or m._forward_pre_hooks_with_kwargs for m in other.modules())
            assert any(grad_of(other, 1.0, 2.0, 3.0, 4.0))
        assert not any(grad_of(model, 1.0, 2.0, 3.0, 4.0))
    assert b"gradtap" not in buffer.getvalue()


def test_a_thousand_steps_leave_nothing_with_the_collector_off():
    model, kept = mlp(), []

    def rule(call):
        kept.append(weakref.ref(call._scene.arguments["input"].untyped_storage()))
        return call.grad_input * call.output.mean()

    def steps(count):
        for _ in range(count):
            loss = model(leaf(2, 4)).sum()
            loss.backward()
        return loss

    gc.collect()
    gc.disable()
    try:
        with hook(model, "1", grad_input=rule), hook(model, ["0", F.linear], grad_output=rules.clip(norm=1)):
            steps(10)
            kept.clear()
            before = len(gc.get_objects())
            loss = steps(1000)
            assert not any(reference() for reference in kept)
            del loss, kept[:]
            model(leaf(2, 4))
            assert len(gc.get_objects()) - before < 100
    finally:
        gc.enable()
