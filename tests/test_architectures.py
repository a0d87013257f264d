import copy

import pytest
import torch
from architectures import MODELS, gpt2, tokens, training_step
from helpers import flat
from twin import Twin, assert_matches, check, outcome

import gradtap


@pytest.mark.parametrize("name", MODELS)
def test_every_call_matches_the_twin(name):
    build, batch = MODELS[name]
    t = check(build().train(), training_step(batch), rtol=1e-4, floor=1e-7)
    assert len(t.calls) > 25
    assert "Backward0" not in t.explain("")
    assert max(map(len, f"{t}\n{t.explain('')}".splitlines())) <= 80


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_with_checkpointing(name, reentrant):
    build, batch = MODELS[name]
    model = build().train()
    reference = copy.deepcopy(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    check(model, training_step(batch), reference=reference, rtol=1e-4, floor=1e-7)


def test_the_check_can_fail():
    model, step = gpt2(), training_step(tokens)
    twin = Twin(model)
    with twin:
        outcome(twin.model, step)
    with gradtap.trace(model) as t:
        outcome(model, step)
    with torch.no_grad():
        t["transformer.h.1.mlp"].grad_input.mul_(1.001)
    with pytest.raises(AssertionError, match=r"transformer\.h\.1\.(mlp|ln_2)"):
        assert_matches(t, twin, rtol=1e-4)


def test_twelve_blocks_are_explained_as_one_and_its_repeats():
    model = gpt2(12)
    with gradtap.trace(model, keep="stats") as t:
        training_step(tokens)(model)
    text = t.explain("")
    assert "repeat 11 more times" in flat(text)
    assert text.count("scaled_dot_product_attention in") == 1
    assert len(text.splitlines()) < 160
    assert "transformer.h.0 " in text
