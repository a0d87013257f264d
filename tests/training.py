"""Small training loops, and a float64 reference for what a watch records of them."""

import math

import pytest
import torch
from torch import nn

import gradtap


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.act, self.drop = nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2)
        self.norm, self.last = nn.BatchNorm1d(width), nn.Linear(width, 2)

    def forward(self, x, *, gate=None):
        hidden = self.norm(self.drop(self.act(self.first(x))))
        if gate is not None:
            hidden = (hidden.square() * gate).sqrt()  # fragile
        return self.last(hidden)


def fragile_line():
    with open(__file__) as file:
        return next(number for number, line in enumerate(file, 1) if line.rstrip().endswith("# fragile"))


def batch(step, size=16):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator)


def loss_of(model, step, **kwargs):
    x, y = batch(step)
    return nn.functional.mse_loss(model(x, **kwargs), y)


def train(model, steps, optimizer=None, loss=loss_of, clip=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def watched(model, path, steps, every=1, **options):
    with gradtap.watch(model, path, every=every):
        train(model, steps, **options)
    return gradtap.load(path)


def rows_of(run, kind, rank=None, **columns):
    return [r for r in run.rows(rank) if r["kind"] == kind and all(r[key] == value for key, value in columns.items())]


def steps_of(run, kind, **columns):
    return sorted({row["step"] for row in rows_of(run, kind, **columns)})


def assert_describes(row, tensor, rel=1e-5):
    values = tensor.detach().double().flatten()
    size = values.abs().max().item()
    assert (row["numel"], row["zeros"], row["nonfinite"]) == (values.numel(), int((values == 0).sum()), 0)
    assert row["mean"] == pytest.approx(values.mean().item(), rel=rel, abs=rel * size)
    assert row["var"] == pytest.approx(values.var().item(), rel=10 * rel, abs=0)
    assert (row["norm"], row["absmax"]) == pytest.approx((values.norm().item(), size), rel=rel, abs=0)


def assert_same_rows(ours, theirs, rel=1e-4):
    ours, theirs = ({(r["step"], r["name"], r["kind"], r["key"]): r for r in rows} for rows in (ours, theirs))
    assert ours.keys() == theirs.keys()
    assert len(ours) > 4
    for key, row in ours.items():
        assert row["numel"] == theirs[key]["numel"], key
        for column in ("mean", "var", "norm", "absmax"):
            if row[column] is not None and not math.isnan(row[column]):
                floor = rel * row["absmax"] if column == "mean" else 1e-12
                assert row[column] == pytest.approx(theirs[key][column], rel=rel, abs=floor), (key, column)
