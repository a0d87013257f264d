import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, diagnose, flat, leaf, line_marked, mlp, only, problems
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtap


def between(function):
    """A model with `function` in its middle, on values of both signs."""
    return Fn(lambda m, x: m.last(function(m.first(x))), first=nn.Linear(4, 4), last=mlp())


@pytest.mark.parametrize(
    ("op", "prepare"), [(torch.sqrt, torch.clone), (torch.sqrt, torch.relu), (torch.log, torch.relu)]
)
def test_the_unselected_branch_of_where(op, prepare):
    def masked(x):
        y = op(prepare(x) + 0 * x)  # op
        return torch.where(x > 0, y, 0)  # where

    finding = only(diagnose(between(masked)), "nonfinite")
    assert (finding.file, finding.line, finding.severity) == (__file__, line_marked("op"), "error")
    for words in ("unselected branch of where", f":{line_marked('where')}", "safe = torch.where", "first.weight"):
        assert words in finding.message
    assert "last" not in finding.message.split("Affects")[1]


def test_a_root_at_zero_is_blamed_not_the_product_before_it():
    def distance(x):
        d = x - x.detach()
        squares = (d * d).sum()
        return x + squares.sqrt()  # here

    finding = only(diagnose(between(distance)), "nonfinite")
    assert finding.line == line_marked("here")
    assert "sqrt was given 0 in its one entry, and its slope there is infinite." in finding.message


def test_an_inf_is_not_let_through():
    x = torch.tensor([1.0, 0.5, -1.0], requires_grad=True)
    with gradtap.trace() as t:
        x.acos().sum().backward()  # here
    finding = only(t, "nonfinite")
    assert (finding.line, finding.where) == (line_marked("here"), "loss")
    assert "2 of 3 entries" in finding.message
    assert "given -1 to 1" in finding.message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: (x * 1e3).exp(), "that overflows"),
        (lambda x: x / (x * 0), "a divisor of 0 in all 32"),
        (lambda x: (x * 1e6).half().float(), "float16 ends at 65,504"),
        (lambda x: x + x[x > 1e9].mean(), "mean of no entries"),
        (lambda x: x**0.3, "a base of -"),
        (lambda x: (x * 1).log_(), "log_ was given -"),
        (lambda x: checkpoint(torch.sqrt, x, use_reentrant=True), "no real value"),
        (lambda x: checkpoint(torch.sqrt, x * 0, use_reentrant=True), "sqrt was given 0"),
        (lambda x: checkpoint(torch.sqrt, x * 0, use_reentrant=False), "sqrt was given 0"),
    ],
)
def test_usual_causes_give_one_finding_at_their_line(fault, words):
    finding = only(diagnose(between(fault)), "nonfinite")
    assert finding.line == fault.__code__.co_firstlineno
    assert words in finding.message


def test_a_fully_masked_row_blames_the_softmax_and_names_the_mask():
    def attend(x, keep):
        scores = (x @ x.T).masked_fill(~keep, -math.inf)  # mask
        weights = (scores / 2).softmax(-1)  # softmax
        return weights @ x

    causal = torch.ones(8, 8, dtype=torch.bool).tril()
    assert not diagnose(between(lambda x: attend(x, causal))).findings
    finding = only(diagnose(between(lambda x: attend(x, causal.tril(-1)))), "nonfinite")
    assert finding.line == line_marked("softmax")
    assert f"the mask is set at {__file__}:{line_marked('mask')}" in finding.message
    assert "1 row had every entry masked" in finding.message


def test_a_learned_factor_on_masked_scores():
    def forward(m, x):
        scores = x + torch.full((8, 4), -math.inf).triu(1)
        return (scores * m.temperature).softmax(-1) * x  # here

    model = Fn(forward)
    model.temperature = nn.Parameter(torch.ones(()))
    assert only(diagnose(model), "nonfinite").line == line_marked("here")


def test_values_that_are_masked_out_before_they_reach_a_gradient_are_no_fault():
    targets = torch.tensor([1.0, math.nan, 2.0, 3.0])
    for function in (
        lambda x: x + torch.where(targets.isnan(), 0, targets),
        lambda x: x + x.relu().sqrt().detach().log().nan_to_num(0, 0, 0),
        lambda x: x.relu().sqrt(),  # the root's inf meets the ReLU's zero mask
    ):
        assert not problems(diagnose(between(function)))


def test_it_came_in_with_the_data_or_a_parameter():
    model, x = mlp(), torch.randn(8, 4)
    x[0, 0] = math.nan
    assert "came in with the data" in only(diagnose(model, x), "nonfinite").message
    model[2].weight.data[0, 0] = math.inf
    assert only(diagnose(model), "nonfinite").where == "2.weight"


def test_in_the_loss():
    model = mlp()
    with gradtap.trace(model) as t:
        probabilities = (model(leaf(8, 4)) * 1e4).softmax(-1)
        F.nll_loss(probabilities.log(), torch.zeros(8, dtype=torch.long)).backward()  # here
    assert (only(t, "nonfinite").where, t.findings[0].line) == ("loss", line_marked("here"))


def test_inside_a_custom_backward():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad / (grad * 0)  # here

    assert only(diagnose(between(Broken.apply)), "nonfinite").line == line_marked("here")


def test_a_scalers_routine_overflow_is_a_note():
    model = mlp()
    with gradtap.trace(model) as t:
        with torch.autocast("cpu", torch.float16):
            loss = model(leaf(8, 4)).float().sum() * 10
        torch.amp.GradScaler("cpu").scale(loss).backward()
    assert [(finding.kind, finding.severity) for finding in t.findings] == [("skipped", "note")]


def test_findings_are_printed_saved_and_asserted(tmp_path):
    t = diagnose(between(torch.sqrt))
    t.save(tmp_path / "t.json")
    assert gradtap.load(tmp_path / "t.json").findings == t.findings
    assert "error: nonfinite" in flat(t)
    with pytest.raises(AssertionError, match="sqrt was given"):
        t.assert_healthy()
    diagnose(mlp()).assert_healthy()


def test_a_norm_of_huge_values_overflows_and_does_not_divide_by_zero():
    model = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64))
    with gradtap.trace(model) as t:
        model(1e30 * torch.randn(2, 4)).sum().backward()
    assert "the sum of their squares overflowed" in t.findings[0].message


@pytest.mark.parametrize(
    ("op", "size", "sent_back", "advice"),
    [(torch.square, 1e15, 1e25, "what made them so large"), (torch.reciprocal, 1e-25, 1, "away from zero")],
)
def test_an_overflow_is_blamed_on_the_gradient_only_if_it_came_in_huge(op, size, sent_back, advice):
    model = nn.Linear(4, 4, bias=False)
    with gradtap.trace(model) as t:
        op(model(size * torch.randn(2, 4))).backward(torch.full((2, 4), float(sent_back)))
    assert "It overflowed" in t.findings[0].message
    assert advice in flat(t)
