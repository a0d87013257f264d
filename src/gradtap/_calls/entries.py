"""Opens a call's arguments and result, names the tensors in them, and puts others in their place."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str})


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and members of a container; None for anything else."""
    if type(value) in _ATOMS:
        return None
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def tensors(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """Every tensor in `named`, at any depth, by its dotted path."""
    found: dict[str, Tensor] = {}
    for key, value in named.items():
        _collect(value, key, found, ())
    return found


def _collect(value: Any, path: str, found: dict[str, Tensor], parents: tuple[Any, ...]) -> None:
    if isinstance(value, Tensor):
        while path in found:  # as for the keys 1 and "1"
            path += "'"
        found[path] = value
    elif (members := _members(value)) is not None and not any(value is parent for parent in parents):
        for key, member in members:
            if type(member) not in _ATOMS:
                _collect(member, f"{path}.{key}", found, (*parents, value))


def entries(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors in `named` that can have a gradient."""
    return {key: tensor for key, tensor in tensors(named).items() if is_differentiable(tensor)}


def replace(value: Any, change: Callable[[Tensor], Any], parents: tuple[Any, ...] = ()) -> Any:
    """`value` with `change` applied to each tensor. A container is copied only if something in it changes."""
    if isinstance(value, Tensor):
        return change(value)
    members = _members(value)
    if members is None or any(value is parent for parent in parents):
        return value
    old = list(members)
    new = [replace(member, change, (*parents, value)) for _, member in old]
    changed = {key: after for (key, before), after in zip(old, new, strict=True) if after is not before}
    if not changed:
        return value
    if isinstance(value, tuple):
        return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    duplicate = _shallow_copy(value)
    for key, member in changed.items():
        assign(duplicate, key, member)
    return duplicate


def _shallow_copy(value: Any) -> Any:
    kind = type(value)
    return dict(value) if kind is dict else list(value) if kind is list else copy.copy(value)


def assign(container: Any, key: Any, member: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = member
    else:
        object.__setattr__(container, key, member)  # a frozen dataclass too


@dataclasses.dataclass(frozen=True)
class Signature:
    """As much of a function's signature as naming its arguments needs."""

    positional: tuple[str, ...] = ()
    rest: str = "args"
    keyword_only: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(function: Callable[..., Any]) -> "Signature":
        if inspect.ismethod(function):
            return _signature(function.__func__, 1)
        return _signature.__wrapped__(function, 0)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, defaults: bool = False) -> dict[str, Any]:
        """The arguments by name, in the signature's order, however they were passed."""
        named = {}
        for position, name in enumerate(self.positional):
            if position < len(args):
                named[name] = args[position]
            elif name in kwargs:
                named[name] = kwargs[name]
            elif defaults and name in self.defaults:
                named[name] = self.defaults[name]
        if len(args) > len(self.positional):
            named[self.rest] = tuple(args[len(self.positional) :])
        for name in self.keyword_only:
            if name in kwargs:
                named[name] = kwargs[name]
            elif defaults and name in self.defaults:
                named[name] = self.defaults[name]
        for name, value in kwargs.items():
            if name not in named:
                named[name] = value
        return named


@functools.lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any], skip: int) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return Signature()
    return Signature(
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))[skip:],
        next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args"),
        tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
        {p.name: p.default for p in parameters if p.default is not p.empty},
    )
