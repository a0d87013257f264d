"""The two ways in which a trace changes the forward, when it is asked to: `inside` and `force_grad`.

A checkpoint must find the same graph when it runs its forward again, which may be after the trace has closed. So each
alteration is also attached to the checkpoints that are under way.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradtap import _torch
from gradtap._calls import feeds
from gradtap._capture import forcing, opening
from gradtap._ops import spellings
from gradtap._ops.event import OpEvent
from gradtap._ops.opened import IN_PARTS
from gradtap._torch.tensor_table import TensorTable


class Alterations:
    def __init__(self, *, inside: bool, force_grad: bool) -> None:
        self.inside, self.force_grad = inside, force_grad
        self._forced: TensorTable[bool] = TensorTable()  # the modules whose inputs were given a graph

    def opens(self, event: OpEvent) -> bool:
        return self.inside and event.kind in IN_PARTS

    def forces(self, event: OpEvent, result: object) -> bool:
        return self.force_grad and event.kind in forcing.LOOKUPS and forcing.is_frozen_lookup(event, result)

    def force_result(self, result: torch.Tensor) -> torch.Tensor:
        self.repeat_in_checkpoints()
        return forcing.with_graph(result)

    def force_inputs(
        self, module: nn.Module, args: feeds.Args, frame: FrameType
    ) -> tuple[feeds.Args, Callable[[], None]]:
        self._forced.set(module, True)
        self.repeat_in_checkpoints()
        return forcing.force_inputs(args, _torch.hook_kwargs(frame))

    def repeat_in_checkpoints(self) -> None:
        if _torch.may_be_recomputed():
            _torch.wrap_recomputations(sys._getframe(), self, self._recomputing)

    @contextlib.contextmanager
    def _recomputing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def before(module: nn.Module, args: feeds.Args, frame: FrameType) -> feeds.Args | None:
                if not (self._forced.get(module) and torch.is_grad_enabled()):
                    return None
                args, undo = self.force_inputs(module, args, frame)
                stack.callback(undo)
                return args

            if self._forced:
                stack.enter_context(feeds.every_module(before))
            mode = _Recomputation(self)
            _torch.push_mode_low(mode, lowest=True)  # a trace above it, which follows a reentrant one, goes first
            stack.callback(_torch.remove_mode, mode)
            yield


class _Recomputation(TorchFunctionMode):
    def __init__(self, alterations: Alterations) -> None:
        super().__init__()
        self._alterations = alterations

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        alterations = self._alterations
        event = OpEvent(func, spellings.spelling(func), args, kwargs or {}, torch.is_grad_enabled())
        if alterations.opens(event) and opening.can_open(event):
            result = opening.run_parts(event, opening.run_fused(event), opening.TracedParts(None))
            if result is not NotImplemented:
                alterations.repeat_in_checkpoints()
                return result
        result = func(*args, **event.kwargs)
        return alterations.force_result(result) if alterations.forces(event, result) else result
