"""The loop's events: what counts as a step, whenever its optimizer was made and whatever the collector does."""

import gc

import pytest
import torch
from forks import forked
from helpers import flat, mlp, only
from torch import nn
from training import Net, batch, fragile_line, loss_of, rows_of, steps_of

import gradtap


def norm_of(parameters):
    return nn.utils.get_total_norm([parameter.grad for parameter in parameters]).item()


class Lookahead(torch.optim.Optimizer):
    """A wrapper that shows the inner optimizer's groups, and never runs `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, 0.01)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self):
        self.inner.step()


class Outer(torch.optim.Optimizer):
    """A wrapper with groups of its own."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.inner = [torch.optim.SGD([parameter], 0.01) for parameter in parameters]

    def step(self):
        for inner in self.inner:
            inner.step()


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


class Flat:
    """No `Optimizer` itself. It steps one flat copy of the parameters, as ZeRO and master weights do."""

    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.flat = nn.Parameter(nn.utils.parameters_to_vector(self.parameters).detach())
        self.inner = torch.optim.SGD([self.flat], 0.01)

    def step(self):
        self.flat.grad = nn.utils.parameters_to_vector([parameter.grad for parameter in self.parameters])
        self.inner.step()
        nn.utils.vector_to_parameters(self.flat.detach().clone(), self.parameters)


OPTIMIZERS = {"plain": torch.optim.Adam, "sharing": Lookahead, "outer": Outer, "subclass": Subclass, "flat": Flat}


@pytest.mark.parametrize("given", [True, False], ids=["a model", "no model"])
@pytest.mark.parametrize("early", [True, False], ids=["made before", "made inside"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_micro_batches_make_one_step(name, early, given, tmp_path):
    model, norms = Net(), []
    optimizer = OPTIMIZERS[name](model.parameters()) if early else None
    with gradtap.watch(model if given else None, tmp_path, every=2):
        optimizer = optimizer or OPTIMIZERS[name](model.parameters())
        for step in range(4):
            for micro in range(3):
                loss_of(model, 3 * step + micro).backward()
            norms.append(norm_of(model.parameters()))
            optimizer.step()
            model.zero_grad()
    run = gradtap.load(tmp_path)
    totals = rows_of(run, "total_grad")
    assert [(row["step"], row["optimizer"]) for row in totals] == [(step, 0) for step in range(4)]
    assert [row["norm"] for row in totals] == pytest.approx(norms, rel=1e-5)
    assert [row["numel"] for row in rows_of(run, "grad_output", name="last" if given else "Net.last")] == [96, 96]
    assert all(row["norm"] for row in rows_of(run, "update") if "weight" in row["name"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_command_counts_the_same_steps(name, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import torch, test_loop
model = torch.nn.Sequential(torch.nn.Linear(4, 1))
optimizer = test_loop.OPTIMIZERS[{name!r}](model.parameters())
for size in (1, 2, 3):
    for _ in range(2):
        model(torch.ones(size, 4)).sum().backward()
    optimizer.step()
    model.zero_grad()
""")
    forked("-m", "gradtap", "run", "--step=1", "--save=t.json", "train.py", cwd=tmp_path)
    rows = gradtap.load(tmp_path / "t.json").rows()
    assert [row["numel"] for row in rows if (row["name"], row["kind"]) == ("Sequential", "grad_output")] == [2, 2]


def test_a_skipped_step_of_a_wrapper_counts_for_the_optimizer_inside(tmp_path):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = Lookahead(model.parameters())
    with gradtap.watch(model, tmp_path):
        for step in range(3):
            model.zero_grad()
            scaler.scale(loss_of(model, step) * (1e38 if step == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    run = gradtap.load(tmp_path)
    assert [(row["step"], row["optimizer"]) for row in rows_of(run, "loss")] == [(0, 0), (1, 0), (2, 0)]
    assert [(finding.kind, finding.step) for finding in run.findings] == [("skipped", 0)]


def test_another_models_optimizer_is_no_step(tmp_path):
    model, other = Net(), mlp()
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (other, model)]
    with gradtap.watch(model, tmp_path):
        for step in range(3):
            loss_of(model, step).backward()
            other(batch(step)[0]).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    assert [(row["step"], row["optimizer"]) for row in rows_of(gradtap.load(tmp_path), "loss")] == [
        (s, 0) for s in range(3)
    ]


def test_a_second_optimizer_that_shows_itself_late_has_its_first_step_sampled(tmp_path):
    nets = {"critic": mlp(), "actor": mlp()}
    optimizers = {name: torch.optim.SGD(net.parameters(), 0.01) for name, net in nets.items()}
    with gradtap.watch(nets, tmp_path):
        for name in ("critic", "critic", "critic", "actor"):
            nets[name].zero_grad()
            nets[name](torch.randn(8, 4)).sum().backward()
            optimizers[name].step()
    assert steps_of(gradtap.load(tmp_path), "grad_output", name="actor.0", optimizer=1) == [0]


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_updates_by_hand_are_steps_though_an_optimizer_exists_elsewhere(steps, tmp_path):
    torch.optim.SGD(mlp().parameters())
    model, norms = Net(), []
    with gradtap.watch(model, tmp_path, every=2):
        for step in range(steps):
            loss_of(model, step, gate=0.0 if step == 1 == steps - 1 else None).backward()
            norms.append(norm_of(model.parameters()))
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
                parameter.grad = None
    run = gradtap.load(tmp_path)
    assert [row["norm"] for row in rows_of(run, "total_grad", optimizer=None)] == pytest.approx(
        norms, 1e-5, nan_ok=True
    )
    assert steps_of(run, "grad_output") == list(range(0, steps, 2))
    if steps == 2:  # the NaN was replayed before the loop applied it
        assert (only(run, "nonfinite").step, only(run, "nonfinite").line) == (1, fragile_line())


@pytest.mark.parametrize("collected", [True, False])
def test_a_dead_optimizer_does_not_excuse_a_cut(collected):
    first, last = mlp(), mlp()
    cycle = [torch.optim.SGD(last.parameters())]
    cycle.append(cycle)
    del cycle
    if collected:
        gc.collect()
    with gradtap.trace(nn.Sequential(first, last)) as t:
        last(first(torch.randn(8, 4)).detach()).sum().backward()
    assert "detach" in flat(only(t, "cut"))


def test_the_heap_is_never_searched(monkeypatch, tmp_path):
    model = Net()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    for search in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, search, lambda *_: pytest.fail("searched"))
    with gradtap.watch(model, tmp_path), gradtap.trace(model) as t:
        scaler.scale(loss_of(model, 0)).backward()
        scaler.step(optimizer)
    assert t["last"].loss_scale == scaler.get_scale()
