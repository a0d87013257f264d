"""Puts a page's data, scripts and styles into one file."""

import html
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from gradtap._records import FindingRecord, TraceRecord
from gradtap._store.files import jsonable, write_whole

if TYPE_CHECKING:
    from gradtap._analysis.compare import Difference
    from gradtap._analysis.ranks import View

# What a page is to show. It becomes the page's data only in `render`, which knows whether source may be quoted.
Subject = dict[str, Any]

_SHARED_SCRIPTS = (
    "vendor/d3.min vendor/plot.min words dom selection findings search table axes pointer curves terms contents"
)
_OWN_SCRIPTS = {
    "trace": "model path edges flow tree calls depth detail parameters split icicle memory main",
    "run": "model timeline overview split blocks heat layers histogram layer ranks main",
}


def is_page(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".html", ".htm"))


def of_traces(
    traces: list[tuple[TraceRecord, list[FindingRecord]]],
    difference: "Difference | None" = None,
    files: Sequence[PurePath] = (),
) -> Subject:
    return {"kind": "trace", "results": traces, "difference": difference, "files": files}


def of_runs(runs: list[tuple["View", list[FindingRecord]]], difference: "Difference | None" = None) -> Subject:
    return {"kind": "run", "results": runs, "difference": difference}


def render(subject: Subject, *, source: bool = True) -> str:
    import jinja2

    from gradtap._output.page import content

    kind = subject["kind"]
    if kind == "trace":
        page = content.of_traces(subject["results"], subject["difference"], subject["files"], source=source)
    else:
        page = content.of_runs(subject["results"], subject["difference"], source=source)
    page = jsonable(page)
    scripts = [*_SHARED_SCRIPTS.split(), *(f"{kind}/{name}" for name in _OWN_SCRIPTS[kind].split())]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_asset("page.html")).render(
        page=page,
        has_source=source,
        data=json.dumps(page, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_asset("page.css"),
        scripts=[_asset(f"{name}.js") for name in scripts],
    )


def _asset(name: str) -> str:
    file = resources.files(__package__) / "assets"
    for part in name.split("/"):
        file = file / part
    return file.read_text("utf-8")


def save(path: str | os.PathLike[str], subject: Subject, *, source: bool) -> None:
    write_whole(path, render(subject, source=source).encode())


def framed(subject: Subject) -> str:
    """For a notebook, whose own styles and scripts must stay apart from the page's."""
    style = "width:100%;height:760px;border:1px solid #8884;border-radius:6px;resize:vertical"
    page = html.escape(render(subject))
    return f'<iframe title="gradtap" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
