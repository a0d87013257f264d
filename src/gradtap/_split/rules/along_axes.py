"""Ops that work entry by entry, along some axes, or sum over them."""

import torch
from torch import Tensor

from gradtap._ops import kinds
from gradtap._split.labels import DTYPE, aligned, along, compact
from gradtap._split.rules.base import UNKNOWN, LabelledOp, Labellings, axes_of, fits, padded, rule, unknown

# Entry by entry


@rule(
    kinds.CASTS | kinds.DROPOUTS | kinds.SMOOTH_RELUS | kinds.CLAMPS | kinds.DETACHES | kinds.STEPS,
    kinds.family(
        "contiguous clone alias long int bool byte short real imag where masked_fill tril triu relu leaky_relu rrelu "
        "hardsigmoid hardshrink softshrink softsign tanhshrink threshold log_sigmoid alpha_dropout invert and or xor "
        "floor_divide isfinite isclose expand expand_as broadcast_to bernoulli normal copy"
    ),
)
def entrywise(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    if op.event.kind in ("expand", "expand_as", "broadcast_to") or op.event.kind in kinds.CASTS:
        given = op.of(op.first)
    return [op.merge(aligned(labels, result.dim()) for labels in given) for result in results]


@rule(["broadcast_tensors"])
def _each_alone(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    nobodys = [torch.zeros((), dtype=DTYPE, device="cpu")]  # no labels would mean that it is pooled over the batch
    given = [op.of(operand) if id(operand) in op.owners else nobodys for operand in op.event.inputs]
    return [[aligned(labels, result.dim()) for labels in each] for each, result in zip(given, results, strict=True)]


# Along some axes


def _along(op: LabelledOp, results: list[Tensor], axes: list[int], *operands: Tensor) -> list[Labellings]:
    """Each entry of the result depends on all entries along these axes. The other axes keep their places."""
    given = [aligned(labels, op.first.dim()) for operand in operands or [op.first] for labels in op.of(operand)]
    apart = op.pool(given, axes)
    found = []
    for result in results:
        # With nothing else to go by, a sample keeps its place, as under batch norm.
        kept = apart or [labels for labels in given if fits(labels, result)]
        found.append(op.merge(padded(labels, result.dim()) for labels in kept))
    return found


@rule(kinds.family("softmax log_softmax softmin gumbel_softmax cumsum cumprod logcumsumexp normalize glu sort topk"))
def _along_dim(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    named = op.named()
    return _along(op, results, axes_of(named["dim"] if "dim" in named else op.event.args[1], op.first))


@rule(kinds.family("layer_norm rms_norm"))
def _along_normalised(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    shape = op.event.argument(1, "normalized_shape")
    count = 1 if isinstance(shape, int) else len(shape)
    return _along(op, results, list(range(op.first.dim() - count, op.first.dim())))


@rule(kinds.family("group_norm instance_norm interpolate local_response_norm fold"))
def within_rows(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return _along(op, results, list(range(1, op.first.dim())))


@rule(["grid_sample"])
def _within_rows_of_both(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return _along(op, results, list(range(1, op.first.dim())), *op.event.inputs[:2])


@rule(kinds.CONVOLUTIONS)
def _convolution(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    weight = op.event.inputs[1]
    if op.of(weight) or weight.dim() != op.first.dim():
        return unknown(op, results)
    return [op.pool(op.of(op.first), range(1, op.first.dim()))]


@rule(kinds.AVERAGE_POOLS, kinds.family("max_pool?d adaptive_max_pool?d lp_pool?d"))
def _pooling(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    spatial = int(op.event.kind[-2])
    return _along(op, results, list(range(op.first.dim() - spatial, op.first.dim())))


@rule(["batch_norm"])
def _batch_norm(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    is_training = op.named()["training"]
    return _along(op, results, [0, *range(2, op.first.dim())] if is_training else [])


@rule(["pad"])
def _pad(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    widths, last = list(op.event.argument(1, "pad")), op.first.dim() - 1
    axes = [last - place // 2 for place, width in enumerate(widths) if width]
    if all(labels.shape[axis] == 1 for labels in op.of(op.first) for axis in axes):
        return [op.of(op.first)]
    if op.event.argument(2, "mode", "constant") != "constant":
        return unknown(op, results)
    return [[compact(torch.nn.functional.pad(labels.expand(op.first.shape), widths)) for labels in op.of(op.first)]]


@rule(["embedding", "one_hot"])
def _lookup(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    ids = next(operand for operand in op.event.inputs if not operand.is_floating_point())
    if any(op.of(operand) for operand in op.event.inputs if operand is not ids):
        return unknown(op, results)
    return [[labels[..., None] for labels in op.of(ids)]]


@rule(["embedding_bag"])
def _bags(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    named, bags = op.named(), len(results[0])
    ids = named["input"]
    if op.of(named["weight"]) or op.of(named["per_sample_weights"]):
        op.doubt = UNKNOWN
    if ids.dim() == 2:
        return [op.pool(op.of(ids), [1])] if op.of(ids) else unknown(op, results)
    if not op.of(named["offsets"]) and id(ids) in op.owners and op.owners[id(ids)].batch_sizes == {len(ids)}:
        op.batch_size = bags  # the model was given all the bags' ids in one row
        return [list(along(0, results[0].shape).labellings)]
    return unknown(op, results)


@rule(["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def _regions(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    pictures = op.event.inputs[1][:, 0].long().cpu()
    by_picture = op.pool(op.of(op.first), [1, 2, 3])
    return [[compact(labels.expand(len(op.first), 1, 1, 1)[pictures]) for labels in by_picture]] * len(results)


# Reductions and losses


@rule(kinds.REDUCTIONS - {"max", "min"}, kinds.family("argmax argmin any all prod count_nonzero"))
def _reduction(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    dims = None
    if results[0].numel() > 1:
        named = op.named()
        dims = named["axis"] if "axis" in op.event.kwargs else named["dim"] if "dim" in named else op.event.args[1]
    return [reduced(op, op.of(op.first), axes_of(dims, op.first), result) for result in results]


def reduced(op: LabelledOp, given: Labellings, axes: list[int], result: Tensor) -> Labellings:
    kept = op.pool(given, axes)
    if result.numel() == 1:
        return [labels.reshape(result.shape) for labels in kept]
    return [labels if labels.dim() == result.dim() else labels.squeeze(axes) for labels in kept]


@rule(["max", "min"])
def _extreme(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return (entrywise if len(op.event.inputs) > 1 else _reduction)(op, results)


def _broadcast_operands(op: LabelledOp, operands: list[Tensor]) -> tuple[Labellings, int]:
    dims = max(operand.dim() for operand in operands)
    return op.merge(aligned(labels, dims) for operand in operands for labels in op.of(operand)), dims


@rule(kinds.REGRESSION_LOSSES, kinds.family("binary_cross_entropy binary_cross_entropy_with_logits kl_div"))
def _entrywise_loss(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given, dims = _broadcast_operands(op, op.event.inputs)
    return [given if results[0].dim() else reduced(op, given, list(range(dims)), results[0])]


@rule(["cross_entropy", "nll_loss"])
def _class_loss(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if any(operand.requires_grad for operand in op.event.inputs[1:]):
        return unknown(op, results)
    return [reduced(op, op.of(op.first), [1] if results[0].dim() else axes_of(None, op.first), results[0])]


@rule(["cosine_similarity", "pairwise_distance"])
def _distance(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given, dims = _broadcast_operands(op, op.event.inputs[:2])
    axis = op.event.argument(2, "dim", 1) if op.event.kind == "cosine_similarity" else -1
    return [reduced(op, given, [axis % dims], results[0])]
