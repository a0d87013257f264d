"""Every Python example in the docs runs, each page's in one namespace, and every link leads somewhere."""

import re

import pytest
from helpers import ROOT, flat

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
OPTIONAL = {"duckdb", "pandas", "polars", "lightning", "tensorboard", "accelerate", "PIL", "matplotlib"}


def without_numbers(text):
    """Rounding differs between machines, and a file's name and lines between the page and its example."""
    return flat(re.sub(r"\S+\.py:\d+|-?\d[\d.,]*(e[-+]?\d+)?|[█▌▁▂▃▄▅▆▇]", " ", text))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, (code, shown) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        for library in OPTIONAL.intersection(re.findall(r"\w+", code)):
            pytest.importorskip(library)
        (script := tmp_path / f"example{number}.py").write_text(code, "utf-8")
        exec(compile(code, str(script), "exec"), namespace)
        assert without_numbers(shown) in without_numbers(capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)", text) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []
