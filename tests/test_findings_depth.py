"""`vanishing`, `exploding` and `dead`, and healthy models."""

import pytest
import torch
from architectures import MODELS, training_step
from helpers import Fn, diagnose, line_marked, mlp, only, problems
from torch import nn

import gradtap


def stack(depth, activation, gain=None, width=16):
    layers = [nn.Linear(4, width)]
    for _ in range(depth):
        layers += [activation(), nn.Linear(width, width)]
        if gain is not None:
            nn.init.normal_(layers[-1].weight, std=gain / width**0.5)
    return nn.Sequential(*layers)


def test_a_deep_sigmoid_network_vanishes():
    finding = only(diagnose(stack(12, nn.Sigmoid)), "vanishing")
    assert finding.severity == "warning"
    assert "sigmoid has gain 0.2" in finding.message
    assert "0.weight" in finding.message


def test_weight_scale_is_named():
    assert "weights are too small" in only(diagnose(stack(8, nn.Identity, 0.1)), "vanishing").message
    assert "weights are too large" in only(diagnose(stack(12, nn.ReLU, 5)), "exploding").message


def test_one_saturated_layer_is_named():
    model = stack(4, nn.Tanh, 1)
    model[4].bias.data.fill_(30)
    finding = only(diagnose(model), "vanishing")
    assert finding.where == "5"
    assert "(100%) are saturated" in finding.message


def test_it_is_judged_by_gain_not_by_the_norm():
    for factor in (1e-12, 1e12):
        model = stack(6, nn.ReLU, 2**0.5)
        with gradtap.trace(model) as t:
            (model(torch.randn(32, 4)).sum() * factor).backward()
        assert not t.findings


def test_and_by_the_dtypes_range():
    model = stack(2, nn.Tanh, 1).half()
    with gradtap.trace(model) as t:
        (model(torch.randn(32, 4).half()).float().sum() * 2e-7).backward()
    assert "float16 underflows" in only(t, "vanishing").message


@pytest.mark.parametrize("dead", [64, 60])
def test_dead_units_are_one_finding(dead):
    model = stack(4, nn.ReLU, 2**0.5, width=64)
    model[4].bias.data[:dead] = -100
    model[4].bias.data[dead:] = 3
    finding = only(diagnose(model, torch.randn(32, 4)), "dead")
    assert finding.where == "5"
    assert f"{dead} of 64 units" in finding.message


@pytest.mark.parametrize("start", [0.0, 1e-7])
def test_a_small_or_zero_gate_is_at_most_a_note(start):
    def block():
        module = Fn(lambda m, x: x + m.gate * m.net(x), net=nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)))
        module.gate = nn.Parameter(torch.tensor(start))
        return module

    t = diagnose(nn.Sequential(block(), block(), nn.Linear(4, 4)))
    assert not problems(t)
    assert start or "zero-initialised gate" in t.findings[0].message


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_a_small_gate_on_the_only_path_is_a_note_though_a_skip_path_runs_beside_it(shape):
    def forward(m, x):  # class attention: the trunk reaches the head only through the gated branch
        features = m.trunk(x)
        token = m.token.expand(len(x), -1)
        gate = m.gate if shape == (4,) else m.gate.view(shape)
        return m.head(token + gate * m.mix(features))  # here

    model = Fn(forward, trunk=mlp(), mix=nn.Linear(4, 4), head=nn.Linear(4, 4))
    model.token, model.gate = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.full((4,), 1e-6))
    (finding,) = diagnose(model).findings
    assert (finding.kind, finding.severity, finding.line) == ("vanishing", "note", line_marked("here"))
    assert "learned gate" in finding.message


def test_several_small_gates_in_a_row_are_a_note():
    def gate():
        module = Fn(lambda m, x: m.fc(x) * m.scale, fc=nn.Linear(4, 4))
        module.scale = nn.Parameter(torch.full((4,), 1e-3))
        return module

    t = diagnose(nn.Sequential(nn.Linear(4, 4), gate(), gate(), gate(), nn.Linear(4, 4)))
    assert [(finding.kind, finding.severity) for finding in t.findings] == [("vanishing", "note")]


def test_weights_that_feed_a_normalisation_are_not_blamed():
    model = nn.Sequential(nn.Linear(4, 16))
    for _ in range(100):  # batch norm and ReLU explode with depth, whatever the scale of the weights
        model.extend([nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()])
        nn.init.normal_(model[-3].weight)
    message = only(diagnose(model), "exploding").message
    assert "batch_norm has gain" in message
    assert "too large" not in message


def test_what_a_branch_does_is_not_blamed_on_the_sum_that_joins_it():
    def forward(m, x):
        h = m.first(x)
        steep = (h * 1e7).sin()  # here
        return m.last(h + m.mix(steep))

    finding = only(diagnose(Fn(forward, first=mlp(), mix=nn.Linear(4, 4), last=nn.Linear(4, 4))), "exploding")
    assert finding.line == line_marked("here")
    assert "mul has gain 1.0e7" in finding.message


@pytest.mark.parametrize("name", MODELS)
def test_new_stock_models_are_healthy(name):
    build, batch = MODELS[name]
    model = build().train()
    with gradtap.trace(model, keep="stats", verify=True) as t:
        training_step(batch)(model)
    assert not problems(t)
