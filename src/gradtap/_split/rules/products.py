"""Matrix products, and the attention and recurrent layers that are made of them."""

import string
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradtap._ops import kinds
from gradtap._ops.event import flatten
from gradtap._split.labels import aligned, varying_axes
from gradtap._split.rules.along_axes import reduced
from gradtap._split.rules.base import UNKNOWN, LabelledOp, Labellings, fits, padded, rule, unknown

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
        return [labels for labels in op.of(right) if fits(labels, result)]  # a graph's nodes pass messages
    return found


@rule(kinds.family("matmul mm bmm mv dot sparse_mm spmm"))
def _product(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    left, right = op.event.inputs[:2][:: -1 if op.event.spelled.reflected else 1]
    return [_matrix_product(op, left, right, results[0])]


@rule(kinds.family("addmm addmv baddbmm"))
def _product_and_sum(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    named = op.named()
    left, right = (next(named[key] for key in keys if key in named) for keys in _FACTORS)
    added = [aligned(labels, results[0].dim()) for labels in op.of(named["input"])]
    return [op.merge([*_matrix_product(op, left, right, results[0]), *added])]


_FACTORS = (("mat1", "batch1", "mat"), ("mat2", "batch2", "vec"))


@rule(["linear", "grouped_mm"])
def _linear(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    x, weight = op.event.inputs[:2]
    if not any(op.of(operand) for operand in op.event.inputs[1:] if operand.is_floating_point()):
        return [reduced(op, op.of(x), [x.dim() - 1], results[0])]
    leading = string.ascii_uppercase[: x.dim() - 1]
    if len(op.event.inputs) > 2:
        return unknown(op, results)
    return [_contracted(op, [x, weight], [f"{leading}j", "kj"], f"{leading}k")]


@rule(["einsum"])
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


@rule(["outer"])
def _outer(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    return [_contracted(op, op.event.inputs, ["i", "k"], "ik")]


@rule(["cdist"])
def _all_distances(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    batch = string.ascii_uppercase[: results[0].dim() - 2]
    return [_contracted(op, op.event.inputs, [f"{batch}ij", f"{batch}kj"], f"{batch}ik")]


# Attention and recurrence


@rule(["scaled_dot_product_attention"])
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


@rule(["multi_head_attention_forward"])
def _multi_head_attention(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    if op.first.dim() != 3 or (labels := _batch_labels(op, op.event.inputs[:3], 1)) is None:
        return unknown(op, results)
    op.inner_rows = labels
    output, weights = [labels.view(1, -1, 1)], [[padded(labels, result.dim())] for result in results[1:]]
    return [output, *weights]


@rule(kinds.family("lstm gru rnn_tanh rnn_relu"))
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
        return unknown(op, results)
    op.inner_rows = found[0]
    shapes = [(-1, 1, 1) if axis == 0 else (1, -1, 1), *[(1, -1, 1)] * (len(results) - 1)]
    return [[labels.view(shape) for labels in found] for shape in shapes]


@rule(kinds.family("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"))
def _cell(op: LabelledOp, results: list[Tensor]) -> list[Labellings]:
    given = [labels for operand in op.event.inputs for labels in op.of(operand)]
    found = op.merge(op.pool(given, [op.first.dim() - 1]))
    op.inner_rows = found[0].reshape(-1) if found else None
    return [found] * len(results)
