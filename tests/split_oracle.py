"""Holds a split against one plain `autograd.grad` for each part, on a twin."""

import copy

import torch

import gradtap


def plain_parts(model, parts_of):
    """By parameter, a matrix with a row for each part."""
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    rows = {name: [] for name in named}
    for part in parts_of(model):
        found = [None] * len(named)
        if part.requires_grad:
            found = torch.autograd.grad(part, list(named.values()), retain_graph=True, allow_unused=True)
        for (name, weight), gradient in zip(named.items(), found, strict=True):
            rows[name].append((torch.zeros_like(weight) if gradient is None else gradient).to_dense().flatten())
    return {name: torch.stack(each).double() for name, each in rows.items()}


def assert_agrees(split, expected, rtol, where="**"):
    """Errors are relative to a parameter's largest part. One that is all rounding is held to the model's scale."""
    found = {}
    for row in split.rows():
        found.setdefault(row["name"], []).append([row["norm"], row["share"]])
    floor = rtol * max(float(rows.norm(dim=1).max()) for rows in expected.values()) / 10
    for name, rows in expected.items():
        norms, whole = rows.norm(dim=1), rows.sum(0)
        got = torch.tensor(found.get(name, [[0.0, 0.0]] * len(rows)), dtype=torch.float64)
        torch.testing.assert_close(
            got[:, 0], norms, rtol=0, atol=rtol * float(norms.max()) + floor, msg=lambda m, name=name: f"{name}: {m}"
        )
        if whole.norm() > max(floor / rtol / 100, norms.max() / 10):
            shares = rows @ whole / whole.square().sum()
            atol = 3 * rtol * float(norms.max() / whole.norm()) ** 2 + rtol
            torch.testing.assert_close(got[:, 1], shares, rtol=0, atol=atol, msg=lambda m, name=name: f"{name}: {m}")
    everything = torch.cat(list(expected.values()), 1)
    torch.testing.assert_close(split.norms(where), everything.norm(dim=1), rtol=rtol, atol=floor)


def state_after(model, step):
    torch.manual_seed(1)
    step(model)
    gradients = [None if weight.grad is None else weight.grad.to_dense() for weight in model.parameters()]
    return [*gradients, *model.buffers(), torch.get_rng_state()]


def check_split(model, loss_of, parts_of, by, *, rtol=1e-9, twin=None, **options):
    """`parts_of(model)` runs the same forward as `loss_of(model)`, and gives the summands of that loss."""
    plain, twin = copy.deepcopy(model), twin or copy.deepcopy(model)
    wanted = state_after(plain, lambda model: loss_of(model).backward())
    with gradtap.trace(model, keep="stats", split=by, **options) as t:
        got = state_after(model, lambda model: loss_of(model).backward())
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    split = t.split
    torch.manual_seed(1)
    assert_agrees(split, plain_parts(twin, parts_of), rtol)
    return split


def took_extra_passes(split):
    return "a backward of its own" in " ".join(str(split).split())
