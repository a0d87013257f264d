"""`force_grad=True`: gives a graph to a model's floating inputs and to embeddings' outputs."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries
from gradtap._ops.event import OpEvent, flatten

_EMBEDDINGS = frozenset({"embedding", "embedding_bag"})
LOOKUPS = _EMBEDDINGS | {"index", "index_select"}


class _Forced(torch.autograd.Function):
    """Its result is no leaf, so the model may write to it, and it is the caller's memory, so the caller sees that."""

    gradtap_op = ("force_grad", "gate")

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def lacks_graph(tensor: Tensor) -> bool:
    return entries.is_differentiable(tensor) and not tensor.requires_grad and _torch.is_ordinary(tensor)


def with_graph(tensor: Tensor) -> Tensor:
    """The gradient ends in a leaf of gradtap's own."""
    with _torch.unseen(grad=True):
        values = tensor.clone() if tensor.is_inference() else tensor
        forced = _Forced.apply(values.detach().requires_grad_())
        forced.grad_fn.original = tensor
        return forced


def original_of(node: _torch.GradFn) -> Tensor | None:
    """The tensor that this node gave a graph, if that is what it does."""
    return cast(Any, node).original if _torch.function_of(node) is _Forced else None


def asks_for_a_graph_again(kind: str, args: _torch.Args) -> bool:
    """`x.requires_grad = True` in a forward. It is legal on plain data, and raises once that has been given a graph."""
    return kind == "set_requires_grad" and args[1] is True and args[0].grad_fn is not None


def is_frozen_lookup(event: OpEvent, result: object) -> bool:
    """Whether an op of `LOOKUPS` has taken rows of a frozen table: by `F.embedding`, or as in `self.table[ids]`."""
    with _torch.unseen():
        if not (event.grad_mode and isinstance(result, Tensor) and lacks_graph(result)):
            return False
        if event.kind in _EMBEDDINGS:
            return True
        table, *indices = flatten(event.args, event.kwargs)
        by_ids = any(index.dim() and index.dtype in (torch.int32, torch.int64) for index in indices)
        return isinstance(table, nn.Parameter) and table.dim() == 2 and by_ids


def force_inputs(args: _torch.Args, kwargs: _torch.Kwargs) -> tuple[_torch.Args, Callable[[], None]]:
    """The new `args`, and what undoes the rest: `kwargs` and the caller's lists and dicts are changed in place."""
    forced: dict[int, Tensor] = {}  # by the id of the caller's tensor, so that `query is key` still holds
    originals: dict[int, Tensor] = {}

    def force(tensor: Tensor) -> Tensor:
        if not lacks_graph(tensor):
            return tensor
        if id(tensor) not in forced:
            forced[id(tensor)] = with_graph(tensor)
            originals[id(forced[id(tensor)])] = tensor
        return forced[id(tensor)]

    def undo() -> None:
        entries.substitute((args, kwargs), lambda tensor: originals.get(id(tensor), tensor))
        forced.clear()

    with _torch.unseen(grad=True):
        return entries.substitute((args, kwargs), force)[0], undo
