"""Each sample's share of what one node sends to a weight, from what the node received in the real pass.

Where the samples never meet, a row of that gradient is one sample's alone. A linear layer, a convolution, an embedding
or a norm then needs only that and its input. Any other node is called again with one sample's rows.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from gradtap import _torch
from gradtap._split.labels import varying_axes
from gradtap._torch import GradFn, saved_field

_ENTRYWISE = frozenset({"add", "sub", "mul", "div", "addcmul", "where", "lerp", "pow", "expand"})


class SampleRows:
    """Sorts a tensor's rows by sample. A row is what lies along the axes where the labels do not change."""

    def __init__(self, labels: Tensor, samples: int, axes: list[int], shape: torch.Size) -> None:
        self._axes, self._samples = axes, samples
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        owners = labels.expand(sizes).reshape(-1).long() - 1
        numbers, each = torch.arange(samples, device="cpu"), len(owners) // samples
        self._is_in_blocks = torch.equal(owners, numbers.repeat_interleave(each))
        self._is_in_turns = not self._is_in_blocks and torch.equal(owners, numbers.repeat(each))
        if not (self._is_in_blocks or self._is_in_turns):
            counts = torch.bincount(owners + 1, minlength=samples + 1).tolist()
            by_sample = list(owners.argsort(stable=True).split(counts)[1:])
            self._places = torch.nn.utils.rnn.pad_sequence(by_sample, batch_first=True, padding_value=len(owners))

    def sorted(self, tensor: Tensor) -> Tensor:
        """As (sample, row, ...), with rows of zeros where a sample has fewer than others."""
        rows = tensor.movedim(self._axes, list(range(len(self._axes))))
        rows = rows.reshape(-1, *rows.shape[len(self._axes) :])
        if self._is_in_blocks:
            return rows.unflatten(0, (self._samples, -1))
        if self._is_in_turns:
            return rows.unflatten(0, (-1, self._samples)).transpose(0, 1)
        return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[self._places.to(rows.device)]


class Formula:
    """Is made while the node has what it saved."""

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        """Of these samples, along a first axis."""
        raise NotImplementedError

    def products(self, whole: Tensor) -> tuple[Tensor, Tensor] | None:
        """Each sample's square and its product with `whole`, where that is cheaper without its gradient."""
        return None


class WeightUse:
    """One edge from a node with labels towards weights, and what the node received."""

    def __init__(self, node: GradFn, position: int, labels: dict[int, Tensor], samples: int) -> None:
        self.node, self.position, self.labels, self.samples = node, position, labels, samples
        parent, index = node.next_functions[position]
        assert parent is not None
        self.edge = (parent, index)
        self.shape = _torch.output_shape(parent, index)
        self._formula = self._choose()

    @property
    def calls_again(self) -> bool:
        return self._formula is _Masked

    def formula(self, received: _torch.Gradients) -> Formula:
        return self._formula(self, received)

    def rows(self, axes: list[int]) -> SampleRows:
        return SampleRows(self.labels[0], self.samples, axes, _torch.output_shape(self.node, 0))

    def _choose(self) -> Callable[["WeightUse", _torch.Gradients], Formula]:
        name, position = _torch.name_of(self.node), self.position
        first, *others = _torch.output_dtypes(self.node)
        if others or first.is_complex:
            return _Masked
        labels = self.labels[0]
        axes, broadcast = varying_axes(labels), (1,) * (labels.dim() - len(self.shape)) + tuple(self.shape)
        is_shared = len(broadcast) == labels.dim() and all(broadcast[axis] == 1 for axis in axes)
        if name in ("addmm", "mm") and axes in ([], [0]) and position == len(self.node.next_functions) - 1:
            return _MatrixProduct
        if name == "convolution" and axes in ([], [0]) and position > 0:
            return _Convolution if position == 1 else _channel_sums
        if name == "embedding" and labels.shape[-1] == 1 and not saved_field(self.node, "scale_grad_by_freq"):
            return _Embedding
        if name in ("native_batch_norm", "native_group_norm") and axes in ([], [0]) and position > 0:
            return _channel_sums
        has_entrywise_sums = name in _ENTRYWISE or (name, position) == ("addmm", 0)
        if is_shared and (has_entrywise_sums or (name == "native_layer_norm" and position > 0)):
            return _entrywise_sums
        return _Masked


class _Masked(Formula):
    def __init__(self, use: WeightUse, received: _torch.Gradients) -> None:
        self._use, self._received = use, received

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        use, found = self._use, []
        for sample in range(use.samples)[samples]:
            own = [None if g is None else only(g, use.labels[n], sample) for n, g in enumerate(self._received)]
            sent = _torch.call_node(use.node, own)[use.position]
            assert sent is not None
            found.append(_torch.fitted(sent, *use.edge).to_dense())
        stacked = torch.stack(found)
        return stacked if stacked.is_complex() else stacked.to(dtype)


def only(gradient: Tensor, labels: Tensor, sample: int) -> Tensor:
    """With zeros for the other samples, also where they have a NaN."""
    return torch.where(labels.to(gradient.device) == sample + 1, gradient, 0)


class _Sums(Formula):
    """A weight whose gradient is a sum over rows."""

    def __init__(self, rows: Tensor, like: list[int], shape: torch.Size) -> None:
        self._rows, self._like, self._shape = rows, like, shape

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        rows = self._rows[samples]
        return rows.to(dtype).sum_to_size(len(rows), 1, *self._like).reshape(len(rows), *self._shape)


def _sums(use: WeightUse, unsummed: Tensor, like: list[int]) -> Formula:
    """`like` is the weight's shape, as it was broadcast against `unsummed`."""
    axes = varying_axes(use.labels[0])
    rows = use.rows(axes).sorted(unsummed)
    sums = _Sums(rows, [size for axis, size in enumerate(like) if axis not in axes], use.shape)
    if use.samples * use.shape.numel() < rows.numel():  # then the gradient need not be held
        reduced = sums.gradients(slice(None), _torch.widened(rows[:0]).dtype)
        return _Sums(reduced[:, None], list(use.shape), use.shape)
    return sums


def _entrywise_sums(use: WeightUse, received: _torch.Gradients) -> Formula:
    node, name, (unsummed,) = use.node, _torch.name_of(use.node), received
    assert unsummed is not None
    if name == "native_layer_norm" and use.position == 1:
        x, mean, inverse_std = (saved_field(node, field) for field in ("input", "result1", "result2"))
        unsummed = (x - mean).mul_(inverse_std).mul_(unsummed)
    elif name == "addmm" and (beta := saved_field(node, "beta")) != 1:
        unsummed = unsummed * beta
    elif name in _ENTRYWISE - {"expand"}:
        sent = _torch.call_node(node, received)[use.position]
        assert sent is not None
        assert sent.shape == unsummed.shape
        unsummed = sent
    return _sums(use, unsummed, [1] * (unsummed.dim() - len(use.shape)) + list(use.shape))


def _channel_sums(use: WeightUse, received: _torch.Gradients) -> Formula:
    node, name, (unsummed,) = use.node, _torch.name_of(use.node), received
    assert unsummed is not None
    field = functools.partial(saved_field, node)
    if name == "native_group_norm" and use.position == 1:
        unsummed = unsummed * F.group_norm(field("input"), field("group"), eps=field("eps"))
    elif name == "native_batch_norm" and use.position == 1:
        is_training = field("training")  # as it is for instance norm
        means, variances = (None, None) if is_training else (field("running_mean"), field("running_var"))
        unsummed = unsummed * F.batch_norm(field("input"), means, variances, training=is_training, eps=field("eps"))
    return _sums(use, unsummed, [1, unsummed.shape[1], *[1] * (unsummed.dim() - 2)])


class _MatrixProduct(Formula):
    def __init__(self, use: WeightUse, received: _torch.Gradients) -> None:
        (gradient,), rows = received, use.rows([0])
        assert gradient is not None
        is_addmm = _torch.name_of(use.node) == "addmm"
        if is_addmm and (alpha := saved_field(use.node, "alpha")) != 1:
            gradient = gradient * alpha
        self._inputs = rows.sorted(saved_field(use.node, "mat1" if is_addmm else "self").detach())
        self._gradients = rows.sorted(gradient)

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        return self._inputs[samples].to(dtype).mT @ self._gradients[samples].to(dtype)

    def products(self, whole: Tensor) -> tuple[Tensor, Tensor] | None:
        """The square of a sum of outer products needs only the products of their rows (Goodfellow, 2015)."""
        count, (wide_in, wide_out) = self._inputs.shape[1], whole.shape
        if 2 * count * (wide_in + wide_out) > wide_in * wide_out and count > 1:
            return None
        inputs, gradients = self._inputs.to(whole.dtype), self._gradients.to(whole.dtype)
        squares = (inputs @ inputs.mT).mul_(gradients @ gradients.mT).sum((1, 2)).clamp_(min=0)
        if wide_in < wide_out:  # the narrower side, for the smaller temporary
            return squares, (gradients @ whole.T).mul_(inputs).sum((1, 2))
        return squares, (inputs @ whole).mul_(gradients).sum((1, 2))


class _Convolution(Formula):
    def __init__(self, use: WeightUse, received: _torch.Gradients) -> None:
        (gradient,), rows = received, use.rows([0])
        assert gradient is not None
        self._inputs = rows.sorted(saved_field(use.node, "input").detach())
        self._gradients, self._weight = rows.sorted(gradient), saved_field(use.node, "weight").detach()
        fields = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
        self._settings = [saved_field(use.node, field) for field in fields]

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        backward, weight = torch.ops.aten.convolution_backward, self._weight.to(dtype)
        pairs = zip(self._gradients[samples].to(dtype), self._inputs[samples].to(dtype), strict=True)
        return torch.stack([backward(*pair, weight, None, *self._settings, [False, True, False])[1] for pair in pairs])


class _Embedding(Formula):
    def __init__(self, use: WeightUse, received: _torch.Gradients) -> None:
        (gradient,), self._shape = received, use.shape
        assert gradient is not None
        ids = saved_field(use.node, "indices")
        rows = use.rows(list(range(ids.dim())))
        if 0 <= (padding := saved_field(use.node, "padding_idx")) < use.shape[0]:  # none reads as a huge number
            gradient = gradient.masked_fill(ids[..., None] == padding, 0)
        self._ids, self._gradients = rows.sorted(ids).long(), rows.sorted(gradient)

    def _keys(self, ids: Tensor) -> Tensor:
        """A number for each pair of a sample and an id."""
        return (ids + torch.arange(len(ids), device=ids.device)[:, None] * self._shape[0]).reshape(-1)

    def gradients(self, samples: slice, dtype: torch.dtype) -> Tensor:
        ids, gradients = self._ids[samples], self._gradients[samples].to(dtype).flatten(0, 1)
        tables = gradients.new_zeros(len(ids) * self._shape[0], self._shape[1])
        return tables.index_add_(0, self._keys(ids), gradients).view(len(ids), *self._shape)

    def products(self, whole: Tensor) -> tuple[Tensor, Tensor]:
        gradients = self._gradients.to(whole.dtype)
        keys, places = self._keys(self._ids).unique(return_inverse=True)
        sums = gradients.new_zeros(len(keys), self._shape[1]).index_add_(0, places, gradients.flatten(0, 1))
        squares = sums.new_zeros(len(gradients)).index_add_(0, keys // self._shape[0], sums.square_().sum(1))
        return squares, whole[self._ids].mul_(gradients).sum((1, 2))


def chunks(samples: int, entries: int, most: int = 1 << 18) -> list[slice]:
    """So few samples at a time that their gradients of this many entries each stay in the cache."""
    step = max(1, min(math.ceil(samples / 2), most // max(1, entries)))
    return [slice(start, start + step) for start in range(0, samples, step)]
