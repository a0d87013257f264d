"""The examples assert their own results; this runs them, and reads what they print."""

import pytest
from forks import forked
from helpers import ROOT, flat

EXPECTED = {
    "last_op_only": ["hands the gradient on", "scales by s(1-s)", "maps back through the transposed kernel"],
    "equal_variances": [
        "copies the gradient to both sides",
        "correlation 1.00, so the variance is 4 times",
        "(2 times",
    ],
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(path):
    """An example may change its process for good, as deep nesting does, which starts the engine's threads."""
    if "import transformers" in path.read_text(encoding="utf-8"):
        pytest.importorskip("transformers")
    done = forked(path)
    assert done.returncode == 0, done.stderr
    assert "GradtapWarning" not in done.stderr
    assert done.stdout
    for words in EXPECTED.get(path.stem, []):
        assert words in flat(done.stdout)
