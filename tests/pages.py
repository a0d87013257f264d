"""Reads a page in a browser as a person would, and makes models to show there."""

import itertools

import pytest
import torch
from helpers import Fn, leaf
from torch import nn

import gradtap

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 900, "height": 700}
# Its top lines are in the window, and neither a box that scrolls nor a bar hides them.
IS_IN_SIGHT = """element => {
    const box = element.getBoundingClientRect();
    const ends = [box.top + 3, Math.min(box.bottom - 3, box.top + 150)];
    return box.height > 0 && ends.every((y) => element.contains(document.elementFromPoint(box.left + 12, y)));
}"""


def resize(page, size):
    page.set_viewport_size(size)
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")


def is_in_sight(locator):
    return locator.evaluate(IS_IN_SIGHT)


def number(text):
    return float((text if isinstance(text, str) else text.inner_text()).replace(",", ""))


def near(value):
    """As the page rounds it."""
    return pytest.approx(value, rel=0.05 if abs(value) < 1e-3 or abs(value) >= 1e5 else 0.006)


def table(page, selector):
    """The rows that are drawn, each by the headings of its columns."""
    return page.locator(selector).evaluate(
        """table => {
            const texts = (row) => [...row.cells].map((cell) => cell.textContent.replace(/[▾▸▲▼⚑]/g, "").trim());
            const heads = texts(table.tHead.rows[0]);
            const rows = [...table.tBodies[0].rows].filter((row) => row.cells.length === heads.length);
            return rows.map((row) => Object.fromEntries(texts(row).map((text, at) => [heads[at], text])));
        }"""
    )


def chosen_row(page, selector):
    rows = page.locator(f"{selector} tbody tr:not(.more)")
    place = rows.evaluate_all("rows => rows.findIndex((row) => row.ariaSelected === 'true')")
    assert place >= 0
    return table(page, selector)[place]


def call(page, key):
    return page.locator(f'#tree tr[data-call="{key}"]')


def centres(locator):
    """Of marks on a chart, in the window, from the left."""
    boxes = locator.evaluate_all("marks => marks.map((mark) => mark.getBoundingClientRect().toJSON())")
    return sorted((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes)


def flags(page, selector):
    return page.locator(f"{selector} g.flag > *, {selector} div.flag").evaluate_all(
        "all => all.map((f) => f.ariaLabel)"
    )


def follow(page, words=""):
    """Clicks "show" on the first finding whose heading has these words, and gives what is then marked."""
    page.locator("#findings details").evaluate_all("all => all.forEach((more) => more.open = true)")
    page.locator("#findings h3", has_text=words).first.locator("button").click()
    return page.locator(".evidence")


def overlaps(locator):
    boxes = sorted(
        locator.evaluate_all("all => all.map((text) => text.getBoundingClientRect().toJSON())"),
        key=lambda box: box["x"],
    )
    assert len(boxes) > 1
    return [(a, b) for a, b in itertools.pairwise(boxes) if a["right"] > b["left"]]


def residual():
    block = lambda: Fn(lambda m, x: m.act(m.fc(x) + x), fc=nn.Linear(4, 4), act=nn.ReLU())  # noqa: E731
    return nn.Sequential(nn.Linear(4, 4), block(), block())


def encoder(blocks, attend=lambda scores, block: scores):
    """Named as BERT is."""

    def attention(index):
        def forward(m, x):
            scores = attend(m.query(x) @ m.key(x).T, index)
            return scores.softmax(-1) @ m.value(x)

        inner = Fn(forward, query=nn.Linear(4, 4), key=nn.Linear(4, 4), value=nn.Linear(4, 4))
        outer = Fn(lambda m, x: m.output(m.self(x) + x), output=nn.LayerNorm(4))
        outer.self = inner
        return outer

    layers = [
        Fn(lambda m, x: m.dense(y := m.attention(x)) + y, attention=attention(index), dense=nn.Linear(4, 4))
        for index in range(blocks)
    ]
    stack = Fn(lambda m, x: m.layer(x), layer=nn.Sequential(*layers))
    return Fn(lambda m, x: m.bert(x), bert=Fn(lambda m, x: m.encoder(x), encoder=stack))


def traced(model, loss=lambda out: out.square().sum(), **options):
    torch.manual_seed(1)
    with gradtap.trace(model, **options) as t:
        loss(model(leaf(8, 4))).backward()
    return t


def as_ranks(folder, *runs):
    """Makes one run of several ranks out of the folders of runs of one process each."""
    folder.mkdir()
    for rank, run in enumerate(runs):
        place = f'"rank":{rank},"world_size":{len(runs)},"batch":{rank},"batches":{len(runs)}'
        text = (run / "rank0-0000.jsonl").read_text().replace('"rank":0,"world_size":1,"batch":0,"batches":1', place)
        (folder / f"rank{rank}-0000.jsonl").write_text(text)
    return gradtap.load(folder)
