"""What the rules share, and what holds for an op that has none."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradtap._ops import spellings
from gradtap._ops.event import OpEvent
from gradtap._split import labels as algebra
from gradtap._split.labels import Owners, merged, pooled, varying_axes

Labellings = list[Tensor]
MIXES = "mixes the samples"
UNKNOWN = "is not known to keep the samples apart"


@dataclass
class LabelledOp:
    """An op that has an operand with labels, for its rule to read and to remark on."""

    event: OpEvent
    owners: dict[int, Owners]  # by the operand's id
    shapes: dict[int, tuple[int, ...]]  # likewise, from before the op
    learning: list[Tensor]  # the operands that had a graph
    doubt: str = ""  # `MIXES` or `UNKNOWN`
    is_lost: bool = False  # the batch axis is in the result, but not where it could be followed
    time_axis: int | None = None  # the axis that it took as its batch, if it took the samples as steps in time
    batch_size: int | None = None  # if it numbers the samples anew
    inner_rows: Tensor | None = None  # labels of the batch, for the (time × batch) rows of the products inside it

    def of(self, operand: object) -> Labellings:
        owners = self.owners.get(id(operand))
        return [] if owners is None else list(owners.labellings)

    @property
    def first(self) -> Tensor:
        return self.event.inputs[0]

    def named(self) -> dict[str, Any]:
        return spellings.bind(self.event.function, self.event.args, self.event.kwargs)

    def merge(self, labellings: Iterable[Tensor]) -> Labellings:
        kept, mixes = merged(list(labellings))
        if mixes:
            self.doubt = MIXES
        return kept

    def pool(self, labellings: Labellings, axes: Iterable[int]) -> Labellings:
        """Without those that no longer name a sample."""
        axes = list(axes)
        found = [pooled(labels, axes) for labels in labellings]
        kept = [labels for labels in found if algebra.names_a_sample(labels)]
        if len(kept) < len(found):
            self.doubt = MIXES
        return kept


Rule = Callable[[LabelledOp, list[Tensor]], list[Labellings]]  # for each of the results
RULES: dict[str, Rule] = {}


def rule(*families: Iterable[str]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update((kind, function) for family in families for kind in family)
        return function

    return register


def fits(labels: Tensor, result: Tensor) -> bool:
    sizes = zip(labels.shape, result.shape, strict=False)
    return labels.dim() == result.dim() and all(size in (1, whole) for size, whole in sizes)


def axes_of(dims: int | Sequence[int] | None, tensor: Tensor) -> list[int]:
    if dims is None or (not isinstance(dims, int) and not len(dims)) or not tensor.dim():
        return list(range(tensor.dim()))
    return [dim % tensor.dim() for dim in ([dims] if isinstance(dims, int) else dims)]


def padded(labels: Tensor, dims: int) -> Tensor:
    """With axes of size 1 added or taken away at the end."""
    return labels.reshape((*labels.shape, *(1,) * dims)[:dims])


# Ops with no rule


def carried(labels: Tensor, shape: Sequence[int]) -> Tensor | None:
    """The labels at the same axes of another shape, or at its only axis of their size."""
    axes = varying_axes(labels)
    if all(axis < len(shape) and shape[axis] == labels.shape[axis] for axis in axes):
        return padded(labels, len(shape))
    if len(axes) == 1 and list(shape).count(labels.numel()) == 1:
        return labels.reshape([size if size == labels.numel() else 1 for size in shape])
    return None


def unknown(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    found = []
    for result in results:
        kept = [moved for labels in given if (moved := carried(labels, result.shape)) is not None]
        op.is_lost = op.is_lost or (not kept and result.numel() > 1 and result.requires_grad)
        found.append(op.merge(kept))
    if any(labels.numel() > 1 for labels in given):
        op.doubt = op.doubt or UNKNOWN
    return found
