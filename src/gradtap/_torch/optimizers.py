"""Optimizers and `GradScaler`s, which nothing lists."""

import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtap._errors import GradtapError
from gradtap._torch.stack import frames

SCALER_UPDATE = "amp_update_scale"  # the function that `GradScaler.update` calls, whether it skipped the step or not


def live_optimizers() -> list[torch.optim.Optimizer]:
    """Nothing lists them, so this searches the heap: tens of milliseconds."""
    return [item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer)]


class _Scalers:
    """Finds the live `GradScaler`s. Each holds a reference to its class, so the count of those tells when to look."""

    def __init__(self) -> None:
        self._signature: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def __call__(self) -> list[Any]:
        classes = [torch.amp.GradScaler]
        for kind in classes:
            classes.extend(kind.__subclasses__())
        signature = [sys.getrefcount(kind) for kind in classes]
        if signature != self._signature or any(reference() is None for reference in self._found):
            self._signature = signature
            self._found = [weakref.ref(item) for item in gc.get_objects() if type(item) in classes]
        return [scaler for reference in self._found if (scaler := reference()) is not None]


_scalers = _Scalers()


def loss_scale(roots: Sequence[Any]) -> Tensor | None:
    """The factor of the `GradScaler` that scaled these roots, if one did. It has no global accessor."""
    node = next((root.grad_fn for root in roots if isinstance(root, Tensor)), None)
    for _ in range(3):  # the scaled loss may be divided by a number of micro-batches, say
        edges = node.next_functions if node is not None else ()
        if len(edges) != 2 or edges[1][0] is not None:
            break
        if node.name() == "MulBackward0":  # type: ignore[union-attr]
            scales = [scaler._scale for scaler in _scalers() if getattr(scaler, "_scale", None) is not None]
            if len(scales) > 1 and len({float(scale) for scale in scales}) > 1:
                scales = _nearest_scales(scales)
            return scales[0] if scales else None
        node = edges[0][0]
    return None


def _nearest_scales(scales: list[Tensor]) -> list[Tensor]:
    """Of several scalers' factors, those of the scalers that the code calling `backward` can name."""
    for start in (sys._getframe(), *sys._current_frames().values()):
        stack = list(frames(start))
        calls = [index for index, frame in enumerate(stack) if frame.f_code.co_name == "_engine_run_backward"]
        for frame in stack[calls[-1] :] if calls else ():
            near = list(frame.f_locals.values())
            near += [
                item
                for owner in near
                if isinstance(vars_ := getattr(owner, "__dict__", 0), dict)
                for item in vars_.values()
            ]
            named = [item._scale for item in near if isinstance(item, torch.amp.GradScaler) and item._enabled]
            if len({float(scale) for scale in named if scale is not None}) == 1:
                return [scale for scale in named if scale is not None]
    raise GradtapError(
        "Several GradScalers with different scales are alive, and which one scaled this loss can't be told."
    )


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]
