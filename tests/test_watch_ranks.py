import socket

import pytest
import spread
from helpers import ROOT, flat, only, problems, python
from training import assert_same_rows, rows_of

import gradtap

WAYS = ["ddp", "fsdp", "tensor", "ddp-nan", "fsdp-nan", "ddp-talking-nan", "ddp-odd"]
WAYS += ["split-terms-ddp", "split-samples-ddp", "split-terms-fsdp"]
pytestmark = pytest.mark.xdist_group("ranks")


def torchrun(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    done = python("-m", "torch.distributed.run", *options, *args)
    assert done.returncode == 0, done.stderr
    assert "GradtapWarning" not in done.stderr
    return done


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    spread.train("alone", folder / "alone")
    torchrun(ROOT / "tests/spread.py", folder, *WAYS)
    return {way: gradtap.load(folder / way) for way in ["alone", *WAYS]}


@pytest.mark.parametrize("way", ["ddp", "fsdp", "tensor"])
def test_two_ranks_give_the_statistics_of_one_process(runs, way):
    assert_same_rows(runs[way].rows(), runs["alone"].rows())
    assert not runs[way].findings
    assert gradtap.compare(runs[way], runs["alone"]).first is None
    assert "on 2 ranks" in flat(runs[way])
    (row,) = rows_of(runs[way], "grad_output", name="last", step=0)
    assert sum(count for _, count in row["histogram"]) == pytest.approx(32, abs=2)


def test_each_ranks_rows_stay_available(runs):
    assert [rows_of(runs["fsdp"], "param_grad", rank, name="first.weight")[0]["numel"] for rank in (0, 1)] == [12, 12]
    losses = [rows_of(runs["ddp"], "loss", rank)[0]["mean"] for rank in (0, 1, None)]
    assert losses[0] != losses[1]
    assert losses[2] == pytest.approx(sum(losses[:2]) / 2)
    with pytest.raises(gradtap.GradtapError, match="Its ranks are 0, 1"):
        runs["ddp"].rows(2)


def test_a_nan_is_blamed_on_its_rank_and_line(runs):
    finding = only(runs["ddp-nan"], "nonfinite")
    assert finding.step == 3
    assert "On rank 1:" in finding.message
    assert "# fragile" in finding.message


@pytest.mark.parametrize(("way", "why"), [("fsdp-nan", "sharded"), ("ddp-talking-nan", "communicates with other")])
def test_where_a_replay_could_hang_it_says_so(runs, way, why):
    finding = only(runs[way], "nonfinite")
    assert (finding.step, finding.line) == (3, None)
    assert why in finding.message
    assert "first.weight" in finding.message


def test_a_rank_that_stands_out_is_named(runs):
    found = [(finding.kind, finding.where) for finding in problems(runs["ddp-odd"])]
    assert found == [("diverging", ""), ("rank", "rank 1")]  # that rank's large targets throw the weights off


@pytest.mark.parametrize(("by", "count"), [("terms", 9), ("samples", 3)])
def test_a_split_is_that_of_one_process(runs, tmp_path, by, count):
    spread.train_split(f"split-{by}-alone", tmp_path)
    ours, theirs = (
        {
            (row["step"], row["name"], row["key"]): row["mean"] or row["norm"]
            for kind in ("term", "conflict", "noise_scale")
            for row in rows_of(run, kind)
        }
        for run in (runs[f"split-{by}-ddp"], gradtap.load(tmp_path))
    )
    assert len(ours) == count
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_sharded_parameters_are_not_split(runs):
    assert not rows_of(runs["split-terms-fsdp"], "term")
    assert "the parameters are sharded" in flat(runs["split-terms-fsdp"])
