"""What the program does to parameters and their gradients outside the graph. It tells the loop's evidence the lines."""

import sys
import weakref
from typing import Any

from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import loop, source
from gradtap._capture.backward import Backward
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._diagnose.loop.accounts import Accounts
from gradtap._diagnose.loop.modes import EvalMode, Freezing
from gradtap._diagnose.loop.scaling import ScaledGradients
from gradtap._diagnose.loop.weights import Rounding
from gradtap._ops import kinds
from gradtap._ops.event import OpEvent
from gradtap._torch.tensor_table import TensorTable


class Handling(Observer, loop.LoopListener):
    needs = (Recorder, Accounts, ScaledGradients, Rounding, Freezing, EvalMode)

    def __init__(
        self,
        recorder: Recorder,
        accounts: Accounts,
        scaled: ScaledGradients,
        rounding: Rounding,
        freezing: Freezing,
        eval_mode: EvalMode,
    ) -> None:
        self._capture, self._context = recorder.capture, recorder.context
        self._accounts, self._scaled, self._rounding, self._freezing = accounts, scaled, rounding, freezing
        self._eval_mode = eval_mode
        self._evaluations = 0
        self._aliases: TensorTable[weakref.ref[Tensor]] = TensorTable()  # a parameter's `.data`, and the parameter
        self._retains = self._has_hooks = False

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        if not backward.is_nested:
            self._accounts.leaves = backward.wiring.leaves
        self._freezing.ever_reached.update(map(id, backward.wiring.leaves))
        self._eval_mode.evaluations += self._capture.skipped_without_grad - self._evaluations
        self._evaluations = self._capture.skipped_without_grad
        self._has_hooks = any(slot.hooked and slot.node is not None for slot in backward.wiring.incoming)

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        """A pass may be run for what its hooks see, as for Grad-CAM. The accounts hear of its end after this does."""
        modules = (module for _, module in self._context.names.modules())
        self._accounts.is_next_used = self._retains or self._has_hooks or any(map(_torch.has_backward_hooks, modules))
        self._retains = self._has_hooks = False

    def queried(self, scope: Scope, kind: str, args: tuple[Any, ...]) -> None:
        if kind == "retain_grad":
            self._retains = True
        elif kind in ("requires_grad", "set_requires_grad") and _freezes(args) and isinstance(args[0], nn.Parameter):
            self._freezing.frozen_at.set(args[0], self._context.locate(scope))

    def after(self, scope: Scope, event: OpEvent) -> None:
        if event.kind in kinds.DROPOUTS and event.argument(2, "training") and event.argument(1, "p") != 0:
            callers = [call.target for call in scope.stack.calls if isinstance(call.target, nn.Module)]
            self._eval_mode.with_dropout.update(callers[-1:])
        if event.op is not None or not event.inputs:
            return
        first = event.inputs[0]
        if isinstance(first, nn.Parameter) and event.kind in kinds.CASTS and event.outputs[0].dtype in _torch.HALF:
            if first.dtype not in _torch.HALF and scope.current_call is None:
                self._rounding.cast_at = self._context.locate(scope)
        if self._accounts.parameter_of:
            self._follow_gradients(scope, event)
            self._follow_updates(scope, event)

    def _follow_gradients(self, scope: Scope, event: OpEvent) -> None:
        owners = self._accounts.parameter_of
        gradients = [(tensor, reference) for tensor in event.inputs if (reference := owners.get(tensor)) is not None]
        if not gradients:
            return
        if event.kind in kinds.DETACHES:
            for alias in event.outputs:
                owners.set(alias, gradients[0][1])
        elif event.spelled.in_place and gradients[0][0] is event.inputs[0]:
            if "unscale" not in event.kind:
                self._scaled.edited_at = self._context.locate(scope)
        elif not _is_bookkeeping():
            for _, reference in gradients:
                if (parameter := reference()) is not None:
                    self._accounts.note_read(parameter)

    def _follow_updates(self, scope: Scope, event: OpEvent) -> None:
        first = event.inputs[0]
        if event.kind in kinds.DETACHES and first.is_leaf and first.requires_grad:
            for alias in event.outputs:
                self._aliases.set(alias, weakref.ref(first))
            return
        targets = [first] if event.kind == "set_data" else event.written
        for target in targets:
            reference = self._aliases.get(target)
            parameter = target if reference is None else reference()
            if parameter is not None and self._accounts.gradient_of(parameter) is not None:
                self._accounts.note_update_by_hand(parameter, self._context.locate(scope))


def _freezes(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and args[1] is False


def _is_bookkeeping() -> bool:
    for frame in _torch.frames(sys._getframe(1)):
        if not source.is_hidden(frame):
            return False
        if _torch.is_bookkeeping_frame(frame):
            return True
    return False
