"""The page of two traces, or of two runs."""

import copy
import re

import pytest
import torch
from helpers import Fn, flat, leaf, mlp, row
from pages import NARROW, call, chosen_row, flags, follow, is_in_sight, near, number, residual, table, traced
from torch import nn
from training import Net, loss_of, rows_of, watched

import gradtap

pytestmark = pytest.mark.xdist_group("page")


def by_call(page):
    return {each["call"]: each for each in table(page, "#tree")}


def test_two_traces_show_both_everywhere(show, invoke, tmp_path):
    model = residual()
    a = traced(model)
    with gradtap.hook(model, "1.fc", grad_input=gradtap.rules.scale(50)):
        b = traced(model)
    a.save(tmp_path / "old/t.json")
    b.save(tmp_path / "new/t.json")
    invoke("diff", tmp_path / "old/t.json", "new/t.json", "--html", "two.html")
    page = show(tmp_path / "two.html")
    assert "They first part in 1.fc." in page.inner_text("#parting")
    assert page.locator("header .about b").all_inner_texts() == ["A: old/t.json", "B: new/t.json"]
    assert page.locator("#detail h3").all_inner_texts() == ["A: old/t.json", "B: new/t.json"]
    assert page.locator("#depth .curve path").count() == page.locator("#detail .flow").count() == 2
    rows = by_call(page)
    for letter, t in zip("AB", (a, b), strict=True):
        assert number(rows["0"][f"grad out {letter}"]) == near(row(t, "0", "grad_output")["norm"])
        gain = row(t, "1", "grad_input")["norm"] / row(t, "1", "grad_output")["norm"]
        assert number(rows["1"][f"gain {letter}"]) == near(gain)
    assert ("★" in rows["1.fc"]["gain A"], "★" in rows["1.fc"]["gain B"]) == (False, True)


def test_what_only_b_has_can_be_opened(show):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    other = copy.deepcopy(model)
    other[1] = nn.Sequential(nn.ReLU(), Fn(lambda m, x: x + (x * gate).square().sqrt()))
    with gradtap.trace(other) as b:
        out = other(leaf(8, 4) * (gate := 0) + 1)
        out.sum().backward(inputs=list(other[2].parameters()), retain_graph=True)
        out.sum().backward()
    page = show(gradtap.compare(traced(model), b), NARROW)
    page.select_option("#pass", index=0)
    evidence = follow(page, "B: nonfinite")
    assert evidence.locator(".label").inner_text() == "sqrt in 1.1"
    assert is_in_sight(evidence)
    assert page.inner_text('#detail [data-side="0"] .absent') == "A has no such call."
    assert "A has no backward 1" in page.inner_text("#passes")
    rows = by_call(page)
    assert (rows["1"]["module"], rows["1.1"]["module"]) == ("A: Tanh, B: Sequential", "Fn, only in B")
    assert (rows["1.0"]["NaN/inf A"], rows["1.0"]["grad out B"]) == ("·", "NaN")
    assert rows["1.0"]["NaN/inf B"] != "0"
    assert "B: nonfinite" in flags(page, "#depth")
    assert page.inner_text("#depth .readout").startswith("1.1: B ")


def test_a_tap_with_a_modules_name_has_its_own_numbers(show):
    def run(factor):
        torch.manual_seed(0)
        scaled = lambda x: gradtap.tap(x * 1, "rewrite", grad=gradtap.rules.scale(factor))  # noqa: E731
        return traced(Fn(lambda m, x: m.fc(scaled(gradtap.tap(x * 1, "fc"))), fc=nn.Linear(4, 4)))

    a, b = run(1), run(3)
    comparison = gradtap.compare(a, b)
    printed = re.search(r"fc \(tap\) +\S+ +\S+ +([\d.]+)", str(comparison))[1]
    page = show(comparison)
    for key, kind, apart in (("fc", "grad_output", "="), ("tap fc", "tap", printed)):
        call(page, key).click()
        shown = chosen_row(page, "#tree")
        assert [number(shown[f"grad out {letter}"]) for letter in "AB"] == [
            near(row(t, "fc", kind)["norm"]) for t in (a, b)
        ]
        assert shown["apart"] == apart


def test_a_pass_that_only_b_has_and_is_nan_is_no_agreement():
    model = mlp()
    a = traced(model)
    with gradtap.trace(model) as b:
        torch.manual_seed(1)
        out = model(leaf(8, 4))
        out.square().sum().backward(retain_graph=True)
        (out * 0).sqrt().sum().backward()
    assert flat(gradtap.compare(a, b)).startswith("Backward 1, which only B has, gives NaN or inf. Where both")


def two_runs(folder, *settings):
    for name, (steps, loss) in zip("ab", settings, strict=True):
        torch.manual_seed(0)
        model = Net()
        yield watched(
            model, folder / name / "run", steps, loss=loss, optimizer=torch.optim.SGD(model.parameters(), 1e-6)
        )


def test_two_runs_share_one_colour_scale(show, invoke, tmp_path):
    a, b = two_runs(tmp_path, (4, loss_of), (4, lambda model, step: 1000 * loss_of(model, step)))
    assert "--no-source" in invoke("diff", "a/run", "b/run", "--html", "two.html").err
    page = show(tmp_path / "two.html")
    assert page.locator("header .about b").all_inner_texts() == ["A: a/run", "B: b/run"]
    page.select_option("#choose-kind", label="gradient at the output")
    column = "all => all.map((map) => [...map.getContext('2d').getImageData(5, 0, 1, 5).data])"
    greens = [channels[1::4] for channels in page.locator("#heat canvas").evaluate_all(column)]
    assert max(greens[0]) < min(greens[1])  # viridis grows greener all the way
    assert page.locator("#loss .curve path").count() == page.locator(".histogram svg").count() == 2
    shown = table(page, "#layer-table")[0]
    norms = [near(rows_of(run, "grad_output", name="first", step=0)[0]["norm"]) for run in (a, b)]
    assert [number(shown["norm A"]), number(shown["norm B"])] == norms


def test_a_nan_after_the_others_last_step_is_no_agreement(show, tmp_path):
    fragile = lambda model, step: loss_of(model, step, gate=float(step < 6))  # noqa: E731
    comparison = gradtap.compare(*two_runs(tmp_path, (4, fragile), (8, fragile)))
    assert comparison.first is None
    assert flat(comparison).startswith("At step 6, which only B has, the gradient is NaN. Where both")
    page = show(comparison)
    assert page.inner_text("#verdict") == "A and B agree only as far as both go · B: 1 error"
    assert page.get_attribute("#verdict", "class") == "error"
    assert follow(page, "B: nonfinite").locator(".readout").inner_text() == "step 6: B NaN"
    assert flags(page, '#heat [data-side="0"]') == []
    assert flags(page, '#heat [data-side="1"]') == ["B: nonfinite"]
    assert page.inner_text("#at-step h2").startswith("All layers, A: no such step, B: step 6")


def test_two_losses_that_part_are_printed_apart(show, tmp_path):
    def constant(value):
        return lambda model, step: (loss := loss_of(model, step)) - loss.detach() + value

    comparison = gradtap.compare(*two_runs(tmp_path, (2, constant(0.5206)), (2, constant(0.5214))))
    page = show(comparison)
    assert "The loss is 0.5206 in A and 0.5214 in B." in page.inner_text("#parting")
    assert page.locator("#loss .reading").all_inner_texts() == ["A 0.5206", "B 0.5214"]


def test_two_runs_open_on_the_rows_that_part_and_flags_in_one_place_name_both(show, tmp_path):
    def run(name, rate):
        torch.manual_seed(0)
        model, fragile = Net(), lambda model, step: loss_of(model, step, gate=float(step < 3))
        return watched(model, tmp_path / name, 4, loss=fragile, optimizer=torch.optim.SGD(model.parameters(), rate))

    page = show(gradtap.compare(run("a", 0.01), run("b", 0.02)))
    assert page.inner_text("#layer h2") == "first.weight: update, relative to the weight"
    a, b = (number(text.split()[1]) for text in page.locator("#curve .reading").all_inner_texts())
    assert b == pytest.approx(2 * a, rel=0.1)
    labels = page.locator("#loss .flag-label text").all_text_contents()
    assert labels == ["they part here", "A: nonfinite, B: nonfinite"]
