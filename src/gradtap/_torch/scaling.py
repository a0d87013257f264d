"""The loss scale. `GradScaler.scale` is wrapped to mark the node of its result, and a backward looks for that mark."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradtap._torch.internals import GradFn, unseen
from gradtap._torch.libraries import engine_loss_scale, running_engine
from gradtap._torch.nodes import leaf_of, name_of, node_of, saved_tensors, walk
from gradtap._torch.settings import run_while_compiling
from gradtap._torch.tensors import memory

_MARK = "gradtap.loss_scale"
_PARTLY = "A GradScaler scaled only a part of this loss, so its gradients have no one scale. Scale the whole loss."
_SEVERAL = "GradScalers with different scales each scaled a part of this loss, so its gradients have no one scale."


class LossScale(NamedTuple):
    factor: Tensor  # the scaler's own, which its next `update` changes
    nodes: list[GradFn]  # the products with it
    doubt: str  # why not all of the gradient carries this factor; empty if it does


_any_mark = threading.Event()  # until there is one, no graph needs a search
_compiled_scalers: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()  # those that scale inside compiled code


def scale_of(scaler: GradScaler) -> Tensor | None:
    return getattr(scaler, "_scale", None) if scaler.is_enabled() else None


def marking_scale(scale: Callable[..., object], scaler: GradScaler, *args: object, **kwargs: object) -> object:
    """The wrapper of `GradScaler.scale`."""
    if torch.compiler.is_dynamo_compiling():
        _note_compiled(id(scaler))
        return scale(scaler, *args, **kwargs)
    return _marked(scale(scaler, *args, **kwargs), scaler)


def _note_compiled(address: int) -> None:
    """The dynamo of PyTorch 2.9 can hand over no object, only its `id`. The frame being compiled keeps it alive."""
    if isinstance(scaler := ctypes.cast(address, ctypes.py_object).value, GradScaler):
        _compiled_scalers.add(scaler)


run_while_compiling(_note_compiled)


def _marked(scaled: object, scaler: GradScaler) -> object:
    if isinstance(scaled, Iterator):  # the result for a generator of losses is lazy
        return (_marked(loss, scaler) for loss in scaled)
    if isinstance(scaled, list | tuple):
        for loss in scaled:
            _marked(loss, scaler)
    elif isinstance(scaled, Tensor) and (factor := scale_of(scaler)) is not None:
        with unseen():
            if (node := node_of(scaled)) is not None:
                node.metadata[_MARK] = factor
                _any_mark.set()
    return scaled


def loss_scale(roots: Sequence[object]) -> LossScale | None:
    """The scale that a backward from these tensors or gradient edges carries, or None if it has none."""
    if (scale := _deepspeeds_scale(roots)) is not None or not (_any_mark.is_set() or _compiled_scalers):
        return scale
    marked: dict[GradFn, Tensor] = {}

    def is_marked(node: GradFn) -> bool:
        if (factor := node.metadata.get(_MARK)) is not None:
            marked[node] = factor
        return factor is not None

    with unseen():
        starts = [node_of(root) for root in roots]
        unscaled_leaves = [node for node in walk(starts, is_marked) if leaf_of(node) is not None]
        if not marked:
            return _compiled_scale(starts)
        factors = list({id(factor): factor for factor in marked.values()}.values())
        if len(factors) > 1 and len(set(map(float, factors))) > 1:
            return LossScale(factors[0], list(marked), _SEVERAL)
    if unscaled_leaves:
        return LossScale(factors[0], list(marked), _PARTLY)
    return LossScale(factors[0], list(marked), "")


def _deepspeeds_scale(roots: Sequence[object]) -> LossScale | None:
    """Its own scaler leaves no mark, and not every set-up scales the loss, so the root must be a product with it."""
    engine = running_engine()
    if engine is None or len(roots) != 1 or not engine.fp16_enabled():
        return None
    with unseen():
        product = node_of(roots[0])
        if product is None or name_of(product) != "mul":
            return None
        constants = [
            saved for saved in saved_tensors(product) if saved.is_cpu and not (saved.dim() or saved.requires_grad)
        ]
        if (factor := engine_loss_scale(engine)) is None or factor not in map(float, constants):
            return None
        return LossScale(torch.tensor(factor, dtype=torch.float32, device="cpu"), [product], "")


def _compiled_scale(roots: list[GradFn | None]) -> LossScale | None:
    """A compiled graph has no product to mark, but keeps the factor for its backward, until that has run."""
    if not _compiled_scalers:
        return None
    saved: set[int] = set()
    for root in roots:
        if root is not None:
            saved.update(map(memory, saved_tensors(root)))
    for scaler in _compiled_scalers:
        if (factor := scale_of(scaler)) is not None and memory(factor) in saved:
            return LossScale(factor, [], "")
    return None
