"""Ops that move entries. Each is run on the labels themselves."""

import functools
import itertools
from collections.abc import Callable
from types import EllipsisType

import torch
from torch import Tensor

from gradtap._calls import entries
from gradtap._ops import kinds
from gradtap._ops.event import flatten
from gradtap._split import labels as algebra
from gradtap._split.labels import NOBODY, SEVERAL, compact, pooled, varying_axes
from gradtap._split.rules.along_axes import within_rows
from gradtap._split.rules.base import MIXES, LabelledOp, Labellings, padded, rule, unknown

_PLACE_OF_PADDING = {"pad_sequence": 2, "pad_packed_sequence": 3}  # the argument whose value would read as a label


@rule(kinds.family("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel unsafe_view"))
def _reshape(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return [[algebra.reshaped(labels, op.shapes[id(op.first)], results[0].shape) for labels in op.of(op.first)]]


def _run_on_labels(op: LabelledOp, data: list[Tensor], value: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The op's results, with `value` of each tensor in `data`. Its other tensors are indices, and stay."""
    event = op.event
    ids = set(map(id, data))
    args, kwargs = entries.copied((event.args, event.kwargs), lambda t: value(t) if id(t) in ids else t.detach().cpu())
    kwargs = {key: argument for key, argument in kwargs.items() if key not in ("alpha", "out", "padding_value")}
    if (place := _PLACE_OF_PADDING.get(event.kind, len(args))) < len(args):
        args = (*args[:place], NOBODY, *args[place + 1 :])
    writes = event.spelled.in_place and event.kind in _WRITES
    if writes:
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    result = event.function(*args, **kwargs)
    return [args[0]] if writes else flatten((result,), {})


def _spread(op: LabelledOp, operand: Tensor, which: int) -> Tensor:
    """One of the operand's labellings, at its full shape."""
    labellings = op.of(operand) or [torch.zeros((), dtype=algebra.DTYPE, device="cpu")]
    return labellings[min(which, len(labellings) - 1)].expand(op.shapes[id(operand)])


def _moved(op: LabelledOp, results: list[Tensor], data: list[Tensor]) -> list[Labellings]:
    count = max(len(op.of(operand)) for operand in data)
    runs = [_run_on_labels(op, data, functools.partial(_spread, op, which=which)) for which in range(count)]
    if any(labels.shape != result.shape for run in runs for labels, result in zip(run, results, strict=False)):
        raise ValueError("the labels have another shape than the result")
    found = [[compact(run[place]) for run in runs] for place in range(len(results))]
    return [op.merge(filter(algebra.names_a_sample, each)) or each for each in found]


@rule(
    kinds.SPLITS,
    kinds.family(
        "permute transpose t T mT H mH movedim flip roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle repeat "
        "tile repeat_interleave narrow select diagonal diag diag_embed masked_select take atleast_?d "
        "pack_padded_sequence pad_packed_sequence"
    ),
)
def _rearrangement(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    found = _moved(op, results, [op.first])
    return [found[0], []] if op.event.kind in ("pack_padded_sequence", "pad_packed_sequence") else found


@rule(["unfold"])
def _unfold(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    is_method = results[0].dim() > op.first.dim()
    return (_rearrangement if is_method else within_rows)(op, results)


@rule(["as_strided"])
def _window(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.first.untyped_storage().data_ptr() != results[0].untyped_storage().data_ptr():
        return unknown(op, results)
    return [[seen_through(labels, op.first, results[0]) for labels in op.of(op.first)]]


def laid_out(labels: Tensor, tensor: Tensor) -> Tensor:
    """The labels in the places that the tensor's entries have in its storage."""
    storage = labels.new_zeros(tensor.untyped_storage().nbytes() // tensor.element_size())
    window = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    repeated = [axis for axis in range(tensor.dim()) if not tensor.stride(axis)]
    for axis in repeated:
        window = window.narrow(axis, 0, 1)
    window.copy_(pooled(labels, repeated))
    return storage


def seen_through(labels: Tensor, tensor: Tensor, view: Tensor) -> Tensor:
    """The labels of another view of the tensor's storage."""
    return compact(laid_out(labels, tensor).as_strided(view.shape, view.stride(), view.storage_offset()))


@rule(kinds.family("index index_select gather take_along_dim"))
def _selection(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.of(op.first):
        return _moved(op, results, [op.first])
    # A table that belongs to nobody is looked up, so its rows go to the samples that ask for them.
    event, dims = op.event, results[0].dim()
    given = [labels for index in event.inputs[1:] for labels in op.of(index)]
    if event.kind in ("gather", "take_along_dim"):
        return [[padded(labels, dims) for labels in given]]
    if event.kind == "index_select":
        return [[padded(labels, dims).movedim(0, event.argument(1, "dim")) for labels in given]]
    keys = list(event.args[1]) if isinstance(event.args[1], tuple) else [event.args[1]]
    while isinstance(keys[-1], slice | EllipsisType):
        keys.pop()
    indices = list(itertools.dropwhile(lambda key: isinstance(key, slice), keys))
    if not all(isinstance(key, Tensor) and key.dtype is not torch.bool for key in indices):
        return [[]]
    index_dims = len(keys) - len(indices) + max(index.dim() for index in indices)
    return [op.merge(padded(algebra.aligned(labels, index_dims), dims) for labels in given)]


@rule(kinds.JOINS, ["pad_sequence"])
def _join(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [op.of(operand) for operand in op.event.inputs]
    if op.event.kind in ("cat", "stack") and all(len(each) == 1 for each in given):
        first, axis = given[0][0], op.event.kwargs.get("axis", op.event.argument(1, "dim", 0))
        if all(each[0].shape == first.shape and torch.equal(each[0], first) for each in given):
            labels = first.unsqueeze(axis) if op.event.kind == "stack" else first
            if labels.shape[axis] == 1:  # the common case needs no labels at full size
                return [[labels]]
    return _moved(op, results, op.event.inputs)


_OVERWRITES = kinds.family("setitem index_put index_copy masked_scatter scatter")
_ADDITIONS = kinds.family("index_add scatter_add")
_WRITES = _OVERWRITES | _ADDITIONS


@rule(_WRITES)
def _write(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    event = op.event
    source = event.args[2] if event.kind == "setitem" else event.inputs[-1]
    is_constant = event.kind == "scatter" and len(event.inputs) < 3
    if is_constant or not isinstance(source, Tensor):
        return [op.of(op.first)]
    if "reduce" in event.kwargs:
        return unknown(op, results)
    data = [op.first, source]
    if not any(map(op.of, data)):
        return [[]]
    if event.kind in _ADDITIONS or (event.kind == "index_put" and event.argument(3, "accumulate")):
        return [_added_up(op, results[0], data)]
    return _moved(op, results, data)


def _added_up(op: LabelledOp, result: Tensor, data: list[Tensor]) -> Labellings:
    """Labels that are added into one entry are all the same if their variance is zero."""

    def sums(power: int) -> Tensor:
        def value(operand: Tensor) -> Tensor:
            labels = _spread(op, operand, 0)
            return (labels != NOBODY) * labels.long() ** power

        return _run_on_labels(op, data, value)[0]

    count, total, squares = sums(0), sums(1), sums(2)
    labels = (total // count.clamp(min=1)).masked_fill(count * squares != total * total, SEVERAL)
    labels = compact(labels.to(algebra.DTYPE))
    if int(labels.min()) == SEVERAL:
        op.doubt = MIXES
        sizes = {size for owners in op.owners.values() for size in owners.batch_sizes}
        is_a_count = result.dim() == 1 and not result.requires_grad
        if is_a_count:  # of the tokens that each expert got, say. One that only one sample chose is not that sample's.
            return []
        if sizes == {len(result)} and varying_axes(labels) in ([], [0]):  # a graph's nodes pass messages
            return list(algebra.along(0, result.shape).labellings)
    return [labels]
