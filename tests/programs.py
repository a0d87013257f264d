"""Random programs: nested modules with forks, views, in-place writes, reuse, pass-through and containers."""

import collections
import dataclasses

import torch
from hypothesis import strategies as st
from torch import nn

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    first: object
    second: object


def matched(a, b):
    return b if a.shape == b.shape else b.mean()


def write_part(a, b, m):
    a[..., :1] = matched(a[..., :1], b) * 0.5
    return a


def write_without_graph(a, b, m):
    with torch.no_grad():
        a.mul_(0.75)
    return a


def keep_aside(a, b, m):
    m.aside.append((a * 0.3).sum())
    return a


OPS = {
    "scale": lambda a, b, m: a * 1.3,
    "sin": lambda a, b, m: (a * 1.0).sin(),
    "add": lambda a, b, m: a + matched(a, b),
    "mul": lambda a, b, m: (a * 1.0) * (matched(a, b) * 0.5),
    "tanh": lambda a, b, m: a.tanh(),
    "weight": lambda a, b, m: (a * 1.0) * m.weight,
    "linear": lambda a, b, m: m.linear((a * 1.0)[None])[0] if a.shape[-1] == 4 else a + 1,
    "transpose": lambda a, b, m: a.transpose(0, -1),
    "reshape": lambda a, b, m: a.reshape(-1).view(a.shape),
    "slice": lambda a, b, m: a[..., : max(1, a.shape[-1] - 1)],
    "tail": lambda a, b, m: a[min(1, len(a) - 1) :],
    "identity": lambda a, b, m: m.identity(a),
    "mul_": lambda a, b, m: a.mul_(1.5),
    "add_": lambda a, b, m: a.add_(matched(a, b) * 0.7),
    "setitem": write_part,
    "no_grad_write": write_without_graph,
    "aside": keep_aside,
}
WRITTEN_PAIRS = []  # calls that were given two aliases of memory that was written
PACKERS = {
    "one": lambda a, b: a,
    "tuple": lambda a, b: (a, (None, b)),
    "dict": lambda a, b: {"a": a, "b": [b]},
    "namedtuple": Pair,
    "dataclass": Box,
}


def unpack(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Box):
        value = [value.first, value.second]
    value = list(value.values()) if isinstance(value, dict) else value or []
    return [tensor for member in value for tensor in unpack(member)]


@dataclasses.dataclass
class Spec:
    lines: list  # (op or child's number, operand, operand, how a child is called); operands count from the newest
    children: list
    packer: str
    results: tuple


class Program(nn.Module):
    def __init__(self, spec, aside=None, tied=None):
        super().__init__()
        self.spec = spec
        self.aside = [] if aside is None else aside
        self.weight = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.linear = nn.Linear(4, 4, dtype=torch.float64)
        self.linear.weight = tied if tied is not None and len(spec.lines) % 2 else self.linear.weight
        self.identity = nn.Identity()
        self.parts = nn.ModuleList(Program(child, self.aside, self.linear.weight) for child in spec.children)

    def forward(self, x, extra=None):
        values = [*unpack(extra), x]
        for op, i, j, how in self.spec.lines:
            a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
            if isinstance(op, str):
                values.append(OPS[op](a, b, self))
            elif self.parts:
                part = self.parts[op % len(self.parts)]
                result = part(a) if how == 0 else part(a, b) if how == 1 else part(extra={"b": [b]}, x=a)
                values += unpack(result)[::-1]
                if how and a._version and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr():
                    WRITTEN_PAIRS.append(op)
        return PACKERS[self.spec.packer](*(values[-1 - k % len(values)] for k in self.spec.results))


def specs(depth=2):
    operand = st.sampled_from([0, 0, 0, 0, 1, 1, 2, 3])
    op = st.one_of(st.sampled_from(sorted(OPS)), st.sampled_from(sorted(OPS)), st.integers(0, 1))
    lines = st.lists(st.tuples(op, operand, operand, st.integers(0, 2)), min_size=0 if depth < 2 else 3, max_size=7)
    children = st.lists(specs(depth - 1), min_size=1, max_size=2) if depth else st.just([])
    return st.builds(Spec, lines, children, st.sampled_from(sorted(PACKERS)), st.tuples(st.just(0), operand))


def step(model):
    model.aside.clear()
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    outputs = unpack(model(x * 1.0))
    loss = sum((output * torch.randn(output.shape, dtype=torch.float64)).sum() for output in outputs)
    loss = loss + sum(model.aside)
    model.aside.clear()
    loss.backward()
    return torch.cat([loss.detach()[None], x.grad.flatten()])
