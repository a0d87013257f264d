"""The gradient by term and by sample."""

import pytest
import torch
from helpers import mlp
from pages import NARROW, centres, is_in_sight, near, number, table, traced
from training import batch, rows_of, train

import gradtap
from gradtap._output.page import split

pytestmark = pytest.mark.xdist_group("page")


def three_terms(out):
    fit = out.square().mean()
    against = -0.5 * (out - 0.1).square().mean()
    faint = 1e-5 * out.abs().mean()
    return fit + against + faint


def readings(page, chart):
    pairs = (text.rpartition(" ") for text in page.locator(f"{chart} .readout .reading").all_inner_texts())
    return {name.removesuffix(":"): number(value) for name, _, value in pairs}


def test_terms_by_layer_with_their_conflict(show):
    t = traced(mlp(), three_terms, split="terms")
    page, names = show(t), t.split.parts
    assert all(is_in_sight(page.locator(place)) for place in ("#part-table-0", ".part-norms", ".part-cosines"))
    assert "fit and against are strongly opposed" in page.inner_text("#split")
    assert "faint is swamped" in page.inner_text("#split")
    rows = table(page, "#part-table-0")
    assert [row["term"] for row in rows] == names == ["fit", "against", "faint"]
    assert rows[1]["line"].endswith("against = -0.5 * (out - 0.1).square().mean()")
    assert [number(row["norm"]) for row in rows] == list(map(near, t.split.norms().tolist()))
    assert [number(row["share"][:-1]) for row in rows] == pytest.approx(100 * t.split.shares(), abs=0.051)
    assert number(rows[2]["cosine with against"]) == pytest.approx(t.split.cosines()[2, 1].item(), abs=0.0051)
    page.locator("#part-table-0 tbody tr").nth(1).click()
    page.mouse.click(*centres(page.locator(".part-norms .dots circle"))[-1])
    page.reload()
    assert page.inner_text(".part-cosines h3") == "Cosine with against, by layer"
    assert readings(page, ".part-norms") == dict(zip(names, map(near, t.split.norms("2").tolist()), strict=True))
    fit, _, faint = t.split.cosines("2")[1].tolist()
    assert readings(page, ".part-cosines") == {"fit": near(fit), "faint": near(faint)}


def test_samples_are_ranked_by_share(show, monkeypatch):
    monkeypatch.setattr(split, "_MOST_SAMPLES", 6)
    model, weights = mlp(), torch.tensor([1, 1, 1, 1, 1, 9, 1, 1.0])
    loss = lambda out: (out.square().sum(1) * weights).mean() + model[0].weight.square().sum() / 9  # noqa: E731
    t = traced(model, loss, split="samples")
    page, shares = show(t, NARROW), t.split.shares()
    ranked = shares[:8].abs().argsort(descending=True).tolist()
    rows = table(page, "#part-table-0")
    assert [row["sample"] for row in rows] == [*map(str, ranked[:6]), "rest"]
    assert [number(row["share"][:-1]) for row in rows] == pytest.approx(100 * shares[[*ranked[:6], 8]], abs=0.051)
    assert rows[-1]["largest in"] == "0"
    assert f"of 2 samples, are not listed. Together they are {shares[ranked[6:]].sum():.1%}" in page.inner_text(
        "#split"
    )
    assert "Noise scale" in page.inner_text("#split")
    page.locator(".part-norms").press("Home")
    norms = t.split.norms("0")[:8]
    assert readings(page, ".part-norms") == {
        "sample 5": near(norms[5].item()),
        "the median sample": near(norms.quantile(0.5).item()),
    }


def test_a_spoiled_sample_comes_first(show):
    gate = torch.arange(8.0).sub(3).abs()
    page = show(traced(mlp(), lambda out: (out.square().sum(1) * gate).sqrt().mean(), split="samples"))
    first, second, *_ = table(page, "#part-table-0")
    assert (first["sample"], first["norm"], first["share"]) == ("3", "NaN", "·")
    assert number(second["norm"]) > 0
    page.locator(".part-norms").press("Home")
    assert readings(page, ".part-norms")["the median sample"] > 0


def test_a_refusal_and_a_side_with_no_split_are_said(show):
    model = mlp()
    with gradtap.trace(model, split="terms") as refused:
        model(torch.ones(8, 4)).backward(torch.ones(8, 4))
    page = show(gradtap.compare(refused, traced(model)))
    assert "could not be split by terms: it starts at a tensor" in page.inner_text('#split [data-side="0"]')
    assert "was not split" in page.inner_text('#split [data-side="1"]')
    assert page.locator("#part-table-0").is_hidden()


def watched(path, by, loss):
    torch.manual_seed(0)
    with gradtap.watch(model := mlp(), path, every=2, split=by):
        train(model, 7, loss=lambda model, step: loss(model(batch(step)[0] + 1)))
    return gradtap.load(path)


def test_terms_and_their_conflict_over_time(show, tmp_path):
    run = watched(tmp_path / "run", "terms", three_terms)
    page = show(run)
    assert "In the last 4 sampled steps: faint is swamped" in page.inner_text("#split")
    assert page.locator("#noise").is_hidden()
    page.select_option("#choose-term", label="against")
    page.locator(".part-norms").press("ArrowLeft")
    page.reload()
    assert is_in_sight(page.locator(".part-cosines"))
    assert readings(page, ".part-norms") == {row["name"]: near(row["norm"]) for row in rows_of(run, "term", step=4)}
    cosines = {(row["name"], row["key"]): near(row["mean"]) for row in rows_of(run, "conflict", step=4)}
    assert readings(page, ".part-cosines") == {"fit": cosines["fit", "against"], "faint": cosines["against", "faint"]}


def test_one_spike_does_not_make_a_term_swamped(show, tmp_path):
    weights = iter([1, 1, 1, 1, 1, 1, 1e4])

    def loss(out):
        fit, size = out.square().mean(), out.abs().mean()
        return next(weights) * fit + size

    run = watched(tmp_path / "run", "terms", loss)
    page = show(run)
    assert page.locator(".part-norms .curve path").count() == 2
    assert "swamped" not in page.inner_text("#split") + str(run)


def test_the_noise_scale_of_two_runs(show, tmp_path):
    a = watched(tmp_path / "a", "samples", lambda out: out.square().mean())
    b = watched(tmp_path / "b", "samples", lambda out: (out[:, 0] - 1).square().mean())
    page = show(gradtap.compare(a, b))
    page.locator("#noise").press("End")
    scales = [near(rows_of(run, "noise_scale", step=6)[0]["mean"]) for run in (a, b)]
    assert readings(page, "#noise") == {
        "A noise scale": scales[0],
        "B noise scale": scales[1],
        "A samples in a step": 16,
        "B samples in a step": 16,
    }
    assert page.locator("#part-norms-0").is_hidden()
