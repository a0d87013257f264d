"""Finds what an in-place op on a view saves for its backward, by running it again on tensors that have no memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._ops.event import OpEvent

_SAVE_NOTHING = frozenset({"add", "sub", "copy", "fill", "zero", "neg"})


class Saves(NamedTuple):
    operands: list[Tensor]  # of the real op
    others: list[Tensor]  # stand-ins for what it made itself, such as a copy of the old values


def saved_by(event: OpEvent) -> Saves | None:
    """None if the op doesn't run without values."""
    is_plain_assignment = event.kind == "setitem" and not _has_index_tensor(event.args[1])
    if event.kind in _SAVE_NOTHING or is_plain_assignment:
        return Saves([], [])
    real: dict[int, Tensor] = {}  # by its stand-in's memory
    stand_ins: dict[int, Tensor] = {}
    saved: list[Tensor] = []

    def stand_in(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(stand_in, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in stand_ins:
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)
            stand_ins[id(value)] = made = empty.clone()  # a leaf can't be written to
            real[_torch.memory(made)] = value
        return stand_ins[id(value)]

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
            event.function(*stand_in(event.args), **{name: stand_in(value) for name, value in event.kwargs.items()})
    except (RuntimeError, TypeError, ValueError):
        return None
    by_memory = {_torch.memory(tensor): tensor for tensor in saved}
    operands = [real[memory] for memory in by_memory if memory in real]
    return Saves(operands, [tensor for memory, tensor in by_memory.items() if memory not in real])


def _has_index_tensor(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return not all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
