"""The command, against plain Python."""

import json
import textwrap

import pytest
from forks import forked
from helpers import ROOT, flat, python

import gradtap

TRAIN = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
with torch.no_grad():
    model(torch.randn(1, 4))
for step in range(3):
    optimizer.zero_grad()
    for _ in range(2):
        loss = model(torch.randn(step + 2, 4)).square().mean()
        loss.backward()
    optimizer.step()
    print(loss.item().hex())
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *options, args=(), start=forked):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        return start("-m", "gradtap", "run", *options, "train.py", *args, cwd=tmp_path)

    return run


def batch_sizes(path):
    rows = gradtap.load(path).rows()
    return [row["numel"] for row in rows if row["kind"] == "grad_output" and row["name"] == "Sequential"]


def test_a_script_behaves_as_under_python(run, tmp_path):
    (tmp_path / "sibling.py").write_text("VALUE = 7")
    tail = "import sibling, __main__\nprint(sys.argv, __name__, __file__, sys.path[0], __main__.model)\nsys.exit(3)"
    traced = run(TRAIN + tail, args=["--step", "x", "--", "-h"], start=python)
    plain = python("train.py", "--step", "x", "--", "-h", cwd=tmp_path)
    assert (traced.stdout, traced.returncode) == (plain.stdout, 3)
    assert "Sequential.1#0" in traced.stderr
    assert "blocks" in traced.stderr
    assert "\x1b" not in traced.stderr
    assert max(map(len, traced.stderr.splitlines()[:-1])) <= 80


def test_step_stop_and_save(run, tmp_path):
    result = run(TRAIN, "--step", "1", "--stop", "--save", "t.json")
    assert (result.returncode, len(result.stdout.split())) == (0, 1)
    assert batch_sizes(tmp_path / "t.json") == [3, 3]


def test_with_no_optimizer_a_step_is_a_backward_and_native_hooks_work(run, tmp_path):
    source = """
        import torch
        from torch import nn
        class Net(nn.Module):
            def forward(self, x):
                return nn.Sigmoid()(x) + 1
        model = nn.Sequential(Net())
        model[0].register_full_backward_hook(lambda m, i, o: print(i))
        for size in (1, 2, 3):
            model(torch.zeros(size, requires_grad=True)).sum().backward()
    """
    result = run(source, "--step", "1", "--save", "t.json")
    assert result.stdout.count("0.2500") == 6
    assert batch_sizes(tmp_path / "t.json") == [2]
    assert "Sigmoid" in result.stderr


def test_a_step_that_the_scaler_skips_counts(run, tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 1))
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        for size, factor in [(1, 1), (2, 1e38), (3, 1), (4, 1)]:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(size, 4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    run(source, "--step", "2", "--save", "t.json")
    assert batch_sizes(tmp_path / "t.json") == [3]


def test_a_script_that_raises_keeps_its_traceback_and_gets_its_report(run, tmp_path):
    source = """
        import torch
        w = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([w])
        (w * 2).sum().backward()
        raise ValueError("boom")
    """
    result = run(source)
    assert result.returncode == 1
    assert python("train.py", cwd=tmp_path).stderr in result.stderr
    assert "the constant 2" in result.stderr


def test_strict_lets_findings_decide_the_status(run):
    faulty = TRAIN.replace(".square().mean()", ".sqrt().mean()")
    assert [run(source, "--strict").returncode for source in (TRAIN, faulty)] == [0, 1]


def test_findings_are_printed_when_the_script_dies_in_the_next_step(run):
    source = """
        import torch
        cell, state = torch.nn.GRUCell(2, 2), None
        optimizer = torch.optim.SGD(cell.parameters())
        for step in range(3):
            state = cell(torch.randn(1, 2), state)
            state.sum().backward()
            optimizer.step()
    """
    result = run(source)
    assert result.returncode == 1
    assert "error: freed" in result.stderr.split("the script failed in step 1")[1]


def test_a_module_in_an_ascii_terminal(tmp_path):
    (tmp_path / "job.py").write_text(TRAIN + "print(sys.argv[1:], __name__)")
    result = python("-m", "gradtap", "run", "-m", "job", "--lr", "1", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert "['--lr', '1'] __main__" in result.stdout
    assert "->" in result.stderr
    assert "\\u" not in result.stderr


def test_a_step_past_the_end(run):
    assert "step 9 was not traced: the script ended after 3 steps" in run(TRAIN, "--step", "9").stderr


def test_report(invoke):
    sample = ROOT / "tests/samples/trace-v1.json"
    assert "Sigmoid" in invoke("report", sample).out
    assert "s(1-s)" in flat(invoke("report", sample, "--explain", "1").out)
    rows = json.loads(invoke("report", sample, "--json").out, parse_constant=pytest.fail)["rows"]
    assert [row["norm"] for row in rows] == [row["norm"] for row in gradtap.load(sample).rows()]


@pytest.mark.parametrize(
    "args",
    [
        ["run", "missing.py"],
        ["run", "-m", "no_such_module"],
        ["report", "missing.json"],
        ["report", ROOT / "README.md"],
        ["report", ROOT / "tests/samples/trace-v1.json", "--explain", "7"],
    ],
)
def test_bad_input_gets_one_line_and_a_status(invoke, args):
    result = invoke(*args, status=2)
    assert len(result.err.splitlines()) == 1
    assert not result.out


def test_demo(invoke):
    printed = invoke("demo").out
    assert "blocks.1.relu" in printed
    assert "out += x" in printed
    assert "error: loss" in printed


def test_a_backward_that_builds_a_graph_ends_no_step_and_a_caught_stop_comes_again(run, tmp_path):
    source = """
    import torch
    x = torch.ones(2, requires_grad=True)
    for step in range(3):
        try:
            (slope,) = torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)
            slope.sum().backward()
            print("went on")
        except:
            print("caught")
    """
    result = run(source, "--stop", "--save", "t.json")
    assert result.stdout.split() == ["caught"] * 3
    assert result.stderr.count("caught --stop") == 1
    assert len(gradtap.load(tmp_path / "t.json").passes) == 2


def test_an_optimizer_that_never_steps_is_named_as_the_reason(run):
    assert "never called its step()" in run(TRAIN.replace("optimizer.step()", "pass"), "--step", "1").stderr


def test_an_exit_after_the_last_step_is_no_failure_in_a_step(run):
    result = run(TRAIN + "sys.exit('bye')", start=python)  # in a fork, Triton reports frozen objects as leaks at exit
    assert (result.returncode, result.stderr.split()[-1]) == (1, "bye")
    assert "failed in step" not in result.stderr


TWO_THREADS = """
import sys, threading, torch
sys.setswitchinterval(1e-5)
both = threading.Barrier(2)
def train():
    model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)])
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        if not step:
            both.wait()
    print("done", end="")
threads = [threading.Thread(target=train) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""


@pytest.mark.parametrize("command", ["check", "run", "run --watch run"])
def test_two_loops_at_once_run_to_their_end(tmp_path, command):
    (tmp_path / "train.py").write_text(TWO_THREADS)
    done = forked("-m", "gradtap", *command.split(), "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "donedone")
    assert "two threads ran backward passes" in flat(done.stderr)
