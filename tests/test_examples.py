"""The examples assert their own results; this runs them, and reads what they print."""

import runpy

import pytest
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
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    printed = flat(capsys.readouterr().out)
    assert printed
    for words in EXPECTED.get(path.stem, []):
        assert words in printed
