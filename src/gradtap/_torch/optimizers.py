"""Optimizers and `GradScaler`s, which nothing lists."""

import gc
import os
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtap._torch.internals import TORCH_DIRECTORY
from gradtap._torch.stack import frames

SCALER_UPDATE = "amp_update_scale"  # the function that `GradScaler.update` calls, whether it skipped the step or not
_OPTIMIZER_FILE = os.path.join(TORCH_DIRECTORY, "optim", "optimizer.py")
_PATIENCE = 64


class _Instances:
    """Finds a class's live instances. Each holds a reference to its class, so the count of those tells when to look.

    A search of the heap takes tens of milliseconds, so after many that found nothing new, they are spaced out.
    """

    def __init__(self, base: type) -> None:
        self._base = base
        self._others = -1  # the references that are not from known instances
        self._found: list[weakref.ref[Any]] = []
        self._in_vain = 0

    def look_again(self) -> None:
        self._others, self._in_vain = -1, 0

    def __call__(self) -> list[Any]:
        classes = [self._base]
        for kind in classes:
            classes.extend(kind.__subclasses__())
        references = sum(map(sys.getrefcount, classes))
        found = [item for reference in self._found if (item := reference()) is not None]
        if references - len(found) != self._others:
            self._in_vain += 1
            if self._in_vain > _PATIENCE and self._in_vain & (self._in_vain - 1):
                return found
            known, found = len(found), [item for item in gc.get_referrers(*classes) if type(item) in classes]
            self._found = [weakref.ref(item) for item in found]
            self._in_vain *= len(found) <= known
        self._others = references - len(found)
        return found


live_optimizers = _Instances(torch.optim.Optimizer)
live_scalers = _Instances(torch.amp.GradScaler)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def is_inner_step() -> bool:
    """In an optimizer's hook: whether its `step` was called by another, as a subclass's or a wrapper's is."""
    codes = (frame.f_code for frame in frames(sys._getframe()))
    return sum(code.co_name == "wrapper" and code.co_filename == _OPTIMIZER_FILE for code in codes) > 1


class Scaling(NamedTuple):
    """A `GradScaler` between two of its updates. An update replaces `states`, so this one keeps its last content."""

    states: dict[int, dict[str, Any]]  # by the id of each optimizer that it has unscaled or stepped
    scale: Tensor

    @staticmethod
    def of(scaler: Any) -> "Scaling | None":
        scale = getattr(scaler, "_scale", None)
        return None if scale is None else Scaling(scaler._per_optimizer_states, scale.clone())

    def finished(self) -> dict[int, object]:
        """The optimizers that it has stepped or skipped, each with a token of that step."""
        return {key: state for key, state in self.states.items() if state["stage"].name == "STEPPED"}
