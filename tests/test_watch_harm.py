"""A replay can't affect a healthy run, and a watch's memory stays flat."""

import contextlib
import gc
import itertools
import math
import os
import signal
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
from helpers import Fn, line_marked, mlp, only
from torch import nn
from training import Net, assert_same_rows, batch, fragile_line, loss_of, rows_of, train

import gradtap
from gradtap._watch import child

forks = pytest.mark.skipif(not child.can_fork(), reason="needs fork")


def spiking(model, step):
    x, y = batch(step)
    return nn.functional.mse_loss(model(x * (50 if step == 7 else 1)), y)


def train_to_spike(model, path, loss=spiking, **options):
    with gradtap.watch(model, path, **options) if path else contextlib.nullcontext():
        train(model, 9, torch.optim.SGD(model.parameters(), 1e-4), loss)


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setattr(child, "can_fork", lambda: False)


@forks
def test_state_that_nothing_could_put_back(tmp_path):
    def run(path):
        torch.manual_seed(0)
        losses, counter, mean = [], itertools.count(1), numpy.zeros(4, "float32")
        noise, lock = torch.quasirandom.SobolEngine(4), threading.RLock()

        def forward(m, x):
            with lock:
                mean[:] += x.numpy().mean(0) / next(counter)
                y = m.fc(x - torch.tensor(mean) / 100 + noise.draw(len(x)))
            losses.append(y.square().mean())
            return y

        model = Fn(forward, fc=nn.Linear(4, 2))
        with lock:
            train_to_spike(model, path, lambda m, step: spiking(m, step) + losses.pop())
        return model.fc.weight.tolist(), losses, next(counter)

    assert run(tmp_path) == run(None)
    assert len(only(gradtap.load(tmp_path), "spike")._record.saved) == 2


@forks
@pytest.mark.parametrize("effect", ["reads a file", "appends to a file", "writes shared memory", "signals"])
def test_effects_outside_the_process(tmp_path, effect):
    path, shared, handled = tmp_path / "data", torch.zeros(()).share_memory_(), []
    path.write_bytes(bytes(20))

    def append():
        with open(path, "ab") as file:
            file.write(b"x")

    with open(path, "rb", buffering=0) as file:
        act, count = {
            "reads a file": (lambda: file.read(1), file.tell),
            "appends to a file": (append, lambda: path.stat().st_size - 20),
            "writes shared memory": (lambda: shared.add_(1), lambda: int(shared)),
            "signals": (lambda pid=os.getpid(): os.kill(pid, signal.SIGUSR1), lambda: len(handled)),  # noqa: B008
        }[effect]
        if effect == "writes shared memory" and not os.path.exists("/proc/self/maps"):
            pytest.skip("only Linux lists shared memory")
        before = signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))
        try:
            train_to_spike(Fn(lambda m, x: (act(), m.fc(x))[1], fc=nn.Linear(4, 2)), tmp_path / "run")
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert count() == 9
    assert only(gradtap.load(tmp_path / "run"), "spike").step == 7


@forks
def test_a_forward_that_waits_for_another_thread_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "PATIENCE", 0.2)
    parent, never = os.getpid(), threading.Event()
    model = Fn(lambda m, x: m.fc(x) if os.getpid() == parent else never.wait(), fc=nn.Linear(4, 2))
    train_to_spike(model, tmp_path)
    assert "waits for a lock" in only(gradtap.load(tmp_path), "spike").message


@pytest.mark.usefixtures("no_fork")
@pytest.mark.parametrize(("replay", "forwards"), [("safe", 9), ("never", 9), ("always", 10)])
def test_with_no_fork_a_spike_is_replayed_only_on_request(tmp_path, replay, forwards):
    def run(path):
        torch.manual_seed(0)
        model, calls = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 2)), itertools.count()
        model.register_forward_hook(lambda *_: [next(calls)].clear())
        train_to_spike(model, path, replay=replay)
        return [parameter.tolist() for parameter in model.parameters()], next(calls)

    assert run(tmp_path) == (run(None)[0], forwards)
    finding = only(gradtap.load(tmp_path), "spike")
    assert (finding.where, "The input 'input' is" in finding.message) == (
        ("", False) if replay == "never" else ("0", True)
    )


@pytest.mark.usefixtures("no_fork")
def test_with_no_fork_a_nan_is_replayed_once_the_run_is_lost(tmp_path):
    model, calls = Net(), itertools.count()
    model.register_forward_hook(lambda *_: [next(calls)].clear())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradtap.watch(model, tmp_path):
        for step in range(8):
            optimizer.zero_grad()
            loss_of(model, step, gate=float(step not in (4, 7))).backward()
            for parameter in model.parameters() if step == 4 else ():
                parameter.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
    found = {finding.step: finding.line for finding in gradtap.load(tmp_path).findings if finding.kind == "nonfinite"}
    assert (found, next(calls)) == ({4: None, 7: fragile_line()}, 9)


@pytest.mark.usefixtures("no_fork")
def test_a_replay_copies_no_frozen_weight(tmp_path):
    addresses = set()
    frozen = nn.Linear(4, 4).requires_grad_(False)
    frozen.register_forward_hook(lambda module, *_: addresses.add(module.weight.data_ptr()))
    train_to_spike(nn.Sequential(frozen, nn.Linear(4, 2)), tmp_path, replay="always")
    assert list(tmp_path.glob("incidents/*.trace.json"))
    assert addresses == {frozen.weight.data_ptr()}


@pytest.mark.parametrize("replay", ["safe", "always"])
@pytest.mark.parametrize(("odd", "where"), [("input", "0"), ("target", "loss")])
def test_a_spike_names_its_row(tmp_path, monkeypatch, odd, where, replay):
    monkeypatch.setattr(child, "can_fork", lambda: False)

    def loss(model, step):
        x, y = batch(step)
        (x if odd == "input" else y)[5] *= 400 if step == 7 else 1
        return nn.functional.mse_loss(model(x), y)

    train_to_spike(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), tmp_path, loss, replay=replay)
    finding = only(gradtap.load(tmp_path), "spike")
    assert finding.where == where
    assert f"Row 5 of the {'input' if odd == 'input' else 'output'}" in finding.message


def test_with_no_replay_a_spike_names_the_layer_where_it_begins(tmp_path):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)], nn.Linear(4, 2))
    steps = itertools.count()

    def amplify(module, args, output):
        output.register_hook(lambda grad, factor=1000 if next(steps) == 7 else 1: grad * factor)  # noqa: B008

    model[1].register_forward_hook(amplify)
    train_to_spike(model, tmp_path, loss_of, replay="never")
    assert only(gradtap.load(tmp_path), "spike").where == "1"


def test_spike_sets_the_factor(tmp_path):
    def loss(model, step):
        return loss_of(model, 0) * (4 if step == 7 else 1)

    for spike, steps in ((3, [7]), (10, []), (math.inf, [])):
        train_to_spike(nn.Linear(4, 2), tmp_path / str(spike), loss, spike=spike, replay="never")
        assert [finding.step for finding in gradtap.load(tmp_path / str(spike)).findings] == steps


@pytest.mark.parametrize("own_loss", [False, True])
def test_the_gradient_of_the_logits_is_not_kept(tmp_path, own_loss):
    storages = []

    def forward(m, x):
        logits = m.head(x)
        logits.register_hook(lambda grad: storages.append(weakref.ref(grad.untyped_storage())))
        return {"loss": logits.logsumexp(1).mean(), "logits": logits} if own_loss else logits

    model = Fn(forward, head=nn.Linear(4, 20_000))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gradtap.watch(model, tmp_path, every=3):
        for part in range(16):
            result = model(batch(part)[0])
            assert not any(storage() for storage in storages)
            (result["loss"] if own_loss else result.logsumexp(1).mean()).backward()
            assert sum(storage() is not None for storage in storages) == (not own_loss)
            if part % 4 == 3:
                optimizer.step(), optimizer.zero_grad()


def test_a_nan_in_a_micro_batch_whose_grad_outputs_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("gradtap._watch.guard.on_host", lambda tensor: False)
    monkeypatch.setattr("gradtap._watch.pending._UNUSUAL", math.nan)
    model = Fn(lambda m, x: (m.fc(x).square() * x[:, :1].abs()).sqrt(), fc=nn.Linear(4, 2))  # born
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gradtap.watch(model, tmp_path):
        for part in range(20):
            model(batch(part)[0] * (part != 17)).sum().backward()
            if part % 4 == 3:
                optimizer.step(), optimizer.zero_grad()
    assert only(gradtap.load(tmp_path), "nonfinite").line == line_marked("born")


@pytest.mark.parametrize("every", [1, 50])
def test_backwards_with_no_step_take_no_more_and_more_memory(tmp_path, monkeypatch, every):
    monkeypatch.setattr("gradtap._watch.pending._MOST_PASSES", 9)
    monkeypatch.setattr("gradtap._watch.sampling._MOST_SAMPLED", 7)
    model, sizes = nn.Linear(4, 2), []
    with gradtap.watch(model, tmp_path, every=every):
        train(model, 3)
        tracemalloc.start()
        for _ in range(3):
            for step in range(56):
                loss_of(model, step).backward()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 60_000


def test_warnings_as_errors_do_not_stop_the_training(tmp_path):
    model = Net()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        with gradtap.watch(model, tmp_path, log=lambda metrics, step: 1 / 0):
            train(model, 3)
    assert ["ZeroDivisionError" in str(warning.message) for warning in shown] == [True]
    assert len(rows_of(gradtap.load(tmp_path), "loss")) == 3


def test_a_nan_is_raised_from_a_folder_whose_name_is_not_utf8(tmp_path):
    names = {}
    exec(compile("def forward(m, x): return (m.net(x) * x[:, :1].abs()).abs().sqrt()", "caf\udce9/m.py", "exec"), names)
    model = Fn(names["forward"], net=mlp())
    with pytest.raises(gradtap.GradtapError, match="not applied"), gradtap.watch(model, tmp_path, on_nonfinite="raise"):
        train(model, 5, loss=lambda m, step: m(batch(step)[0] * (step < 4)).sum())
    assert only(gradtap.load(tmp_path), "nonfinite").line == 1


def test_a_loop_on_another_thread_is_not_taken_for_the_watched_one(tmp_path):
    def run(path, meanwhile):
        class Interrupted(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(meanwhile).result()
                for parameter in self.param_groups[0]["params"]:
                    parameter -= 0.01 * parameter.grad

        torch.manual_seed(0)
        model = Net().eval()
        optimizer = Interrupted(model.parameters(), {})
        with gradtap.watch(model, path, every=1):
            train(model, 4, optimizer)
        return gradtap.load(path)

    other, readers = Net().eval(), set()

    class Parameter(nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.current_thread())  # on another thread, the loop could free it under the reader
            return super().grad

        @grad.setter
        def grad(self, grad):
            torch.Tensor.grad.__set__(self, grad)

    with mock.patch.object(nn.modules.linear, "Parameter", Parameter):
        alone, beside = run(tmp_path / "a", lambda: None), run(tmp_path / "b", lambda: train(other, 1))
    assert readers == {threading.current_thread()}
    assert_same_rows(beside.rows(), alone.rows())
    assert [finding.message for finding in beside.findings] == [finding.message for finding in alone.findings]


def test_the_loop_is_checked_on_the_thread_that_trains_the_model(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def never_clearing():
        for step in range(10):
            loss_of(model, step).backward()
            optimizer.step()

    with ThreadPoolExecutor(1) as pool, gradtap.watch(model, tmp_path):
        pool.submit(never_clearing).result()
    only(gradtap.load(tmp_path), "stale")
