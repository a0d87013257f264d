import pytest
import torch
from architectures import MODELS, gpt2, tokens, training_step
from helpers import Fn, flat, mlp
from torch import nn
from twin import Twin, assert_matches, check, check_rewrite, outcome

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
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    check(model, training_step(batch), rtol=1e-4, floor=1e-7)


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


def test_a_rewrite_matches_plain_functions_and_that_check_can_fail(monkeypatch):
    model, step, names = gpt2(), training_step(tokens), ["transformer.h.0.attn", "transformer.h.1.mlp.act"]
    check_rewrite(model, step, names, rtol=1e-4, noise=1e-6)
    monkeypatch.setattr("twin.Bent.backward", lambda ctx, grad: grad)
    with pytest.raises(AssertionError, match="after a rewrite"):
        check_rewrite(model, step, names, rtol=1e-4, noise=1e-6)


def tied_to_a_childs_parameter():
    model = Fn(lambda m, x: m.fc(x), fc=nn.Linear(4, 4))
    model.bias = model.fc.bias
    return model


def writes_to_its_callers_tensor():
    def forward(m, x):
        h = m.first(x)
        return m.router(h) * h

    return Fn(forward, first=mlp(), router=Fn(lambda m, h: m.fc(h.mul_(2)), fc=nn.Linear(4, 1)))


def output_put_aside_by_a_hook():
    model = Fn(lambda m, x: m.last(m.first(x)) + m.first.aside.pop().sin(), first=mlp(), last=mlp())
    model.first.aside = []
    model.first.register_forward_hook(lambda module, args, output: module.aside.append(output))
    return model


@pytest.mark.parametrize(
    "build", [tied_to_a_childs_parameter, writes_to_its_callers_tensor, output_put_aside_by_a_hook]
)
def test_habits_of_stock_models(build):
    def step(model):
        loss = model(torch.randn(3, 4)).square().sum()
        loss.backward()
        return loss

    check(build(), step)


def test_twelve_blocks_are_explained_as_one_and_its_repeats():
    model = gpt2(12)
    with gradtap.trace(model, keep="stats") as t:
        training_step(tokens)(model)
    text = t.explain("")
    assert "repeat 11 more times" in flat(text)
    assert text.count("scaled_dot_product_attention in") == 1
    assert len(text.splitlines()) < 160
    assert "transformer.h.0 " in text
