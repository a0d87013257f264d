"""How each kind of op carries the labels of its operands to its results.

A rule vouches that an entry of the result depends only on entries with its own label, or else says that it can't.
"""

import functools
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls import entries
from gradtap._ops import kinds, spellings
from gradtap._ops.event import OpEvent, flatten
from gradtap._split import labels as algebra
from gradtap._split.labels import NOBODY, SEVERAL, Owners, aligned, compact, merged, pooled, varying_axes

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
_RULES: dict[str, Rule] = {}


def _rule(*families: Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update((kind, rule) for family in families for kind in family)
        return rule

    return register


def follow(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    rule = _RULES.get(op.event.kind) or (_entrywise if _is_pointwise(op.event.kind) else _unknown)
    try:
        found = rule(op, results)
        if all(_fits(labels, result) for each, result in zip(found, results, strict=True) for labels in each):
            return found
    except (RuntimeError, TypeError, ValueError, LookupError):  # an overload that the rule is not written for
        pass
    return _unknown(op, results)


def _fits(labels: Tensor, result: Tensor) -> bool:
    sizes = zip(labels.shape, result.shape, strict=False)
    return labels.dim() == result.dim() and all(size in (1, whole) for size, whole in sizes)


@functools.cache
def _is_pointwise(kind: str) -> bool:
    packet: Any = getattr(torch.ops.aten, kind, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _axes(dims: int | Sequence[int] | None, tensor: Tensor) -> list[int]:
    if dims is None or (not isinstance(dims, int) and not len(dims)) or not tensor.dim():
        return list(range(tensor.dim()))
    return [dim % tensor.dim() for dim in ([dims] if isinstance(dims, int) else dims)]


def _padded(labels: Tensor, dims: int) -> Tensor:
    """With axes of size 1 added or taken away at the end."""
    return labels.reshape((*labels.shape, *(1,) * dims)[:dims])


# Ops with no rule


def carried(labels: Tensor, shape: Sequence[int]) -> Tensor | None:
    """The labels at the same axes of another shape, or at its only axis of their size."""
    axes = varying_axes(labels)
    if all(axis < len(shape) and shape[axis] == labels.shape[axis] for axis in axes):
        return _padded(labels, len(shape))
    if len(axes) == 1 and list(shape).count(labels.numel()) == 1:
        return labels.reshape([size if size == labels.numel() else 1 for size in shape])
    return None


def _unknown(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    found = []
    for result in results:
        kept = [moved for labels in given if (moved := carried(labels, result.shape)) is not None]
        op.is_lost = op.is_lost or (not kept and result.numel() > 1 and result.requires_grad)
        found.append(op.merge(kept))
    if any(labels.numel() > 1 for labels in given):
        op.doubt = op.doubt or UNKNOWN
    return found


# Entry by entry


@_rule(
    kinds.CASTS | kinds.DROPOUTS | kinds.SMOOTH_RELUS | kinds.CLAMPS | kinds.DETACHES | kinds.STEPS,
    kinds.family(
        "contiguous clone alias long int bool byte short real imag where masked_fill tril triu relu leaky_relu rrelu "
        "hardsigmoid hardshrink softshrink softsign tanhshrink threshold log_sigmoid alpha_dropout invert and or xor "
        "floor_divide isfinite isclose expand expand_as broadcast_to bernoulli normal copy"
    ),
)
def _entrywise(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    if op.event.kind in ("expand", "expand_as", "broadcast_to") or op.event.kind in kinds.CASTS:
        given = op.of(op.first)
    return [op.merge(aligned(labels, result.dim()) for labels in given) for result in results]


@_rule(["broadcast_tensors"])
def _each_alone(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    pairs = zip(op.event.inputs, results, strict=True)
    return [[aligned(labels, result.dim()) for labels in op.of(operand)] for operand, result in pairs]


# Along some axes


def _along(op: LabelledOp, results: list[Tensor], axes: list[int], *operands: Tensor) -> list[Labellings]:
    """Each entry of the result depends on all entries along these axes. The other axes keep their places."""
    given = [aligned(labels, op.first.dim()) for operand in operands or [op.first] for labels in op.of(operand)]
    apart = op.pool(given, axes)
    found = []
    for result in results:
        # With nothing else to go by, a sample keeps its place, as under batch norm.
        kept = apart or [labels for labels in given if _fits(labels, result)]
        found.append(op.merge(_padded(labels, result.dim()) for labels in kept))
    return found


@_rule(kinds.family("softmax log_softmax softmin gumbel_softmax cumsum cumprod logcumsumexp normalize glu sort topk"))
def _along_dim(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    named = op.named()
    return _along(op, results, _axes(named["dim"] if "dim" in named else op.event.args[1], op.first))


@_rule(kinds.family("layer_norm rms_norm"))
def _along_normalised(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    shape = op.event.argument(1, "normalized_shape")
    count = 1 if isinstance(shape, int) else len(shape)
    return _along(op, results, list(range(op.first.dim() - count, op.first.dim())))


@_rule(kinds.family("group_norm instance_norm interpolate local_response_norm fold"))
def _within_rows(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return _along(op, results, list(range(1, op.first.dim())))


@_rule(["grid_sample"])
def _within_rows_of_both(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return _along(op, results, list(range(1, op.first.dim())), *op.event.inputs[:2])


@_rule(kinds.CONVOLUTIONS)
def _convolution(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    weight = op.event.inputs[1]
    if op.of(weight) or weight.dim() != op.first.dim():
        return _unknown(op, results)
    return [op.pool(op.of(op.first), range(1, op.first.dim()))]


@_rule(kinds.AVERAGE_POOLS, kinds.family("max_pool?d adaptive_max_pool?d lp_pool?d"))
def _pooling(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    spatial = int(op.event.kind[-2])
    return _along(op, results, list(range(op.first.dim() - spatial, op.first.dim())))


@_rule(["batch_norm"])
def _batch_norm(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    is_training = op.named()["training"]
    return _along(op, results, [0, *range(2, op.first.dim())] if is_training else [])


@_rule(["pad"])
def _pad(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    widths, last = list(op.event.argument(1, "pad")), op.first.dim() - 1
    axes = [last - place // 2 for place, width in enumerate(widths) if width]
    if all(labels.shape[axis] == 1 for labels in op.of(op.first) for axis in axes):
        return [op.of(op.first)]
    if op.event.argument(2, "mode", "constant") != "constant":
        return _unknown(op, results)
    return [[compact(torch.nn.functional.pad(labels.expand(op.first.shape), widths)) for labels in op.of(op.first)]]


@_rule(["embedding", "one_hot"])
def _lookup(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    ids = next(operand for operand in op.event.inputs if not operand.is_floating_point())
    if any(op.of(operand) for operand in op.event.inputs if operand is not ids):
        return _unknown(op, results)
    return [[labels[..., None] for labels in op.of(ids)]]


@_rule(["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def _regions(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    pictures = op.event.inputs[1][:, 0].long().cpu()
    by_picture = op.pool(op.of(op.first), [1, 2, 3])
    return [[compact(labels.expand(len(op.first), 1, 1, 1)[pictures]) for labels in by_picture]] * len(results)


# Reductions and losses


@_rule(kinds.REDUCTIONS - {"max", "min"}, kinds.family("argmax argmin any all prod count_nonzero"))
def _reduction(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    dims = None
    if results[0].numel() > 1:
        named = op.named()
        dims = named["axis"] if "axis" in op.event.kwargs else named["dim"] if "dim" in named else op.event.args[1]
    return [_reduced(op, op.of(op.first), _axes(dims, op.first), result) for result in results]


def _reduced(op: LabelledOp, given: Labellings, axes: list[int], result: Tensor) -> Labellings:
    kept = op.pool(given, axes)
    if result.numel() == 1:
        return [labels.reshape(result.shape) for labels in kept]
    return [labels if labels.dim() == result.dim() else labels.squeeze(axes) for labels in kept]


@_rule(["max", "min"])
def _extreme(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return (_entrywise if len(op.event.inputs) > 1 else _reduction)(op, results)


def _broadcast_operands(op: LabelledOp, operands: list[Tensor]) -> tuple[Labellings, int]:
    dims = max(operand.dim() for operand in operands)
    return op.merge(aligned(labels, dims) for operand in operands for labels in op.of(operand)), dims


@_rule(kinds.REGRESSION_LOSSES, kinds.family("binary_cross_entropy binary_cross_entropy_with_logits kl_div"))
def _entrywise_loss(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given, dims = _broadcast_operands(op, op.event.inputs)
    return [given if results[0].dim() else _reduced(op, given, list(range(dims)), results[0])]


@_rule(["cross_entropy", "nll_loss"])
def _class_loss(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if any(operand.requires_grad for operand in op.event.inputs[1:]):
        return _unknown(op, results)
    return [_reduced(op, op.of(op.first), [1] if results[0].dim() else _axes(None, op.first), results[0])]


@_rule(["cosine_similarity", "pairwise_distance"])
def _distance(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given, dims = _broadcast_operands(op, op.event.inputs[:2])
    axis = op.event.argument(2, "dim", 1) if op.event.kind == "cosine_similarity" else -1
    return [_reduced(op, given, [axis % dims], results[0])]


# Products


def _contracted(op: LabelledOp, operands: Sequence[Tensor], terms: Sequence[str], output: str) -> Labellings:
    """As `einsum` with one letter for each axis."""
    found = []
    for operand, letters in zip(operands, terms, strict=True):
        summed = [axis for axis, letter in enumerate(letters) if letter not in output]
        staying = [letter for letter in letters if letter in output]
        for labels in op.pool(op.of(operand), summed):
            labels = labels.squeeze(summed).permute([staying.index(x) for x in output if x in staying])
            sizes = iter(labels.shape)
            found.append(labels.reshape([next(sizes) if letter in staying else 1 for letter in output]))
    return op.merge(found)


def _matrix_product(op: LabelledOp, left: Tensor, right: Tensor, result: Tensor) -> Labellings:
    batch = string.ascii_uppercase[: max(left.dim(), right.dim(), 2) - 2]
    rows, columns = "i" * (left.dim() > 1), "k" * (right.dim() > 1)
    terms = [(batch + rows + "j")[-left.dim() :], (batch + "j" + columns)[-right.dim() :]]
    found = _contracted(op, [left, right], terms, batch + rows + columns)
    if not found and left.dim() == 2 and left.shape[0] == left.shape[1] and not op.of(left):
        return [labels for labels in op.of(right) if _fits(labels, result)]  # a graph's nodes pass messages
    return found


@_rule(kinds.family("matmul mm bmm mv dot sparse_mm spmm"))
def _product(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    left, right = op.event.inputs[:2][:: -1 if op.event.spelled.reflected else 1]
    return [_matrix_product(op, left, right, results[0])]


@_rule(kinds.family("addmm addmv baddbmm"))
def _product_and_sum(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    named = op.named()
    left, right = (next(named[key] for key in keys if key in named) for keys in _FACTORS)
    added = [aligned(labels, results[0].dim()) for labels in op.of(named["input"])]
    return [op.merge([*_matrix_product(op, left, right, results[0]), *added])]


_FACTORS = (("mat1", "batch1", "mat"), ("mat2", "batch2", "vec"))


@_rule(["linear", "grouped_mm"])
def _linear(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    x, weight = op.event.inputs[:2]
    if not any(op.of(operand) for operand in op.event.inputs[1:] if operand.is_floating_point()):
        return [_reduced(op, op.of(x), [x.dim() - 1], results[0])]
    leading = string.ascii_uppercase[: x.dim() - 1]
    if len(op.event.inputs) > 2:
        return _unknown(op, results)
    return [_contracted(op, [x, weight], [f"{leading}j", "kj"], f"{leading}k")]


@_rule(["einsum"])
def _einsum(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given, arrow, output = op.event.args[0].replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        output = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))

    def spelled_out(term: str, dims: int) -> str:
        """The axes of an ellipsis are numbered from its end."""
        count = dims - len(term.replace("...", ""))
        return term.replace("...", string.digits[:count][::-1])

    terms = [spelled_out(term, operand.dim()) for term, operand in zip(terms, op.event.inputs, strict=True)]
    return [_contracted(op, op.event.inputs, terms, spelled_out(output, results[0].dim()))]


@_rule(["outer"])
def _outer(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return [_contracted(op, op.event.inputs, ["i", "k"], "ik")]


@_rule(["cdist"])
def _all_distances(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    batch = string.ascii_uppercase[: results[0].dim() - 2]
    return [_contracted(op, op.event.inputs, [f"{batch}ij", f"{batch}kj"], f"{batch}ik")]


# Attention and recurrence


@_rule(["scaled_dot_product_attention"])
def _attention(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    query, *others = op.event.inputs
    dims = results[0].dim()
    of_queries = op.pool([aligned(labels, dims) for labels in op.of(query)], [dims - 1])
    given = [aligned(labels, dims) for other in others for labels in op.of(other)]
    return [op.merge([*of_queries, *op.pool(given, [dims - 2, dims - 1])])]


def _batch_labels(op: LabelledOp, operands: Iterable[Tensor], axis: int) -> Tensor | None:
    """Of operands with three axes, whose samples must lie along this one. The labels have that axis alone."""
    given = [labels for operand in operands for labels in op.of(operand)]
    if given and all(varying_axes(labels) == [1 - axis] for labels in given):
        op.time_axis = axis
    apart = op.merge(labels.reshape(-1) for labels in op.pool(given, [1 - axis, 2]))
    return apart[0] if len(apart) == 1 else None


@_rule(["multi_head_attention_forward"])
def _multi_head_attention(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.first.dim() != 3 or (labels := _batch_labels(op, op.event.inputs[:3], 1)) is None:
        return _unknown(op, results)
    op.inner_rows = labels
    output, weights = [labels.view(1, -1, 1)], [[_padded(labels, result.dim())] for result in results[1:]]
    return [output, *weights]


@_rule(kinds.family("lstm gru rnn_tanh rnn_relu"))
def _recurrent(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.first.dim() == 2:  # packed: the first rows are the first time step of each sequence
        count = int(op.event.args[1][0])
        rows = [labels.expand(len(op.first), 1) for labels in op.pool(op.of(op.first), [1])]
        op.doubt = UNKNOWN
        return [rows, *([labels[:count].view(1, -1, 1) for labels in rows] for _ in results[1:])]
    axis = 0 if op.event.args[-1] else 1  # batch_first
    labels = _batch_labels(op, [op.first], axis)
    states = [each.reshape(-1) for state in flatten(op.event.args[1:2], {}) for each in op.pool(op.of(state), [0, 2])]
    found = op.merge(states if labels is None else [labels, *states])
    if op.time_axis is not None or not found:
        return _unknown(op, results)
    op.inner_rows = found[0]
    shapes = [(-1, 1, 1) if axis == 0 else (1, -1, 1), *[(1, -1, 1)] * (len(results) - 1)]
    return [[labels.view(shape) for labels in found] for shape in shapes]


@_rule(kinds.family("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"))
def _cell(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    found = op.merge(op.pool(given, [op.first.dim() - 1]))
    op.inner_rows = found[0].reshape(-1) if found else None
    return [found] * len(results)


# Ops that move entries: each is run on the labels themselves


@_rule(kinds.family("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel unsafe_view"))
def _reshape(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return [[algebra.reshaped(labels, op.shapes[id(op.first)], results[0].shape) for labels in op.of(op.first)]]


def _run_on_labels(op: LabelledOp, data: list[Tensor], value: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The op's results, with `value` of each tensor in `data`. Its other tensors are indices, and stay."""
    event = op.event
    ids = set(map(id, data))
    args, kwargs = entries.copied((event.args, event.kwargs), lambda t: value(t) if id(t) in ids else t.detach().cpu())
    kwargs = {key: argument for key, argument in kwargs.items() if key not in ("alpha", "out")}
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


@_rule(
    kinds.SPLITS,
    kinds.family(
        "permute transpose t T mT H mH movedim flip roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle repeat "
        "tile repeat_interleave narrow select diagonal diag diag_embed masked_select take atleast_?d "
        "pack_padded_sequence"
    ),
)
def _rearrangement(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    found = _moved(op, results, [op.first])
    return [found[0], []] if op.event.kind == "pack_padded_sequence" else found


@_rule(["unfold"])
def _unfold(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    is_method = results[0].dim() > op.first.dim()
    return (_rearrangement if is_method else _within_rows)(op, results)


@_rule(["as_strided"])
def _window(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.first.untyped_storage().data_ptr() != results[0].untyped_storage().data_ptr():
        return _unknown(op, results)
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


@_rule(kinds.family("index index_select gather take_along_dim"))
def _selection(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.of(op.first):
        return _moved(op, results, [op.first])
    # A table that belongs to nobody is looked up, so its rows go to the samples that ask for them.
    index = op.event.inputs[-1]
    is_by_rows = op.event.kind == "index" and op.event.args[1] is index and index.dtype is not torch.bool
    if is_by_rows or op.event.kind in ("gather", "take_along_dim"):
        return [[_padded(labels, results[0].dim()) for labels in op.of(index)]]
    return [[]]


@_rule(kinds.JOINS, ["pad_sequence"])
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


@_rule(_WRITES)
def _write(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    event = op.event
    source = event.args[2] if event.kind == "setitem" else event.inputs[-1]
    is_constant = event.kind == "scatter" and len(event.inputs) < 3
    if is_constant or not isinstance(source, Tensor):
        return [op.of(op.first)]
    if "reduce" in event.kwargs:
        return _unknown(op, results)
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
        if sizes == {len(result)} and varying_axes(labels) in ([], [0]):  # a graph's nodes pass messages
            return list(algebra.along(0, result.shape).labellings)
    return [labels]


def is_followed(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or _torch.is_dtensor(tensor))
