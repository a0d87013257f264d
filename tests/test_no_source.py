"""With `--no-source` no file has a line's text, or the name of a variable."""

import json

import pytest
import torch
from helpers import Fn, leaf
from torch import nn

import gradtap

SCRIPT = """
import torch, gradtap

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)

    def forward(self, source):
        secret_hidden = self.fc(source)
        gradtap.tap(secret_hidden)
        return gradtap.tap(secret_hidden * 2, "given")

torch.manual_seed(0)
model, secret_leaf = Net(), torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(2):
    optimizer.zero_grad()
    out = model(torch.randn(8, 4))
    secret_fit = (out * secret_leaf).square().mean()
    secret_size = out.abs().mean()
    gradtap.tap(secret_size)
    secret_root = (secret_leaf * 0).sqrt().sum()
    (secret_fit + secret_size + secret_root).backward()
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return "train.py"


def assert_only_the_flag_hides(invoke, tmp_path, *args):
    """It gives what the command prints with the flag."""
    for flags in ((), ("--no-source",)):
        printed = invoke(*args, "--html", "page.html", *flags).out
        assert ("secret" in (tmp_path / "page.html").read_text("utf-8")) == (not flags)
    return printed


def test_of_a_trace(invoke, tmp_path, script):
    invoke("run", "--split", "terms", "--save", "with.json", script)
    invoke("run", "--split", "terms", "--save", "without.json", "--no-source", script)
    assert "secret" not in (tmp_path / "without.json").read_text()
    whole, bare = (gradtap.load(tmp_path / name) for name in ("with.json", "without.json"))
    assert whole.split.parts == ["secret_fit", "secret_size", "secret_root"]
    assert bare.split.parts == ["mean at train.py:20", "tap2", "sum at train.py:23"]
    assert list(bare.taps) == ["tap1", "given", "tap2"]
    assert "the gradient of secret_leaf" in whole.findings[0].message
    assert [row["norm"] for row in bare.rows()] == [row["norm"] for row in whole.rows()]
    assert gradtap.compare(bare, whole).first is None
    printed = assert_only_the_flag_hides(invoke, tmp_path, "report", "with.json", "--json", "--explain", "loss")
    assert "secret" not in printed
    assert json.loads(printed)["findings"][0]["line"] == 23
    assert_only_the_flag_hides(invoke, tmp_path, "diff", "with.json", "without.json")


def test_of_a_run(invoke, tmp_path, script):
    invoke("run", "--watch", "run", "--every", "1", "--split", "terms", script)
    printed = assert_only_the_flag_hides(invoke, tmp_path, "report", "run", "--json")
    assert "secret" not in printed
    assert {row["name"] for row in json.loads(printed)["rows"] if row["kind"] == "tap"} == {"tap1", "tap2", "tap3"}
    terms = {row["name"] for row in json.loads(printed)["rows"] if row["kind"] == "term"}
    assert terms - {"tap1", "tap2", "tap3"} == {"mean at train.py:20"}
    assert_only_the_flag_hides(invoke, tmp_path, "diff", "run", "run")


def test_a_variable_that_a_finding_quotes(tmp_path):
    def forward(m, x):
        m.secret_state = m.fc(x) * getattr(m, "secret_state", torch.ones(()))
        return m.secret_state

    with gradtap.trace(model := Fn(forward, fc=nn.Linear(4, 4))) as t:
        model(leaf(2, 4)).sum().backward()
        with pytest.raises(RuntimeError):
            model(leaf(2, 4)).sum().backward()
    assert "(`m.secret_state`)" in t.findings[0].message
    for name in ("t.json", "t.html"):
        t.save(tmp_path / name, source=False)
        assert "secret" not in (tmp_path / name).read_text("utf-8")
