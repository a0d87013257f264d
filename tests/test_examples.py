"""The examples assert their own results; this runs them, and reads what they print."""

import pytest
from helpers import ROOT, flat, python

EXPECTED = {
    "last_op_only": ["hands the gradient on", "scales by s(1-s)", "maps back through the transposed kernel"],
    "equal_variances": [
        "copies the gradient to both sides",
        "correlation 1.00, so the variance is 4 times",
        "(2 times",
    ],
}


# An example may change its process for good, as deep nesting does, which starts the engine's threads. So each runs in a
# fork, of one process that has imported torch for all.
IN_FORKS = """
import contextlib, multiprocessing, pathlib, runpy, sys
import torch._dynamo

def run(path):
    with open(pathlib.Path(sys.argv[1], path.stem), "w", encoding="utf-8") as out, contextlib.redirect_stdout(out):
        sys.argv = [str(path)]
        runpy.run_path(str(path), run_name="__main__")

for path in map(pathlib.Path, sys.argv[2:]):
    child = multiprocessing.get_context("fork").Process(target=run, args=[path])
    child.start()
    child.join()
    print(path.stem, child.exitcode)
"""
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("printed")
    return folder, python("-c", IN_FORKS, folder, *EXAMPLES)


@pytest.mark.xdist_group("examples")
@pytest.mark.parametrize("name", [path.stem for path in EXAMPLES])
def test_example(name, ran):
    if "import transformers" in (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8"):
        pytest.importorskip("transformers")
    folder, done = ran
    assert f"{name} 0" in done.stdout.splitlines(), done.stderr
    assert "GradtapWarning" not in done.stderr
    printed = flat((folder / name).read_text(encoding="utf-8"))
    assert printed
    for words in EXPECTED.get(name, []):
        assert words in printed
