"""Which sample each entry of a tensor belongs to.

A *labelling* is a small integer tensor on the CPU that broadcasts to the tensor's shape. It has size 1 along each axis
where it does not change, so that of a (batch, time, width) activation is (batch, 1, 1). Sample `i` has label `i + 1`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NOBODY, SEVERAL = 0, -1
DTYPE = torch.int32
_LARGEST = torch.iinfo(DTYPE).max
_MOST_LABELLINGS = 2


@dataclass(frozen=True, eq=False, slots=True)
class Owners:
    """Of a tensor that depends on the batch.

    A matrix of pairs has two labellings, by row and by column. A value pooled over the batch has none.
    """

    labellings: tuple[Tensor, ...]
    batch_sizes: frozenset[int]  # of the calls that it comes from

    @property
    def is_pooled(self) -> bool:
        return not self.labellings

    def having(self, labellings: Iterable[Tensor]) -> "Owners":
        """Without those that name no sample."""
        return Owners(tuple(labels for labels in labellings if names_a_sample(labels)), self.batch_sizes)


def along(axis: int, shape: Sequence[int]) -> Owners:
    """For a batch that has its samples along one axis."""
    sizes = [1] * len(shape)
    sizes[axis] = shape[axis]
    labels = torch.arange(1, shape[axis] + 1, dtype=DTYPE, device="cpu").view(sizes)
    return Owners((labels,), frozenset({shape[axis]}))


def packed(data: Tensor, batch_sizes: Tensor, order: Tensor | None) -> Owners:
    """For a `PackedSequence`, whose rows go through the sequences that are still running, once for each time step."""
    counts = batch_sizes.tolist()
    numbers = torch.arange(counts[0], device="cpu") if order is None else order.cpu()
    labels = torch.cat([numbers[:count] for count in counts]).to(DTYPE) + 1
    return Owners((labels.view(-1, *[1] * (data.dim() - 1)),), frozenset({counts[0]}))


def names_a_sample(labels: Tensor) -> bool:
    return labels.numel() > 0 and int(labels.max()) > NOBODY


def varying_axes(labels: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size != 1]


def aligned(labels: Tensor, dims: int) -> Tensor:
    """With leading axes added, as broadcasting adds them."""
    return labels if labels.dim() == dims else labels.reshape((1,) * (dims - labels.dim()) + tuple(labels.shape))


def pooled(labels: Tensor, axes: Iterable[int]) -> Tensor:
    """The labels of a sum over these axes, which stay with size 1."""
    varying = [axis for axis in axes if labels.shape[axis] != 1]
    if not varying:
        return labels
    highest = labels.amax(varying, keepdim=True)
    lowest = labels.masked_fill(labels == NOBODY, _LARGEST).amin(varying, keepdim=True)
    return highest.masked_fill(lowest < highest, SEVERAL)


def compact(labels: Tensor) -> Tensor:
    """With size 1 wherever that loses nothing. Entries of nobody's, such as padding, go with the sample around them."""
    if not labels.numel():
        return labels.new_zeros((1,) * labels.dim())
    for axis in varying_axes(labels):
        if labels.stride(axis) == 0:
            labels = labels.narrow(axis, 0, 1)
    for axis in reversed(varying_axes(labels)):
        first = labels.narrow(axis, 0, 1)
        if torch.equal(labels, first.expand_as(labels)):
            labels = first
        elif int(labels.min()) == NOBODY:
            filled = pooled(labels, [axis])
            # The rows of a buffer that is filled one sample at a time are not all the first sample's.
            if int(filled.min()) != SEVERAL and len(filled[filled > NOBODY].unique()) > 1:
                labels = filled
    return labels.clone(memory_format=torch.contiguous_format)


def reshaped(labels: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """After a reshape, computed only over the axes along which the labels can change."""
    axes = varying_axes(labels)
    if not axes:
        return labels.reshape((1,) * len(new))
    first, last = axes[0], axes[-1] + 1
    run, period = math.prod(old[last:]), math.prod(old[first:])  # entries with one label, and until they all repeat
    start, end = 0, len(new)
    while end and run % math.prod(new[end - 1 :]) == 0:
        end -= 1
    while start < end and math.prod(new[start + 1 :]) % period == 0:
        start += 1
    in_order = labels.expand((1,) * first + tuple(old[first:last]) + (1,) * (len(old) - last)).reshape(-1)
    places = torch.arange(math.prod(new[start:end]), device="cpu") * math.prod(new[end:])
    found = in_order[places % period // run]
    return compact(found.view((1,) * start + tuple(new[start:end]) + (1,) * (len(new) - end)))


def merged(labellings: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """For an entry that is computed from one entry of each, and whether that brings two samples together."""
    kept: list[Tensor] = []
    for labels in labellings:
        for place, other in enumerate(kept):
            if (joined := _joined(other, labels)) is not None:
                kept[place] = joined
                break
        else:
            kept.append(labels)
    if len(kept) < 2:
        return kept, False
    # A value of one sample's that is spread over the others has no say.
    return [labels for labels in kept if labels.numel() > 1][:_MOST_LABELLINGS], True


def _joined(first: Tensor, second: Tensor) -> Tensor | None:
    if first is second or (first.shape == second.shape and torch.equal(first, second)):
        return first
    if bool(((first != second) & (first != NOBODY) & (second != NOBODY)).any()):
        return None
    return compact(torch.where(first == NOBODY, second, first))


def main_labelling(owners: Owners) -> Tensor:
    """A pair belongs to the sample of its row."""
    return min(owners.labellings, key=lambda labels: varying_axes(labels)[:1])
