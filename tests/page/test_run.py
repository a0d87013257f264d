"""The page of one run."""

import pytest
import torch
from helpers import Fn, mlp
from pages import (
    NARROW,
    as_ranks,
    centres,
    chosen_row,
    encoder,
    flags,
    follow,
    is_in_sight,
    near,
    number,
    overlaps,
    table,
)
from torch import nn
from training import Net, batch, loss_of, rows_of, train, watched

import gradtap
from gradtap._output.page import runs

pytestmark = pytest.mark.xdist_group("page")


def heat_cell(page, label, share):
    """Where in the window a row of the heat map is, at a share of its width."""
    name = page.locator(f'#heat .labels [title="{label}"]').first
    name.scroll_into_view_if_needed()
    row, picture = name.bounding_box(), page.locator("#heat canvas").bounding_box()
    return picture["x"] + share * picture["width"], row["y"] + row["height"] / 2


def reading(text):
    label, _, value = text.rpartition(": ")
    return label, number(value)


def test_values_at_the_pointer_and_by_keyboard(show, tmp_path):
    run = watched(Net(), tmp_path / "run", 10, 3, loss=lambda model, step: loss_of(model, step, gate=float(step < 8)))
    page = show(run, NARROW)
    assert page.locator("#norm .nonfinite path").count() == 2
    assert flags(page, "#heat") == ["nonfinite"]
    x, y = heat_cell(page, "act", 0.45)
    page.mouse.move(x, y)
    assert reading(page.inner_text("#tip")) == (
        "act, step 3",
        near(rows_of(run, "grad_output", name="act", step=3)[0]["norm"]),
    )
    tip = page.locator("#tip").bounding_box()
    assert abs(tip["x"] - x) + abs(tip["y"] - y) < 80
    page.mouse.click(*heat_cell(page, "act", 0.97))
    assert page.inner_text("#readout") == "act, step 9: NaN"
    assert page.inner_text("#layer h2") == "act: gradient at the output"
    assert page.locator("#curve .nonfinite path").count() == 1
    page.select_option("#choose-kind", label="activation")
    page.select_option("#choose-measure", label="largest entry")
    for key in ("ArrowUp", "ArrowLeft"):
        page.locator("#heat").press(key)
    (expected,) = rows_of(run, "activation", name="first", step=6)
    assert reading(page.inner_text("#readout")) == ("first, step 6", near(expected["absmax"]))
    assert is_in_sight(page.locator("#readout"))
    assert page.locator(".histogram .cells rect").count() >= len(expected["histogram"])
    assert "float32 overflows above 3.4e38" in page.inner_text(".histogram")
    page.locator("#loss").press("ArrowLeft")
    assert reading(page.inner_text("#loss .readout")) == ("step 5", near(rows_of(run, "loss", step=5)[0]["mean"]))


def test_many_blocks_fold_and_the_table_finds_the_extremes(show, tmp_path):
    run = watched(encoder(24), tmp_path / "run", 3, 2, loss=lambda model, step: model(batch(step)[0])[:, 0].mean())
    page = show(run, NARROW)
    labels = page.locator("#heat .labels > div")
    page.click("#fold")
    assert labels.count() == 24 + 4
    page.locator('#heat .labels [title="bert.encoder.layer.7"]').click()
    assert labels.count() == 24 + 4 + 8
    assert min(labels.evaluate_all("all => all.map((label) => label.offsetHeight)")) >= 15
    norms = {each["name"] or "(model)": each["norm"] for each in rows_of(run, "grad_output", step=0)}
    page.mouse.move(*heat_cell(page, "bert.encoder.layer.3", 0.1))
    peak = max(norm for name, norm in norms.items() if f"{name}.".startswith("bert.encoder.layer.3."))
    assert reading(page.inner_text("#tip")) == ("bert.encoder.layer.3, peak of 8 rows, step 0", near(peak))
    page.click("#earlier")
    for extreme in (max, min):
        page.locator("#layer-table").get_by_role("button", name="norm").click()
        first = table(page, "#layer-table")[0]
        assert norms[first["layer"]] == pytest.approx(extreme(norms.values()))
        assert number(first["norm"]) == near(extreme(norms.values()))
    page.locator("#layer-table tbody tr").first.click()
    page.keyboard.press("ArrowDown")
    second = chosen_row(page, "#layer-table")
    assert second == table(page, "#layer-table")[1]
    assert page.inner_text("#readout") == f"{second['layer']}, step 0: {second['norm']}"
    assert overlaps(page.locator('#depth [aria-label="x-axis tick label"] text')) == []


def test_the_loss_fills_its_chart_and_zooms_and_the_rate_stands_beside_it(show, tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(
        [{"params": model.first.parameters()}, {"params": model.last.parameters(), "lr": 0.5}], 0.02
    )

    def falling(model, step):
        loss = loss_of(model, step)
        return loss - loss.detach() + (4.2 - 0.04 * step if step < 30 else 900)

    run = watched(model, tmp_path / "run", 31, 10, optimizer=optimizer, loss=falling, clip=0.001)
    page = show(run)
    spread = lambda: max(y for _, y in points) - min(y for _, y in points)  # noqa: E731
    page.locator("#loss").scroll_into_view_if_needed()
    points = centres(page.locator("#loss .dots circle"))[:30]
    assert spread() < 15
    page.mouse.move(*points[0])
    page.mouse.down()
    page.mouse.move(*points[29])
    page.mouse.up()
    points = centres(page.locator("#loss .dots circle"))
    assert (len(points), page.input_value("#to")) == (30, "29")
    assert spread() > 100
    assert page.locator('#loss [aria-label="y-axis tick label"] text').all_text_contents() == ["3.5", "4"]
    page.mouse.click(*points[7])
    (applied,) = rows_of(run, "applied_grad", step=7)
    assert reading(page.inner_text("#applied .readout")) == ("step 7", near(applied["norm"]))
    assert reading(page.inner_text("#norm .readout")) == ("step 7", near(rows_of(run, "total_grad", step=7)[0]["norm"]))
    assert page.locator("#rate .reading").all_inner_texts() == ["group 0: 0.02", "group 1: 0.5"]
    assert "Step 7 was not sampled" in page.inner_text("#at-step")
    page.click("#reset-zoom")
    assert page.locator("#loss .dots circle").count() == 31


def test_a_spike_is_flagged_on_its_own_optimizer(show, tmp_path):
    models = {"first": mlp(), "second": mlp()}
    optimizers = [torch.optim.SGD(model.parameters(), 1e-4) for model in models.values()]
    with gradtap.watch(models, tmp_path / "run", every=5):
        for step in range(26):
            for model, optimizer, size in zip(models.values(), optimizers, (1, 1 + 999 * (step == 23)), strict=True):
                optimizer.zero_grad()
                (model(batch(step)[0]).square().mean() * size).backward()
                optimizer.step()
    run = gradtap.load(tmp_path / "run")
    page = show(run)
    page.select_option("#choose-optimizer", index=0)
    assert flags(page, "#view") == []
    evidence = follow(page, "spike")
    assert flags(page, "#norm") == ["spike"]
    (spike,) = rows_of(run, "total_grad", step=23, optimizer=1)
    assert reading(evidence.locator(".readout").inner_text()) == ("step 23", near(spike["norm"]))


def test_a_module_with_two_outputs_stands_after_those_inside_it(show, tmp_path):
    model = Fn(lambda m, x: (y := m.fc(x), y.tanh()), fc=nn.Linear(4, 2))
    page = show(watched(model, tmp_path / "run", 1, loss=lambda model, step: sum(model(batch(step)[0])).mean()))
    assert [row["layer"].split()[0] for row in table(page, "#layer-table")] == ["fc", "(model)", "(model)"]


def test_a_restart_is_marked(show, tmp_path):
    model = Net()
    for first in (0, 4):
        with gradtap.watch(model, tmp_path / "run", every=2, step=first):
            train(model, 6)
    page = show(gradtap.load(tmp_path / "run"))
    assert flags(page, "#loss") == flags(page, "#heat") == ["restart"]
    (flag,) = centres(page.locator("#loss .flag line"))
    assert flag[0] == pytest.approx(centres(page.locator("#loss .dots circle"))[4][0], abs=1)


def test_a_run_with_no_step_says_just_that(show, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text('{"format": "gradtap.run", "version": 1}')
    page = show(gradtap.load(tmp_path / "run"))
    assert page.inner_text("#verdict") == "No step has been recorded yet"
    assert "rank" not in page.inner_text("main")


def test_thinning_keeps_the_spike(show, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_MOST_COLUMNS", 4)
    monkeypatch.setattr(runs, "_MOST_POINTS", 4)
    model = Net()
    still = torch.optim.SGD(model.parameters(), 1e-9)
    run = watched(model, tmp_path / "run", 40, optimizer=still, loss=lambda m, s: loss_of(m, s) * (1 + 999 * (s == 23)))
    page = show(run)
    assert "40 sampled steps share 4 columns" in page.inner_text("#findings")
    assert page.locator("#norm .dots circle").count() <= 10
    assert reading(page.inner_text("#norm .readout")) == (
        "step 23",
        near(rows_of(run, "total_grad", step=23)[0]["norm"]),
    )
    page.mouse.move(*heat_cell(page, "last", 0.6))
    peak = rows_of(run, "grad_output", name="last", step=23)[0]["norm"]
    assert reading(page.inner_text("#tip")) == ("last, peak of steps 20 to 29", near(peak))


def test_ranks_open_on_the_quantity_of_their_finding(show, tmp_path):
    for name, rate in (("a", 0.01), ("b", 0.03)):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        gradient = lambda model, step: model.weight.sum() + 0 * loss_of(model, step)  # noqa: E731
        watched(model, tmp_path / name, 4, optimizer=torch.optim.SGD(model.parameters(), rate), loss=gradient)
    run = as_ranks(tmp_path / "job", tmp_path / "a", tmp_path / "b")
    page = show(run)
    assert page.inner_text("#ranks .chart h3") == "Learning rate"
    assert [row["at step 0"] for row in table(page, "#rank-table")] == ["0.01", "0.03"]
    page.select_option("#choose-quantity", label="Widest relative gap of a weight's norm to the first rank's")
    page.locator("#ranks .chart").press("End")
    a, b = (rows_of(run, "update", rank, name="weight", step=3)[0]["weight_norm"] for rank in (0, 1))
    assert [number(row["at step 3"]) for row in table(page, "#rank-table")] == [0, near(abs(a - b) / a)]
    page.select_option("#choose-kind", label="activation")
    page.select_option("#choose-quantity", label="Norm at the chosen layer")
    norms = [near(rows_of(run, "activation", rank, step=3)[0]["norm"]) for rank in (0, 1)]
    assert [number(row["at step 3"]) for row in table(page, "#rank-table")] == norms
