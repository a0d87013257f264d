"""Sharded, staged and replicated training on two CPU ranks gives the numbers of one process."""

import json

import pytest
import scale
from helpers import ROOT, flat, only, problems
from test_watch_ranks import torchrun
from training import assert_same_rows, rows_of, steps_of

import gradtap

WAYS = {
    "fsdp": ["fsdp", "fsdp-orig", "fsdp-spike"],
    "pipe": ["pipe-unclipped", "pipe-gpipe-unclipped", "pipe-renamed-unclipped", "pipe-spike-unclipped"],
    "zero": ["zero0", "zero1", "zero2", "zero3", "zero2-fp16", "zero3-fp16", "zero2-fp16-overflow", "zero3-spike"],
    "ddp-": ["ddp-healthy", "ddp-inputs", "ddp-late", "ddp-rate", "ddp-weights", "ddp-byhand"],
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Each family is trained when one of it is first asked for."""
    folder = tmp_path_factory.mktemp("scale")

    def run_of(way):
        if not (folder / way).exists():
            if way.startswith("alone"):
                scale.train_alone(way, folder / way)
            else:
                torchrun(ROOT / "tests/slow/scale.py", folder, *WAYS[way[:4]])
        return gradtap.load(folder / way)

    return run_of


@pytest.mark.parametrize("way", ["fsdp", "fsdp-orig", "zero0", "zero1", "zero2", "zero3"])
def test_shards_give_the_rows_of_one_process(run_of, way):
    assert_same_rows(run_of(way).rows(), run_of("alone").rows(), rel=1e-3)
    assert not run_of(way).findings


@pytest.mark.parametrize("way", ["zero2-fp16", "zero3-fp16"])
def test_deepspeeds_loss_scale_is_divided_out(run_of, way):
    assert_same_rows(run_of(way).rows(), run_of("alone").rows(), rel=3e-2)
    assert not run_of(way).findings


def test_a_step_that_deepspeed_skips_is_a_note(run_of):
    run = run_of("zero2-fp16-overflow")
    skipped = [finding.step for finding in run.findings]
    assert ({finding.kind for finding in run.findings}, skipped[0]) == ({"skipped"}, 0)
    assert steps_of(run, "applied_grad") == [step for step in range(scale.STEPS) if step not in skipped]
    assert steps_of(run, "update") == [step for step in range(0, scale.STEPS, 2) if step not in skipped]


def test_a_trace_divides_out_deepspeeds_loss_scale(tmp_path):
    ways = ["zero2-traced", "zero2-fp16-traced"]
    torchrun(ROOT / "tests/slow/scale.py", tmp_path, *ways)
    plain, scaled = (gradtap.load(tmp_path / f"{way}-0.json") for way in ways)
    assert (plain["c#0"].loss_scale, scaled["c#0"].loss_scale) == (1, 256)
    true, found = (
        [row["norm"] for row in trace.rows() if (row["name"], row["kind"]) == ("c", "grad_output")]
        for trace in (plain, scaled)
    )
    assert len(true) == 2 * scale.STEPS
    assert found == pytest.approx(true, rel=3e-2)


def test_check_takes_deepspeeds_overflow_for_routine(tmp_path):
    script = [ROOT / "tests/slow/scale.py", tmp_path, "zero2-fp16-overflow-bare"]
    torchrun("-m", "gradtap", "check", "--json", tmp_path / "found.json", *script)
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert {(finding["kind"], finding["severity"]) for finding in findings} == {("skipped", "note")}


@pytest.mark.parametrize("way", ["pipe-unclipped", "pipe-gpipe-unclipped"])
def test_stages_give_the_rows_of_one_process(run_of, way):
    assert_same_rows(run_of(way).rows(), run_of("alone-unclipped").rows(), rel=1e-3)
    assert not run_of(way).findings
    assert "2 pipeline stages" in flat(run_of(way))


def test_stages_that_use_the_same_names_stay_apart(run_of):
    run, alone = run_of("pipe-renamed-unclipped"), run_of("alone-unclipped")
    for ours, theirs in (("stage0.0.weight", "a.weight"), ("stage1.0.weight", "c.weight")):
        norms = [[row["norm"] for row in rows_of(r, "param_grad", name=n)] for r, n in ((run, ours), (alone, theirs))]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert not run.findings


@pytest.mark.parametrize("way", ["fsdp-spike", "zero3-spike", "pipe-spike-unclipped"])
def test_a_spike_has_the_whole_norm_and_the_layer(run_of, way):
    ours, alone = (only(run_of(each), "spike") for each in (way, "alone-" + way.partition("-")[2]))
    headline = alone.message.splitlines()[1].partition("median.")[0]
    assert (ours.step, ours.where) == (scale.SPIKE_AT, "a")
    assert headline in ours.message
    assert f"On rank {0 if way.startswith('pipe') else 1}:" in ours.message


@pytest.mark.parametrize(
    ("way", "step", "words"),
    [
        ("ddp-inputs", 0, "On rank 1 the inputs are"),
        ("ddp-late", 8, "as on rank 0"),
        ("ddp-rate", 5, "on rank 1 and 0.001 on rank 0"),
        ("ddp-weights", 5, "c.weight differs by 10% between ranks 0 and 1"),
    ],
)
def test_a_rank_that_differs(run_of, way, step, words):
    (finding,) = (finding for finding in problems(run_of(way)) if finding.kind != "spike")
    assert (finding.kind, finding.step) == ("rank", step)
    assert words in finding.message


@pytest.mark.parametrize("way", ["ddp-healthy", "ddp-byhand"])
def test_ranks_that_agree(run_of, way):
    assert not problems(run_of(way))
