"""What the parts of a capture share while it is open."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradtap import _torch
from gradtap._calls import source
from gradtap._calls.names import Names
from gradtap._calls.selectors import Selector
from gradtap._calls.session import muted
from gradtap._calls.stack import CallStack, Ending
from gradtap._capture.graph import Application, Graph, Node, OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._capture.views import Views
from gradtap._measure.meter import Meter
from gradtap._ops.event import flatten
from gradtap._records import Site, TraceRecord

OnFailure = Callable[[Exception], None]


class _Shielded(_torch.unseen):
    """A failure inside ends the capture, and not the program."""

    __slots__ = ("context",)
    context: "Context"

    def __exit__(self, kind: object, error: object, traceback: object) -> Any:
        _torch.unseen.__exit__(self, kind, error, traceback)
        if not isinstance(error, Exception) or self.context.on_failure is None:
            return False
        self.context.active = False
        self.context.on_failure(error)
        return True


class Context:
    def __init__(
        self,
        names: Names,
        selector: Selector,
        meter: Meter,
        finish_call: Callable[[Scope, OpenCall, object, Ending], None],
        on_failure: OnFailure | None,
    ) -> None:
        self.names = names
        self.selector = selector
        self.meter = meter
        self.on_failure = on_failure
        self._finish_call = finish_call
        self.record = TraceRecord()
        self.targets: dict[int, Any] = {}  # by call: its module or function
        self.graph = Graph()
        self.views = Views(self.graph)
        self.main = self.new_scope(None, None)
        self.scopes = {(threading.get_ident(), _torch.graph_task()): self.main}  # by thread and backward
        self.observers: list[Observer] = []
        self.op_kinds: frozenset[str] | None = frozenset()  # that any observer must be told of; None for all
        self._audiences: dict[tuple[str, str], list[Callable[..., None]]] = {}
        self.on_frame: Callable[[FrameType], None] | None = None  # is shown the frames that `locate` passes
        self.saw_autocast = False
        self.active = True

    def observe(self, *observers: Observer) -> None:
        self.observers += observers
        self._audiences.clear()
        for observer in observers:
            if self.op_kinds is not None:
                self.op_kinds = None if observer.op_kinds is None else self.op_kinds | observer.op_kinds

    def dismiss(self, *observers: Observer) -> None:
        self.observers = [observer for observer in self.observers if observer not in observers]
        self._audiences.clear()

    def audience(self, method: str, kind: str = "") -> list[Callable[..., None]]:
        """The observers' methods of this name that do anything; for an op, of those that ask for its `kind`."""
        found = self._audiences.get((method, kind))
        if found is None:
            found = self._audiences[method, kind] = [
                getattr(observer, method)
                for observer in self.observers
                if getattr(type(observer), method) is not getattr(Observer, method)
                and (not kind or observer.op_kinds is None or kind in observer.op_kinds)
            ]
        return found

    def new_scope(self, function: Node | None, call: int | None) -> Scope:
        scope = Scope(_torch.next_sequence_number(), function, call)

        def finish(running: OpenCall, result: object, ending: Ending) -> None:
            self._finish_call(scope, running, result, ending)

        scope.stack = CallStack(finish)
        return scope

    def scope(self) -> Scope | None:
        """Where the running code belongs; None if it is not followed, as in another thread or a tensor's hook."""
        if not self.active or muted.depth:
            return None
        if _torch.is_jit_tracing():  # it would record gradtap's own ops
            return None
        if _torch.runs_without_values():
            self.note(
                "Code under torch.export, make_fx, fake tensors or a CUDA graph has no values, and was not traced."
            )
            return None
        if _torch.in_transform():
            self.note("Code under a torch.func transform (grad, vmap, jacrev, ...) was not traced.")
            return None
        return self.scopes.get((threading.get_ident(), _torch.graph_task()))

    def live_scope(self) -> Scope | None:
        """As `scope`, after ending the calls in it that an exception has cut short."""
        scope = self.scope()
        if scope is not None:
            scope.stack.innermost()
        return scope

    def own_work(self, *, grad: bool = False) -> _torch.unseen:
        """Around the capture's own code."""
        if self.on_failure is None:
            return _torch.unseen(grad=grad)
        shield = _Shielded(grad=grad)
        shield.context = self
        return shield

    def note(self, text: str) -> None:
        if text not in self.record.notes:
            self.record.notes.append(text)

    def locate(self, scope: Scope) -> Site | None:
        """The line that is running."""
        if scope.stack.calls:
            call = scope.stack.calls[-1]
            return source.locate(call.frame, call.site, self.on_frame)
        op = None if scope.function is None else scope.function.op  # a recomputation happens where it was applied
        return source.locate(None, None if op is None else self.record.ops[op].site, self.on_frame)

    def applications(self, scope: Scope) -> list[Application]:
        """The custom Functions whose forward is running, innermost first."""
        found = []
        for time, frame in _torch.applying(sys._getframe(1)):
            if time < scope.start and scope.function is not None:
                break
            if time not in scope.applications:
                self._note_application(scope, time, frame)
            found.append(scope.applications[time])
        return found

    def _note_application(self, scope: Scope, time: int, frame: FrameType) -> None:
        function, args = _torch.applied(frame)
        tensors = flatten(args, {})
        given = {id(tensor) for tensor in tensors} | {id(_torch.base(tensor)) for tensor in tensors}
        application = scope.applications[time] = Application(function, source.locate(start=frame.f_back), given)
        for tensor in tensors:
            self.views.slot(tensor, scope)
            self.views.bind(tensor, scope)
        for observer in self.observers:
            observer.function_applied(scope, application, args)
