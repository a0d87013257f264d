"""Imports go one way: a part of gradtap imports only from the rows below its own."""

import ast

import pytest
from helpers import ROOT, python

LAYERS = [
    "__main__",
    "_cli",
    "_demo extras",
    "__init__",
    "_trainers _tap rules",
    "_watch _attribution _compare _load",
    "_trace _run",
    "_addresses _parts",
    "_traced",
    "_diagnose _split _rewrite _output",
    "_capture _analysis",
    "_calls",
    "_ops",
    "_measure _store",
    "_torch",
    "_findings",
    "_errors _words _records",
]
DEPTH = {part: depth for depth, row in enumerate(LAYERS) for part in row.split()}
PACKAGE = ROOT / "src" / "gradtap"
FILES = sorted(PACKAGE.rglob("*.py"))


def parts_imported(code):
    """Wherever the import stands: in a function, or under TYPE_CHECKING."""
    modules = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    paths = [f"{module}.__init__".split(".") for module in modules]
    return {path[1] for path in paths if path[0] == "gradtap"}


def upward_imports(part, code):
    allowed = {part, "extras"} if part == "__init__" else {part}  # the package names its public modules
    return sorted(other for other in parts_imported(code) - allowed if DEPTH[other] <= DEPTH[part])


def test_imports_go_down():
    found = {}
    for file in FILES:
        path = file.relative_to(PACKAGE)
        if upward := upward_imports(path.parts[0].removesuffix(".py"), file.read_text("utf-8")):
            found[path.as_posix()] = upward
    assert found == {}


@pytest.mark.parametrize(
    "code",
    [
        "from gradtap._diagnose.checks import CHECKS",
        "def late():\n    from gradtap import _analysis",
        "if TYPE_CHECKING:\n    import gradtap._trace",
    ],
)
def test_a_planted_import_is_caught(code):
    assert upward_imports("_capture", code)


def test_analysis_imports_no_torch():
    modules = [f"gradtap._analysis.{file.stem}" for file in (PACKAGE / "_analysis").glob("[a-z]*.py")]
    assert python("-c", f"import sys, {', '.join(modules)}; print('torch' in sys.modules)").stdout == "False\n"


def test_each_class_name_means_one_thing():
    homes = {}
    for file in FILES:
        for node in ast.parse(file.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes.setdefault(node.name, []).append(file.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
