"""The icicle of saved memory."""

import pytest
import torch
from helpers import Fn, leaf
from pages import NARROW, is_in_sight, table, traced
from torch import nn

import gradtap
from gradtap._output.page import traces
from gradtap._words import size

pytestmark = pytest.mark.xdist_group("page")


def widening(m, x):
    wide = x.repeat(1, 64).exp()
    return m.inner(wide)


def model():
    return nn.Sequential(nn.Tanh(), Fn(widening, inner=nn.Sequential(nn.Linear(256, 128), nn.GELU())))


def cell(page, name, side=0):
    return page.locator(f'#memory [data-side="{side}"] [data-module="{name}"]')


def held(rows, name=""):
    return sum(row["bytes"] for row in rows if row["address"].startswith(name))


def test_cells_are_as_wide_as_their_bytes_and_a_click_zooms(show):
    t = traced(model())
    rows, page = t.memory(), show(t, NARROW)
    page.locator("#contents").get_by_role("button", name="Saved memory").click()
    assert is_in_sight(page.locator(".icicle"))
    width = page.locator(".icicle").bounding_box()["width"]
    for name in ("0", "1", "1.inner.1"):
        assert cell(page, name).bounding_box()["width"] == pytest.approx(width * held(rows, name) / held(rows), abs=1)
    saved, _, line = page.locator("#line-table-0 tbody tr").first.locator("td").all_inner_texts()
    assert saved == "8 KiB"
    assert line.endswith("wide = x.repeat(1, 64).exp()\nexp: float32 [8, 256]")
    page.locator(".cell.of-line", has_text="exp").hover()
    assert f"8 KiB, {8192 / held(rows):.0%} of all" in page.inner_text("#tip")
    cell(page, "1.inner").click()
    page.reload()
    assert is_in_sight(page.locator(".icicle"))
    assert cell(page, "1.inner").bounding_box()["width"] == pytest.approx(width, abs=1)
    assert [row["saved"] for row in table(page, "#line-table-0")] == [size(held(rows, "1.inner"))]
    page.locator(".trail").get_by_role("button", name="all").click()
    assert page.locator(".cell").first.inner_text() == f"all {size(held(rows))}"


def test_each_pass_has_its_own_and_two_traces_share_a_scale(show):
    def run(*batches):
        with gradtap.trace(net := model()) as t:
            for batch in batches:
                net(leaf(batch, 4)).sum().backward()
            net(leaf(1, 4))
        return t

    a, b = run(2, 4), run(8, 8)
    page = show(gradtap.compare(a, b))
    for number in (1, 0):
        page.select_option("#pass", index=number)
        assert page.locator(".cell").first.inner_text() == f"all {size(held(a.passes[number].memory()))}"
    widths = [cell(page, "1", side).bounding_box()["width"] for side in (0, 1)]
    assert widths[1] == pytest.approx(4 * widths[0], abs=1)
    assert f"Another {size(held(a.memory()) // 7)} was saved by ops that no backward" in page.inner_text("#memory")


def test_a_forward_alone_has_its_memory_and_thinning_loses_no_byte(show, monkeypatch):
    monkeypatch.setattr(traces, "_MOST_HOLDERS", 3)
    with pytest.warns(gradtap.GradtapWarning), gradtap.trace(net := model()) as t:
        net(torch.ones(8, 4, requires_grad=True))
    page = show(t)
    assert is_in_sight(page.locator(".icicle"))
    assert page.locator("[data-module]").all_inner_texts() == [
        f"(model) {size(held(t.memory()))}",
        f"1 {size(held(t.memory(), '1'))}",
    ]
    assert "the 3 smallest modules count in those around them" in page.inner_text("#memory")
