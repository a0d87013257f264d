"""The page of one trace."""

import itertools
import re

import pytest
from helpers import Fn, flat, leaf, mlp, row
from pages import (
    NARROW,
    call,
    centres,
    chosen_row,
    encoder,
    follow,
    is_in_sight,
    near,
    number,
    overlaps,
    residual,
    resize,
    table,
    traced,
)
from torch import nn

import gradtap
from gradtap._output.page import traces

pytestmark = pytest.mark.xdist_group("page")
ATTENTION = "bert.encoder.layer.1.attention.self"


def test_the_tree_and_the_details_show_the_numbers_of_rows(show):
    t = traced(residual())
    page = show(t)
    assert page.inner_text("#verdict") == "No findings"
    for name in ("0", "1.fc", "2.act"):
        call(page, name).click()
        sent, received, shown = row(t, name, "grad_input"), row(t, name, "grad_output"), chosen_row(page, "#tree")
        assert number(shown["grad out"]) == near(received["norm"])
        assert number(shown["gain"]) == near(sent["norm"] / received["norm"])
        assert shown["zeros"] == f"{received['zeros'] / 32:.0%}"
        cells = page.locator('#detail tr[data-entry^="grad_input"] [data-column]').all_inner_texts()
        columns = ("numel", "mean", "var", "norm", "absmax", "zeros", "nonfinite")
        assert list(map(number, cells)) == [near(sent[column]) for column in columns]
    shown = {each["parameter"]: number(each["in .grad"]) for each in table(page, "#parameter-table")}
    assert shown == {each["name"]: near(each["norm"]) for each in t.rows() if each["kind"] == "param_grad"}
    call(page, "1").locator(".fold").click()
    assert call(page, "1.fc").count() == 0
    call(page, "1").focus()
    for key in ("ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "Back through 1.act ReLU"


def deep_in_attention(scores, block):
    if block == 1:
        scores = scores + (scores * 0).sqrt()
        for _ in range(200):
            scores = scores + 0.0
    return scores


@pytest.mark.parametrize("most_ops", [24_000, 50])
def test_show_marks_the_op_however_deep_it_is(show, monkeypatch, most_ops):
    monkeypatch.setattr(traces, "_MOST_MOVES", most_ops)
    page = show(traced(encoder(3, deep_in_attention)), NARROW)
    (flag,) = centres(page.locator("#depth .flag line"))
    finite = centres(page.locator("#depth .dots circle"))
    # The value's gradient, which follows the scores in the forward, is the last that is finite.
    assert centres(page.locator("#depth .nonfinite path"))[-1][0] < flag[0] < finite[0][0]
    evidence = follow(page)
    assert evidence.locator(".label").inner_text() == f"sqrt in {ATTENTION}"
    assert "NaN or inf enters the gradient here" in evidence.inner_text()
    assert is_in_sight(evidence)
    assert is_in_sight(page.locator("#detail h2"))
    assert ("too many to explain" in page.inner_text("#findings")) == (most_ops == 50)


def test_show_reaches_the_loss(show):
    page = show(traced(mlp(), lambda out: (out * 0).sqrt().sum()))
    assert follow(page).locator(".label").inner_text() == "sqrt"
    assert page.inner_text("#detail h2") == "The way back outside the model"
    assert centres(page.locator("#depth .flag line"))[0][0] > centres(page.locator("#depth .nonfinite path"))[-1][0]


def test_a_nan_that_is_born_in_the_forward_is_marked_there(show):
    page = show(traced(nn.Sequential(mlp(), Fn(lambda m, x: (x.log() * 2).exp().log()), mlp())))
    evidence = follow(page)
    assert evidence.locator(".label").inner_text() == "log in 1"
    assert "nonfinite: log was given -0." in evidence.inner_text()
    assert page.locator("#detail .node.op").last.evaluate("node => node.matches('.evidence')")


def test_show_goes_to_the_findings_pass(show):
    models = {"good": mlp(), "bad": Fn(lambda m, x: (x * 0).sqrt())}
    with gradtap.trace(models) as t:
        for model in models.values():
            model(leaf(3, 4)).sum().backward()
    page = show(t)
    page.select_option("#pass", index=0)
    assert page.inner_text("#detail .absent").startswith("No gradient reached this call in backward 0. One did in")
    assert follow(page).locator(".label").inner_text() == "sqrt in bad"
    assert page.inner_text("#detail h2").endswith("in backward 1")


def test_the_chart_fits_marks_the_smallest_and_explains_each_point(show):
    t = traced(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Fn(lambda m, x: x * 0.5), nn.Tanh(), nn.Linear(4, 4)))
    page = show(t)
    norms = [row(t, str(layer), "grad_output")["norm"] for layer in range(5)]
    points = centres(page.locator("#depth .dots circle"))
    assert max(y for _, y in points) - min(y for _, y in points) > 140
    assert centres(page.locator("#depth .smallest circle")) == [pytest.approx(points[norms.index(min(norms))], abs=1)]
    for layer, sender in ((3, "linear in 4"), (1, "mul in 2")):
        page.mouse.click(*centres(page.locator("#depth .dots circle"))[layer])
        assert page.inner_text("#detail h2") == f"Back through {layer} Tanh"
        assert page.locator(".arrival .op .label").all_inner_texts() == [sender]
        assert number(page.inner_text(".arrival .op .size").split(" → ")[1]) == near(norms[layer])
        assert is_in_sight(page.locator(".arrival .op"))
    page.locator("#depth").press("ArrowRight")
    assert page.inner_text("#detail h2") == "Back through 2 Fn"


def test_the_first_screen_has_the_finding_and_the_slope(show):
    page = show(traced(nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(4, 4), nn.Sigmoid())))))
    assert page.inner_text("#verdict") == "1 warning"
    assert all(word in page.inner_text("#findings") for word in ("vanishing", "Fix:", "pages.py", "backward()"))
    heights = [y for _, y in centres(page.locator("#depth .dots circle"))]
    assert heights[-1] + 140 < heights[0] < 800


def test_nan_and_zero_are_drawn_as_such(show):
    spoiled = [nn.Linear(4, 4), Fn(lambda m, x: (x * 0).sqrt()), nn.Tanh(), Fn(lambda m, x: x * 0 + 1)]
    page = show(traced(nn.Sequential(*spoiled, Fn(lambda m, x: x * 100), nn.Identity())))
    assert page.inner_text("#verdict") == "1 error"
    assert (page.locator("#depth .nonfinite path").count(), page.locator("#depth .zero circle").count()) == (1, 2)
    first = table(page, "#tree")[1]
    assert (first["grad out"], first["NaN/inf"]) == ("NaN", "84")


def test_a_backward_that_raised_is_no_good_news(show, tmp_path):
    model = Fn(lambda m, x: x.exp().add_(1))
    with gradtap.trace(model) as t, pytest.raises(RuntimeError):
        model(leaf(3)).sum().backward()
    t.save(tmp_path / "t.json")
    old = gradtap.load(tmp_path / "t.json")
    old._record.findings.clear()  # as the last release saved an error that it could not explain
    page = show(old)
    assert (page.inner_text("#verdict"), page.get_attribute("#verdict", "class")) == ("The backward raised", "error")
    assert "It raised RuntimeError" in page.inner_text("#passes")
    with pytest.warns(gradtap.GradtapWarning), gradtap.trace(model) as empty:
        model(leaf(3))
    assert show(empty).inner_text("#verdict") == "No backward pass was recorded"


def test_search_and_narrow_windows(show):
    page = show(traced(encoder(18)), NARROW)

    def found(query):
        page.fill("#search", query)
        return [each["call"] for each in table(page, "#tree")]

    parts = ["", ".self", ".self.query", ".self.key", ".self.value", ".output"]
    assert found("7.attention") == [f"…7.attention{part}" for part in parts]
    assert page.locator("#tree td.name").evaluate_all(
        "all => all.every((cell) => cell.scrollWidth <= cell.clientWidth)"
    )
    assert found("QUERY 12") == ["…12.attention.self.query"]
    assert found("layernorm 3") == ["…3.attention.output"]
    assert found("layer.*.dense") == found("**.dense") == found("enc*den") == [f"…{k}.dense" for k in range(18)]
    assert found("(") == ["(model)", "(loss)"]
    assert overlaps(page.locator('#depth [aria-label="x-axis tick label"] text')) == []
    found("dense")
    for width, layer in ((900, 9), (1100, 2), (600, 5)):
        resize(page, {"width": width, "height": 700})
        page.evaluate("scrollTo(0, 0)")
        call(page, f"bert.encoder.layer.{layer}.dense").click()
        assert f"layer.{layer}.dense" in page.inner_text("#detail h2")
        assert is_in_sight(page.locator("#detail h2"))
        assert is_in_sight(page.locator("#detail .statistics"))


def test_the_flow_says_what_explain_says_in_its_order(show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    model = encoder(1, lambda scores, _: gradtap.tap(scores * scores.T, "scores"))
    with gradtap.hook(model, "**.dense", grad_input=gradtap.rules.scale(50)):
        t = traced(model, lambda out: (out * out).sum() + out.mean())
    page = show(t)
    names = {each.address or "(model)": each.address for each in t.calls} | {"tap scores": "scores", "(loss)": "loss"}
    for key, name in names.items():
        steps = page.evaluate(
            """key => {
                select({ call: key });
                [...document.querySelectorAll(".through .legend button")].forEach((unfold) => unfold.click());
                const parts = ".label, .size, li, .node > .muted";
                return [...document.querySelectorAll(".through .node:not(.end)")].map((node) =>
                    [...node.querySelectorAll(parts)].map((part) => part.textContent).join(" "));
            }""",
            key,
        )
        lines = t.explain(name).splitlines()[1:]
        assert flat(" ".join(steps)) == flat(" ".join(line for line in lines if line.startswith(" "))), key
    call(page, "bert.encoder.layer.0").click()
    widths = page.eval_on_selector_all(".flow > svg > path", "all => all.map((p) => +p.getAttribute('stroke-width'))")
    assert max(widths) > 2 * min(widths)
    assert "m.dense(y := m.attention(x)) + y" in page.inner_text(".through")


def test_a_large_call_folds_its_inner_calls(show):
    page = show(traced(nn.Sequential(*(mlp() for _ in range(6)))))
    call(page, "(model)").click()
    assert page.locator("#detail .node.inner").count() == 6
    assert page.locator(".through .flow > svg > path").count() == 7
    page.locator("#detail .node.inner button").first.click()
    assert page.inner_text("#detail h2") == "Back through 5 Sequential"


def test_thinning_keeps_the_evidence_and_says_so(show, monkeypatch):
    monkeypatch.setattr(traces, "_MOST_CALL_ROWS", 5)
    monkeypatch.setattr(traces, "_MOST_PASSES", 2)
    gates = itertools.chain([1, 1, 1], itertools.repeat(0))
    model = nn.Sequential(nn.Sequential(Fn(lambda m, x: (x.square() * next(gates)).sqrt())), mlp())
    with gradtap.trace(model) as t:
        for _ in range(4):
            model(leaf(3, 4)).sum().backward()
    page = show(t)
    assert re.search("of 28 calls, the 5 outermost.*only . of 4 backward passes", page.inner_text("#findings"), re.S)
    assert follow(page).locator(".label").inner_text() == "sqrt in 0.0#3"
