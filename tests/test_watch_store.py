import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from forks import forked
from helpers import ROOT, flat, only
from training import Net, fragile_line, loss_of, rows_of, steps_of, train, watched

import gradtap
from gradtap import GradtapError, GradtapWarning

ENDLESS = """
import sys, training, gradtap
model = training.Net()
gradtap.watch(model, sys.argv[1], every=2)
training.train(model, 10**9, loss=lambda model, step: print(step, flush=True) or training.loss_of(model, step))
"""


def test_a_live_run_can_be_read_and_survives_a_kill(tmp_path):
    child = subprocess.Popen([sys.executable, "-c", ENDLESS, tmp_path], cwd=ROOT / "tests", stdout=subprocess.PIPE)
    try:
        while int(child.stdout.readline()) < 20:
            pass
        assert steps_of(gradtap.load(tmp_path), "loss")[:20] == list(range(20))
        time.sleep(0.1)
    finally:
        child.send_signal(signal.SIGKILL)
    begun = int([b"20", *child.communicate()[0].split()][-1])
    run = gradtap.load(tmp_path)
    assert steps_of(run, "loss")[:begun] == list(range(begun))
    assert set(steps_of(run, "update")) >= set(range(0, begun, 2))


def test_a_torn_last_record_at_any_byte(tmp_path):
    whole = watched(Net(), tmp_path, 2).rows()
    (file,) = tmp_path.glob("*.jsonl")
    content = file.read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        file.write_bytes(content[:length])
        rows = gradtap.load(tmp_path).rows()
        assert rows == whole[: len(rows)]
    assert len(rows) > len(whole) / 2


def test_a_resumed_run_continues_and_overwrites_nothing(tmp_path):
    model = Net()
    before = watched(model, tmp_path, 3, every=2).rows()
    (file,) = tmp_path.glob("*.jsonl")
    file.write_bytes(content := file.read_bytes() + b'{"type":"step","step":99,"optimizer":0,"ti')
    run = watched(model, tmp_path, 4, every=2)
    assert file.read_bytes() == content
    assert run.rows()[: len(before)] == before
    assert (steps_of(run, "loss"), steps_of(run, "update")) == (list(range(7)), [0, 2, 4, 6])


def test_a_full_disk_warns_once_and_recording_resumes_when_there_is_room(tmp_path, monkeypatch):
    write, now = os.write, []

    def cramped(file, data):
        if now and now[-1] in (2, 3, 4) and b'"' in bytes(data):
            if now[-1] == 2 and bytes(data).startswith(b"{"):
                return write(file, data[:20])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data)

    monkeypatch.setattr(os, "write", cramped)
    with pytest.warns(GradtapWarning, match="No space left") as caught:
        run = watched(Net(), tmp_path, 7, loss=lambda model, step: now.append(step) or loss_of(model, step))
    assert len(caught) == 1
    assert steps_of(run, "loss") == steps_of(run, "update") == [0, 1, 5, 6]
    assert "1 damaged line" in flat(run)


def test_other_folders_and_newer_formats_are_refused_in_one_line(tmp_path, invoke):
    assert "holds no gradtap run" in invoke("report", ".", status=2).err
    watched(Net(), tmp_path / "run", 1)
    assert "no ops to explain" in invoke("report", "run", "--explain", "last", status=2).err
    for file in (tmp_path / "run").iterdir():
        file.write_text(file.read_text().replace('"version":1', '"version":2'))
    assert "Upgrade gradtap" in invoke("report", "run", status=2).err
    with pytest.raises(GradtapError, match="Upgrade gradtap"):
        gradtap.watch(Net(), tmp_path / "run")


def test_the_sample_of_format_1_opens_whole():
    run = gradtap.load(ROOT / "tests/samples/run-v1")
    expected = json.loads((ROOT / "tests/samples/run-v1-rows.json").read_text())
    assert json.loads(json.dumps(run.rows()).replace("NaN", "null")) == expected
    assert (only(run, "nonfinite").step, only(run, "nonfinite").line) == (3, 21)
    assert only(gradtap.load(ROOT / "tests/samples/run-v1/incidents/step3-nonfinite-rank0.trace.json"), "nonfinite")


@pytest.mark.parametrize("library", ["pandas", "polars", "duckdb"])
def test_table_libraries_read_the_files_directly(tmp_path, library):
    module = pytest.importorskip(library)
    run = watched(Net(), tmp_path, 5, every=2, loss=lambda model, step: loss_of(model, step, gate=float(step < 4)))
    (file,) = tmp_path.glob("*.jsonl")
    if library == "pandas":
        table = module.read_json(file, lines=True, precise_float=True).query("type == 'sample'")
        found = table.explode(["name", "kind", "norm"])[["step", "name", "kind", "norm"]].values.tolist()
    elif library == "polars":
        table = module.read_ndjson(file, infer_schema_length=None).filter(type="sample")
        found = table.select("step", "name", "kind", "norm").explode("name", "kind", "norm").rows()
    else:
        query = "select step, unnest(name), unnest(kind), unnest(norm) from read_json(?) where type = 'sample'"
        found = module.execute(query, [str(file)]).fetchall()
    expected = [(r["step"], r["name"], r["kind"], r["norm"]) for r in run.rows() if r["histogram"] is not None]
    assert [tuple(row) for row in found if row[0] < 4] == [row for row in expected if row[0] < 4]
    assert len(found) == len(expected)


def test_the_report_of_a_run(tmp_path, invoke):
    model = Net()
    with gradtap.watch(model, tmp_path / "run", every=2):
        train(model, 6, loss=lambda model, step: loss_of(model, step, gate=float(step < 5)))
        text = invoke("report", "run").out
    assert max(map(len, text.splitlines())) <= 80
    assert all(word in flat(text) for word in ["Steps 0 to 5, 3 of them sampled", "gradient norm", "last", "!", "sqrt"])
    document = json.loads(invoke("report", "run", "--json").out)
    assert document["findings"][0]["step"] == 5
    assert len(document["rows"]) == len(gradtap.load(tmp_path / "run").rows())


def test_the_command_watches_an_unchanged_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, training\n"
        "torch.manual_seed(0)\n"
        "model = training.Net()\n"
        "training.train(model, 7, loss=lambda m, step: training.loss_of(m, step, gate=float(step < 5)))\n"
        "print(model.last.bias.tolist())\n"
    )
    command = ["-m", "gradtap", "run", "--watch", "run", "--every", "3", "--strict", script]
    done = forked(*command, cwd=tmp_path)
    assert done.returncode == 1
    assert "Steps 0 to 6" in flat(done.stderr)
    run = gradtap.load(tmp_path / "run")
    assert [row["step"] for row in rows_of(run, "grad_output", name="Net")] == [0, 3, 6]
    assert (only(run, "nonfinite").step, only(run, "nonfinite").line) == (5, fragile_line())


def test_a_file_of_zeros_does_not_hide_the_rest(tmp_path):
    rows = watched(Net(), tmp_path, 2).rows()
    (tmp_path / "rank0-0001.jsonl").write_bytes(bytes(9000))
    assert gradtap.load(tmp_path).rows() == rows
    assert "1 damaged line" in flat(gradtap.load(tmp_path))
