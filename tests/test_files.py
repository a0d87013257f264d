import json
import math

import pytest
import torch
from helpers import ROOT, flat, leaf, mlp

import gradtap
from gradtap import GradtapError


@pytest.fixture
def t():
    model = mlp()
    with gradtap.trace(model) as t:
        for factor in (1, math.inf):
            (gradtap.tap(model(leaf(2, 4)), "out") * factor).sum().backward()
        gradtap.tap(torch.randn(3, dtype=torch.complex64, requires_grad=True), "z").abs().sum().backward()
    return t


def test_a_saved_trace_reads_like_the_live_one(t, tmp_path):
    t.save(tmp_path / "t.json")
    json.loads((tmp_path / "t.json").read_text(), parse_constant=pytest.fail)
    loaded = gradtap.load(tmp_path / "t.json")
    assert loaded.rows() == t.rows()
    assert str(loaded) == str(t)
    assert [loaded.explain(name) for name in ("#0", "out#1")] == [t.explain(name) for name in ("#0", "out#1")]
    with pytest.raises(GradtapError, match="no tensors"):
        _ = loaded["0#0"].grad_input


def test_source_text_can_be_left_out(t, tmp_path):
    t.save(tmp_path / "t.json", source=False)
    assert "leaf(2, 4)" not in (tmp_path / "t.json").read_text()
    assert "test_files.py" in gradtap.load(tmp_path / "t.json").explain("#0")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not a gradtap trace"),
        (lambda text: '{"a": 1}', "not a gradtap trace"),
        (lambda text: '{"a":' * 100_000, "not a gradtap trace"),
        (lambda text: text[:500], "cut short"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2.*Upgrade gradtap"),
        (lambda text: text.replace('"numel":8', '"numel":"x"'), "damaged.*numel"),
        (lambda text: text.replace('"parent":0', '"parent":999'), "damaged"),
    ],
)
def test_a_bad_file_gets_one_clear_line(t, tmp_path, damage, message):
    t.save(path := tmp_path / "t.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(GradtapError, match=message) as error:
        gradtap.load(path)
    assert "\n" not in str(error.value)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save(mlp(), tmp_path / "model.pt")
    with pytest.raises(GradtapError, match="not a gradtap trace"):
        gradtap.load(tmp_path / "model.pt")


def test_a_path_that_cant_be_written(t, tmp_path):
    with pytest.raises(GradtapError, match="Can't write"):
        t.save(tmp_path)


def test_the_sample_of_format_1_opens():
    t = gradtap.load(ROOT / "tests/samples/trace-v1.json")
    assert [call.address for call in t.calls] == ["", "0", "1", "2"]
    assert t.rows()[0]["norm"] == pytest.approx(math.sqrt(0.5))
    assert "s(1-s)" in flat(t.explain("1"))


def test_the_samples_with_a_split_open():
    by_terms, by_samples, run = (
        gradtap.load(ROOT / "tests/samples" / name)
        for name in ("trace-v1-terms.json", "trace-v1-samples.json", "run-v1-split")
    )
    assert by_terms.split.parts == ["fit", "size"]
    assert by_terms.split.norms().tolist() == pytest.approx([9.056887, 1.184610])
    assert by_samples.split.norms().tolist() == pytest.approx([2.138993, 2.565083, 3.268555, 2.654115])
    assert sum(row["bytes"] for row in by_terms.memory()) == 80
    norms = [row["norm"] for row in run.rows() if row["kind"] in ("term", "conflict", "noise_scale")]
    assert norms == pytest.approx([9.056887, 1.184610, 0.9998566, 0.1400708])
