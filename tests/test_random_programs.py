import collections
import contextlib
import copy

import programs
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from twin import Twin, assert_matches, assert_same_bits, assert_same_gradient, mapped, outcome

import gradtap


def assert_share(verdicts, verdict, *, at_least=0.0, at_most=1.0):
    """An example that is not compared passes too, so a test must also check that enough of them were."""
    if settings().max_examples < 120:  # the bounds leave too little room for chance in a shorter run
        return
    share = verdicts.count(verdict) / len(verdicts)
    assert at_least <= share <= at_most, f"{share:.0%} were {verdict}: {collections.Counter(verdicts)}"


def test_tracing_changes_no_bit_and_every_call_matches_the_twin():
    verdicts = []

    @seed(0)
    @given(programs.specs())
    def check(spec):
        verdicts.append(check_trace(spec))

    check()
    assert_share(verdicts, "compared", at_least=0.4)  # 50 to 55 %, by the seed


def check_trace(spec):
    torch.manual_seed(0)
    model = programs.Program(spec)
    twin = Twin(model)
    programs.WRITTEN_PAIRS.clear()
    try:
        plain = outcome(copy.deepcopy(model), programs.step)
    except RuntimeError:
        with pytest.raises(RuntimeError), gradtap.trace(model):
            outcome(model, programs.step)
        return "invalid in plain autograd"
    with gradtap.trace(model) as t:
        traced = outcome(model, programs.step)
    assert_same_bits(traced, plain)
    try:
        with twin:
            reference = outcome(twin.model, programs.step)
    except RuntimeError:
        reference = None
    # Where a write is seen through another alias, the twin computes something else and is no reference.
    if reference is None or not torch.allclose(reference[0], plain[0], rtol=1e-12, atol=1e-12):
        return "aliased write"
    if programs.WRITTEN_PAIRS:  # which of the two names a share goes to is then a convention
        return "aliased write"
    assert_matches(t, twin, rtol=1e-9, floor=1e-12)
    assert str(t)
    assert t.explain("")
    return "compared"


def bend(grad, value):
    """A rewrite that is not linear, and that needs the forward value."""
    return grad * value.tanh() + 0.1 * grad.abs()


class Bend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.value = x.detach().clone()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return bend(grad, ctx.value)


def rewrite_by_hand(module, sides):
    def each_once(value, side):
        done = {}
        change = Bend.apply if side in sides else torch.clone
        return mapped(value, lambda t: done.setdefault(id(t), (t, change(t)))[1])

    def enter(module, args, kwargs):
        module.real = dict(module._parameters)
        module._parameters.update(each_once(module.real, "grad_params"))
        return each_once((args, kwargs), "grad_input")

    def exit(module, args, result):
        module._parameters.update(module.real)
        return each_once(result, "grad_output")

    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(exit)


def bent(grads, values):
    return {key: bend(grad, values[key].detach()) for key, grad in grads.items() if grad is not None}


HOOKS = {
    "grad_output": lambda call: bent(call.grad_outputs, call.outputs),
    "grad_input": lambda call: bent(call.grad_inputs, call.inputs),
    "grad_params": lambda call: bent(call.grad_params, dict(call.module.named_parameters())),
}


@pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")
def test_random_rewrites_match_a_twin_with_plain_functions():
    verdicts = []

    @seed(0)
    @given(programs.specs(), st.data())
    def check(spec, data):
        verdicts.append(check_rewrites(spec, data))

    check()
    assert_share(verdicts, "refused", at_most=0.08)  # about 3 %
    assert_share(verdicts, "compared", at_least=0.68)  # about 78 %


def check_rewrites(spec, data):
    torch.manual_seed(0)
    model = programs.Program(spec)
    try:
        plain = outcome(copy.deepcopy(model), programs.step)
    except RuntimeError:
        return "invalid in plain autograd"
    ran = set()
    probe = copy.deepcopy(model)
    for name, module in probe.named_modules():
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    outcome(probe, programs.step)
    sides = st.sets(st.sampled_from(sorted(HOOKS)), min_size=1)
    chosen = data.draw(st.dictionaries(st.sampled_from(sorted(ran)), sides, min_size=1, max_size=4))

    def hooked(functions):
        other = copy.deepcopy(model)
        with contextlib.ExitStack() as stack:
            for name, sides in chosen.items():
                stack.enter_context(gradtap.hook(other, name, **{side: functions[side] for side in sides}))
            return outcome(other, programs.step)

    def assert_close(got, expected):
        for position, (a, b) in enumerate(zip(got, expected, strict=True)):
            assert_same_gradient(a, b, f"result {position}", rtol=1e-9, floor=1e-12)

    try:
        watched, rewritten = hooked(dict.fromkeys(HOOKS, lambda call: None)), hooked(HOOKS)
    except gradtap.GradtapError:
        return "refused"
    assert_close(watched, plain)  # also with aliased writes, a hook that only watches changes nothing
    assert rewritten[0][0] == plain[0][0]
    twin = copy.deepcopy(model)
    for name, sides in chosen.items():
        rewrite_by_hand(twin.get_submodule(name), sides)
    reference = outcome(twin, programs.step)
    if not torch.allclose(reference[0][0], plain[0][0], rtol=1e-12, atol=1e-12):
        return "aliased write"
    assert_close(rewritten, reference)
    return "compared"


class First(torch.nn.Module):
    def forward(self, used, unused):
        return 2 * used


@pytest.mark.xfail(raises=RuntimeError, strict=True, reason="the hook makes the backward visit the unused input's ops")
def test_a_hook_leaves_the_history_of_an_unused_input_alone():
    """Plain autograd never reaches the tanh, so it does not mind that its saved result was written."""
    model = First()
    x = torch.ones(3, requires_grad=True)
    model(x, x.tanh().add_(1)).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    with gradtap.hook(model, "", grad_input=lambda call: None):
        model(x, x.tanh().add_(1)).sum().backward()
    assert x.grad.tolist() == [4, 4, 4]
