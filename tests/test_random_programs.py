import copy

import programs
import pytest
import torch
from hypothesis import event, given
from twin import Twin, assert_matches, assert_same_bits, outcome

import gradtap


@given(programs.specs())
def test_tracing_changes_no_bit_and_every_call_matches_the_twin(spec):
    torch.manual_seed(0)
    model = programs.Program(spec)
    twin = Twin(model)
    try:
        plain = outcome(copy.deepcopy(model), programs.step)
    except RuntimeError:
        event("plain autograd refuses it")
        with pytest.raises(RuntimeError), gradtap.trace(model):
            outcome(model, programs.step)
        return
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
        event("aliased write")
        return
    event("compared")
    assert_matches(t, twin, rtol=1e-9, floor=1e-12)
    assert str(t)
    assert t.explain("")
