"""The base of every capture: it is told of module calls, and follows them and the backward through them."""

import threading
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls.feeds import Args, Kwargs, takes_fast_path
from gradtap._calls.names import Names
from gradtap._calls.selectors import Selector
from gradtap._calls.stack import Ending
from gradtap._capture import calls
from gradtap._capture.context import Context, OnFailure
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.mode import CaptureMode
from gradtap._measure.meter import Meter
from gradtap._ops.signature import Signature

_FAST_PATH = (
    "A transformer layer or nn.MultiheadAttention in eval mode, with no graph to build, takes PyTorch's fast path, "
    "which inside=True does not open. Run it with gradients on, and pass force_grad=True if it is frozen."
)


class Capture:
    """It sees torch functions from `resume` on.

    `at_limit` is called when it has stopped because its record is full. With `on_failure`, an exception in its own
    code stops it and goes there, not into the program. With `without_grad` it also records forwards with no graph.
    """

    def __init__(
        self,
        names: Names,
        selector: Selector,
        meter: Meter,
        *,
        at_limit: Callable[[], None] | None = None,
        on_failure: OnFailure | None = None,
        without_grad: bool = False,
    ) -> None:
        self.context = Context(names, selector, meter, self._finish, on_failure)
        self.mode = CaptureMode(self.context, at_limit)
        self.ran: set[int] = set()  # ids of modules
        self.skipped_without_grad = 0  # outermost calls
        self.thread = threading.get_ident()
        self._without_grad = without_grad
        self._is_on_stack = False

    def resume(self) -> None:
        _torch.remove_mode(self.mode)
        _torch.push_mode_low(self.mode, lowest=True)
        self._is_on_stack = True

    def pause(self) -> bool:
        """False inside a torch function or a backward, where torch has taken the mode off and will put it back."""
        self._is_on_stack = self._is_on_stack and _torch.remove_mode(self.mode) is None
        return not self._is_on_stack

    @property
    def is_paused(self) -> bool:
        return not self._is_on_stack

    def stop(self) -> None:
        """Follow nothing more. The record stays."""
        self.context.live_scope()
        self.context.active = False

    def clear(self) -> None:
        """Let go of the graph."""
        self.context.graph.clear()
        self.context.views.clear()
        self.context.main.stack.calls.clear()
        self.context.dismiss(*self.context.observers)

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> OpenCall | None:
        context = self.context
        scope = context.live_scope()
        if scope is None:
            return None
        call = OpenCall(frame, module, scope.current_call)
        is_fused = False
        with context.own_work(grad=True):
            arguments = Signature.of(module.forward).bind(args, kwargs, defaults=True)
            name = self._name(scope, call)
            if name is not None:
                calls.enter_module(context, scope, call, name, arguments)
            else:
                call.site = context.locate(scope)
            is_fused = takes_fast_path(module, arguments)
        scope.stack.enter(call)
        if is_fused:
            if call.recorded and self.mode.alterations is not None and self.mode.alterations.inside:
                context.note(_FAST_PATH)
            call.mode_depth = _torch.remove_mode(self.mode)
        return call

    def leave(self, frame: FrameType, result: object) -> None:
        scope = self.context.scope()
        if scope is not None:
            scope.stack.leave(frame, result)

    def tap(self, tensor: Tensor, name: str) -> int | None:
        """The tap's place among the calls, if it is recorded."""
        scope = self.context.live_scope()
        if scope is None or scope.is_recomputing():
            return None
        index = None
        with self.context.own_work(grad=True):
            index = calls.tap(self.context, scope, tensor, name)
        return index

    def _name(self, scope: Scope, call: OpenCall) -> str | None:
        """The name to record the call under, or None if it is not recorded."""
        if scope.is_recomputing():
            return None
        is_inside = call.index is not None
        name = self.context.names.of(call.target, inside=is_inside)
        if name is None:
            return None
        self.ran.add(id(call.target))
        if not (is_inside or torch.is_grad_enabled() or _torch.in_function_forward() or self._without_grad):
            self.skipped_without_grad += 1
            return None
        return name

    def _finish(self, scope: Scope, call: OpenCall, result: object, ending: Ending) -> None:
        if call.mode_depth is not None:
            _torch.push_mode(self.mode, call.mode_depth)
        if call.recorded:
            with self.context.own_work(grad=True):
                calls.leave(self.context, scope, call, result, raised=ending != "returned")
        call.inputs = []
        if call.undo is not None:
            call.undo()
