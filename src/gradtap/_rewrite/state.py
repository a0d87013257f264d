"""The state that a forward keeps in Python objects: a module's attributes, and arguments such as a key-value cache."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gradtap import _torch

_DEPTH = 5
_LONGEST = 1024  # a longer list or dict is data, and not worth a search


def held_tensors(owner: Any) -> list[tuple[Tensor, int]]:
    """The tensors in an object's attributes, with their versions."""
    found, seen, level = [], set(), [owner]
    for _ in range(_DEPTH):
        members: list[Any] = []
        for value in level:
            if isinstance(value, Tensor):
                found.append((value, 0 if nn.parameter.is_lazy(value) else _torch.version(value)))
            elif id(value) not in seen and not isinstance(value, nn.Module | type):
                seen.add(id(value))
                table = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
                if len(table) <= _LONGEST:
                    members.extend(table.values() if isinstance(table, Mapping) else table)
        level = members
    return found


def holds_the_same(owner: Any, before: list[tuple[Tensor, int]]) -> bool:
    return [(id(t), version) for t, version in held_tensors(owner)] == [(id(t), version) for t, version in before]


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


@contextlib.contextmanager
def restored(owners: Iterable[Any]) -> Iterator[None]:
    """Undoes what is done inside to these objects' attributes, and to the lists and dicts among those."""
    tables: list[Any] = []
    for owner in owners:
        tables.append(vars(owner))
        own = [value for name, value in vars(owner).items() if name not in _bookkeeping()]
        tables += [value for value in own if type(value) in (list, dict) and len(value) <= _LONGEST]
    copies = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            if isinstance(table, list):
                table[:] = copy
            elif table.keys() != copy.keys() or not all(map(operator.is_, table.values(), copy.values())):
                table.update(copy)
                for name in table.keys() - copy.keys():
                    del table[name]
