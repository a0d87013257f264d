"""Follows integer inputs to their embeddings, so that each embedded vector is credited to its token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtap._attribution.families import CASTS, JOINS, MOVES
from gradtap._calls.tracker import TensorTable

# Position ids also derive from token ids, but through a comparison, so they are not followed.
_RECODINGS = CASTS | {"detach", "add", "sub", "remainder", "clamp", "masked_fill"}
NO_TOKEN = -1


class Tokens:
    """Gives each integer of the inputs a number, and moves those numbers as the model moves the integers."""

    def __init__(self) -> None:
        self.count = 0
        self._numbers: TensorTable[Tensor] = TensorTable()

    def add(self, ids: Tensor) -> Tensor:
        numbers = torch.arange(self.count, self.count + ids.numel(), device=ids.device).view(ids.shape)
        self.count += ids.numel()
        self._numbers.set(ids, numbers)
        return numbers

    def looked_up(self, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The numbers of the tokens that this call embeds, if it does."""
        ids = None
        if kind == "embedding":
            ids = next((part for part in (*args, *kwargs.values()) if _is_integer(part)), None)
        elif kind == "index" and args[0].ndim == 2 and args[0].is_floating_point() and not args[0].requires_grad:
            ids = args[1]
        return self._numbers.get(ids) if _is_integer(ids) else None

    def follow(self, function: Callable[..., Any], kind: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = result if isinstance(result, tuple | list) else [result]
        if not args or not outputs or not _is_integer(outputs[0]):
            return
        moved: Any = None
        if kind in JOINS:
            parts = [self._numbers.get(part) for part in args[0]]
            if any(part is not None for part in parts):
                blanks = (torch.full_like(part, NO_TOKEN, dtype=torch.long) for part in args[0])
                filled = [blank if part is None else part for part, blank in zip(parts, blanks, strict=True)]
                moved = function(filled, *args[1:], **kwargs)
        elif isinstance(args[0], Tensor) and (numbers := self._numbers.get(args[0])) is not None:
            if kind in _RECODINGS:
                moved = numbers.to(result.device).expand_as(result)
            elif kind in MOVES and result is not args[0]:
                moved = function(numbers.contiguous() if kind == "view" else numbers, *args[1:], **kwargs)
            elif kind in MOVES and numbers.shape != result.shape:  # squeeze_ and its like
                moved = function(numbers.clone(), *args[1:], **kwargs)
        if moved is not None:
            for output, part in zip(outputs, moved if isinstance(moved, tuple | list) else [moved], strict=True):
                self._numbers.set(output, part)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and is_ids(value)


def is_ids(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
