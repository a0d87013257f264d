"""Reads the arguments of `Tensor.backward`, `autograd.backward` and `autograd.grad` into one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradtap._ops.signature import Signature
from gradtap._torch import AnyFunction, Args, Kwargs, is_functorch


@dataclass(frozen=True)
class Request:
    function: Literal["backward", "grad"]
    roots: list[Tensor | GradientEdge]
    seeds: list[Tensor | None]
    targets: list[Tensor | GradientEdge] | None
    create_graph: bool
    retain_graph: bool
    batched: bool

    @staticmethod
    def of(function: AnyFunction, args: Args, kwargs: Kwargs) -> "Request":
        named = Signature.of(function).bind(args, kwargs)
        roots = _sequence(next(iter(named.values())))
        seeds = _sequence(named.get("gradient", named.get("grad_tensors", named.get("grad_outputs"))))
        create_graph, retain_graph = bool(named.get("create_graph")), named.get("retain_graph")
        if retain_graph is None:
            retain_graph = create_graph
        return Request(
            function="grad" if function is torch.autograd.grad else "backward",
            roots=roots,
            seeds=seeds or [None] * len(roots),
            targets=_sequence(named.get("inputs")) or None,
            create_graph=create_graph,
            retain_graph=bool(retain_graph),
            batched=bool(named.get("is_grads_batched"))
            or any(is_functorch(seed) for seed in seeds if seed is not None),
        )


def retaining(function: AnyFunction, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The same arguments, with `retain_graph=True`."""
    place = Signature.of(function).positional.index("retain_graph")
    if place < len(args):
        return (*args[:place], True, *args[place + 1 :]), kwargs
    return args, {**kwargs, "retain_graph": True}


def _sequence(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, Tensor | GradientEdge):
        return [value]
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value)
