"""The capture for a trace: fed by every module's calls, and written down in full."""

import contextlib
import functools
import os
import sys
import threading
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradtap import _torch
from gradtap._calls import entries, feeds, loop
from gradtap._calls.names import Names
from gradtap._calls.selectors import Selector, Where
from gradtap._capture import mode
from gradtap._capture.call_log import CallLog, Keep, KeptTensors
from gradtap._capture.capture import Capture
from gradtap._capture.context import OnFailure
from gradtap._capture.gradient_log import GradientLog
from gradtap._capture.graph import OpenCall
from gradtap._capture.op_log import OpLog
from gradtap._errors import GradtapError
from gradtap._measure.meter import Meter
from gradtap._records import OpRecord, Replacement

OPEN: list["Recorder"] = []


def _stop_in_child() -> None:
    for recorder in OPEN:  # a data loader's worker inherits the mode and the hooks
        recorder.context.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


class Recorder:
    def __init__(
        self, names: Names, where: Where, keep: Keep, *, on_failure: OnFailure | None = None, compiles: bool = False
    ) -> None:
        """With `on_failure` it serves the checks alone: it stops at its limit or its own error, and raises neither.

        With `compiles`, compiled code stays compiled, and can't be seen into.
        """
        self.capture = Capture(
            names,
            Selector(where, names),
            Meter(),
            at_limit=_refuse_more if on_failure is None else None,
            on_failure=on_failure,
            without_grad=keep == "all",
        )
        self.context = context = self.capture.context
        self.record = context.record
        self.record.is_numbered = on_failure is None
        self.kept = KeptTensors(keep, context.targets, names)
        self.ops = OpLog(context)
        self.calls = CallLog(context, self.ops, self.kept)
        self._gradients = GradientLog(context, self.ops, self.kept)
        context.observe(self.calls, self.ops, self._gradients)
        self.reduced_by_ddp: set[int] = set()  # ids of the parameters whose gradients DDP insists on
        self.saw_replicas = False
        self._late_exits: set[_torch.ModuleHook] = set()
        self._settings = contextlib.ExitStack()
        loop.follow_passes()
        if not compiles:
            self._settings.enter_context(_torch.eager)
        self._settings.enter_context(_torch.visible_backward)
        self._settings.enter_context(_torch.room_for_hooks)
        self._settings.enter_context(feeds.every_module(self.enter, self._leave))
        self.capture.resume()
        OPEN.append(self)

    def close(self) -> None:
        """Detach from everything. The picture of the graph can still be read, until `clear`."""
        self.capture.stop()
        self._settings.close()
        while self._late_exits:
            self._late_exits.pop().remove()
        if not self.capture.pause():
            feeds.Leftover(self.capture.mode)
        OPEN.remove(self)

    def clear(self) -> None:
        self.capture.clear()
        self.calls.clear()

    def lighten(self) -> None:
        """From now on record only the ops, and no call's gradients. For a recorder that follows every model."""
        self.context.selector = Selector(lambda name, module: False, Names(None))

    # Module calls

    def enter(self, module: nn.Module, args: feeds.Args, frame: FrameType) -> feeds.Args | None:
        """It returns other arguments only under `force_grad`."""
        alterations, forced, undo = self.capture.mode.alterations, None, None
        if alterations is not None and alterations.force_grad and self._is_outermost(module, args):
            forced, undo = alterations.force_inputs(module, args, frame)
        call = self.capture.enter(module, args if forced is None else forced, _torch.hook_kwargs(frame), frame)
        if call is None:
            self._note_other_thread(module)
            return None
        call.undo = undo
        if isinstance(module, DistributedDataParallel) and not (module.find_unused_parameters or module.static_graph):
            self.reduced_by_ddp.update(map(id, module.parameters()))
        if _torch.has_forward_hooks(module):  # global hooks run before the user's, which are inside the call
            call.late_exit = _torch.ModuleHook(module, functools.partial(self._leave_late, call), pre=False)
            self._late_exits.add(call.late_exit)
        return forced

    def _is_outermost(self, module: nn.Module, args: feeds.Args) -> bool:
        """Whether a model begins here, and can build a graph. A loss module is no model."""
        scope, names = self.context.live_scope(), self.context.names
        if scope is not self.context.main or scope.current_call is not None or not torch.is_grad_enabled():
            return False
        with self.context.own_work():
            has_graph = any(tensor.requires_grad for tensor in entries.entries({"": args}).values())
        if names.open_ended and has_graph and next(module.parameters(), None) is None:
            return False
        return names.of(module, inside=False) is not None

    def _note_other_thread(self, module: nn.Module) -> None:
        context = self.context
        is_elsewhere = threading.get_ident() != self.capture.thread and _torch.graph_task() == -1
        self.saw_replicas = self.saw_replicas or (context.active and _torch.is_replica(module))
        if context.active and is_elsewhere and context.names.get(module) is not None:
            context.note("Modules that ran on another thread were not traced: a trace follows the one that opened it.")

    def _leave(self, frame: FrameType, result: object) -> None:
        scope = self.context.scope()
        if scope is None:
            return
        calls = scope.stack.calls
        if not (calls and calls[-1].frame is frame and calls[-1].late_exit is not None):
            scope.stack.leave(frame, result)

    def _leave_late(self, call: OpenCall, module: nn.Module, *given: object) -> None:
        """After a forward that raised, torch is iterating over the hooks, so this one stays until the trace closes."""
        frame = sys._getframe(1)
        if call.frame is frame and call.late_exit in self._late_exits and call.late_exit is not None:
            self._late_exits.remove(call.late_exit)
            call.late_exit.remove()
            self.capture.leave(frame, given[-1])

    # For hooks

    def current_call(self) -> int | None:
        scope = self.context.live_scope()
        return None if scope is None else scope.current_call

    def mark_gate(self, start: int) -> None:
        """The nodes made since `start` are a hook's, not the model's."""
        scope = self.context.scope()
        if scope is not None and _torch.next_sequence_number() > start:
            call = scope.current_call
            scope.mark(start, call, self.ops.add_op(OpRecord("hook", "gate", call, None)))
            scope.mark(_torch.next_sequence_number(), call)

    def note_replacement(self, call: int, change: Replacement, before: Tensor | None, after: Tensor | None) -> None:
        running = self.capture.mode.passes.running
        if self.context.active and running:
            with _torch.unseen():
                self._gradients.note_replacement(running[-1], call, change, before, after)


def _refuse_more() -> None:
    raise GradtapError(
        f"The trace has recorded {mode.MAX_OPS:,} ops and calls, which is its limit, and has stopped. A trace "
        "is for a step or a few; to follow a whole training run, use gradtap.watch(model, path)."
    )
