"""`inside=True`: runs a fused op as its parts.

The fused op runs first, out of sight. So bad arguments raise PyTorch's own error, and the parts' result can be given
the dtype and layout that the program expects, and be checked.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls import state
from gradtap._ops import kinds, spellings
from gradtap._ops.event import OpEvent, flatten
from gradtap._ops.opened import IN_PARTS
from gradtap._ops.parts import Parts
from gradtap._words import number

T = TypeVar("T")
RunFused = Callable[[OpEvent, Callable[[], Any]], Any]  # given a fused part, and what writes it out

_ROUNDING = {torch.float64: 1e-8, torch.float32: 1e-3}  # of a result's norm
_HALF_ROUNDING = 0.05


class TracedParts(Parts):
    def __init__(self, run_fused: RunFused | None) -> None:
        self._run_fused = run_fused

    def fused(self, function: _torch.AnyFunction, args: _torch.Args, compute: Callable[[], T]) -> T:
        if self._run_fused is None:
            return compute()
        event = OpEvent(function, spellings.spelling(function), args, {}, torch.is_grad_enabled())
        return self._run_fused(event, compute)

    def masked_softmax(self, scores: Tensor, mask: Tensor) -> Tensor:
        """As one op, so that a selected softmax gives the very weights."""
        with _torch.unseen():
            has_blind_row = bool(mask.isneginf().all(-1).any())
        if has_blind_row:
            return _torch.safe_softmax(scores + mask, -1)
        return (scores + mask).softmax(-1)


def can_open(event: OpEvent) -> bool:
    with _torch.unseen():
        tensors = flatten(event.args, event.kwargs)
        return all(_torch.is_ordinary(tensor) and tensor.numel() and not tensor.is_complex() for tensor in tensors)


def run_fused(event: OpEvent) -> Any:
    """It leaves no trace: not in the random state, nor in a checkpoint's count of saved tensors."""
    with _torch.without_torch_function(), _torch.saving_directly():
        if event.kind not in kinds.RECURRENT_CELLS:  # which have no dropout
            with state.RandomState(tensor.device for tensor in flatten(event.args, event.kwargs)).lent():
                return event.function(*event.args, **event.kwargs)
        return event.function(*event.args, **event.kwargs)


def run_parts(event: OpEvent, expected: Any, parts: TracedParts) -> Any:
    """NotImplemented for a form that has none. `expected` is the fused op's result."""
    result = IN_PARTS[event.kind](spellings.bind(event.function, event.args, event.kwargs), parts)
    if result is NotImplemented:
        return result
    if isinstance(expected, Tensor):
        return _like(result, expected)
    return tuple(part if part is None else _like(part, model) for part, model in zip(result, expected, strict=True))


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    """A later `view` works only on the layout that it was written for, and a later dropout's mask follows it."""
    if tensor.dtype != model.dtype:
        tensor = tensor.to(model.dtype)
    strides = zip(model.shape, tensor.stride(), model.stride(), strict=True)
    if all(size == 1 or has == wants for size, has, wants in strides):
        return tensor
    order = sorted(range(model.dim()), key=lambda axis: -model.stride()[axis])
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(model.dim())])


def disagreement(event: OpEvent, result: Any, expected: Any) -> str:
    """A sentence, if the parts gave more than rounding away from the fused op."""
    is_autocast = _torch.any_autocast()
    with _torch.unseen():
        found, wanted = flatten((result,), {})[0], flatten((expected,), {})[0]
        distance = (_torch.widened(found) - _torch.widened(wanted)).norm() / _torch.widened(wanted).norm()
        allowed = _HALF_ROUNDING
        if not is_autocast:
            allowed = _ROUNDING.get(wanted.dtype, allowed)
        if not float(distance) > allowed:
            return ""
    return (
        f"With inside=True the result of {event.spelled.name} differs from a plain run's, by {number(float(distance))} "
        "of its norm. A GPU's fused kernel draws other dropout masks, and a long recurrence can amplify rounding."
    )
