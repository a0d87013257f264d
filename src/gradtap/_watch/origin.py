"""Says from which micro-batch and which samples a spike or a NaN comes."""

from collections.abc import Iterable, Iterator

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._analysis import split as analysis
from gradtap._calls import entries
from gradtap._errors import listed
from gradtap._records import SplitRecord
from gradtap._watch.guard import KeptForward
from gradtap._watch.pending import Pending, WatchedPass
from gradtap._words import number

_MOST_OF_IT = 0.8  # of the step's norm, that one micro-batch added
_STANDS_OUT, _LEAST_SHARE = 3, 0.1  # times the other samples' median norm; of the gradient


def micro_batch(pending: Pending, backward: WatchedPass) -> str:
    if pending.micro_batches < 2 or backward.gradients is None:
        return ""
    last = pending.gradients()
    if last is None or backward.rise() < _MOST_OF_IT * last.norm():
        return (
            f"No one of the {pending.micro_batches} micro-batches brings most of it; {backward.number} brings the most."
        )
    return f"It comes with micro-batch {backward.number} of {pending.micro_batches} (the first is 0)."


def _named(samples: list[int], count: int) -> str:
    return f"sample{'s' * (len(samples) > 1)} {listed(list(map(str, samples)), 4, quote=False)} of {count:,}"


def of_spike(split: SplitRecord | None) -> str:
    if split is None or split.refusal or split.samples < 2:
        return ""
    norms, shares = analysis.norms(split)[: split.samples], analysis.shares(split)[: split.samples]
    if not numpy.isfinite(shares).all():
        return ""
    ranked = numpy.argsort(-shares, kind="stable").tolist()
    typical = numpy.median(norms[ranked[1:]])
    few = [n for n in ranked if shares[n] >= _LEAST_SHARE and norms[n] > _STANDS_OUT * typical]
    if not few:
        return f"No sample stands out: the largest share of the batch's gradient is {shares[ranked[0]]:.0%}."
    text = f"{_named(few, split.samples).capitalize()} {'has' if len(few) == 1 else 'have'} a share of"
    times = f", at {number(norms[few[0]] / typical)} times the others' median norm" if typical and len(few) == 1 else ""
    return f"{text} {shares[few].sum():.0%} in the batch's gradient{times}."


def of_nonfinite(forwards: list[KeptForward], splits: Iterable[SplitRecord | None], batch_dim: int) -> str:
    """By the earliest evidence: the inputs, the samples' gradients, and then what the loss sent back."""
    splits = list(splits)
    is_refused = any(split is not None and split.refusal for split in splits)  # perhaps for the wrong axis
    doubt = f", if the samples lie along batch_dim={batch_dim}" * is_refused
    with _torch.unseen():
        for spoiled in (*_in_inputs(forwards, batch_dim), *_in_splits(splits), *_in_seeds(forwards, batch_dim)):
            if 0 < sum(spoiled) < len(spoiled):
                return f"It is in {_named([n for n, is_bad in enumerate(spoiled) if is_bad], len(spoiled))}{doubt}."
    return ""


def _in_splits(splits: Iterable[SplitRecord | None]) -> Iterator[list[bool]]:
    for split in splits:
        if split is not None and not split.refusal:
            yield (~numpy.isfinite(analysis.norms(split)[: split.samples])).tolist()


def _in_inputs(forwards: list[KeptForward], axis: int) -> Iterator[list[bool]]:
    for forward in forwards:  # a mask may well hold -inf
        tensors = entries.entries(forward.inputs()).values()
        yield from (_any_of_each(tensor.isnan(), axis) for tensor in _with_batch(forward, tensors, axis))


def _in_seeds(forwards: list[KeptForward], axis: int) -> Iterator[list[bool]]:
    for forward in forwards:
        outlines = [outline.row_norms for outline in forward.outlines.values() if not axis]
        tensors = _with_batch(forward, [*forward.grad_outputs.values(), *outlines], axis)
        yield from (_any_of_each(~tensor.isfinite(), axis) for tensor in tensors)


def _with_batch(forward: KeptForward, tensors: Iterable[Tensor], axis: int) -> list[Tensor]:
    def size(tensor: Tensor) -> int:
        return tensor.shape[axis] if _torch.is_ordinary(tensor) and -tensor.dim() <= axis < tensor.dim() else 0

    samples = next(map(size, entries.tensors(forward.inputs()).values()), 0)
    return [tensor for tensor in tensors if samples and size(tensor) == samples]


def _any_of_each(flags: Tensor, axis: int) -> list[bool]:
    return torch.any(flags.movedim(axis, 0).reshape(flags.shape[axis], -1), 1).tolist()
