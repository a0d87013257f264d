"""How each kind of op carries the labels of its operands to its results.

A rule vouches that an entry of the result depends only on entries with its own label, or else says that it can't.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._split.rules import along_axes, moves, products
from gradtap._split.rules.base import MIXES, RULES, UNKNOWN, LabelledOp, Labellings, carried, fits, unknown
from gradtap._split.rules.moves import laid_out, seen_through

__all__ = [
    "MIXES",
    "UNKNOWN",
    "LabelledOp",
    "Labellings",
    "carried",
    "follow",
    "is_followed",
    "laid_out",
    "seen_through",
]
_FAMILIES = (along_axes, moves, products)  # importing each has registered its rules


def follow(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    rule = RULES.get(op.event.kind) or (along_axes.entrywise if _is_pointwise(op.event.kind) else unknown)
    try:
        found = rule(op, results)
        if all(fits(labels, result) for each, result in zip(found, results, strict=True) for labels in each):
            return found
    except (RuntimeError, TypeError, ValueError, LookupError):  # an overload that the rule is not written for
        pass
    return unknown(op, results)


@functools.cache
def _is_pointwise(kind: str) -> bool:
    packet: Any = getattr(torch.ops.aten, kind, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def is_followed(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or _torch.is_dtensor(tensor))
