"""Sees torch functions through a mode: to follow views and custom Functions, and to tell the observers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtap import _torch
from gradtap._calls import loop
from gradtap._capture import calls, forcing, opening
from gradtap._capture.alterations import Alterations
from gradtap._capture.context import Context
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.passes import Passes
from gradtap._ops import facts, kinds, spellings
from gradtap._ops.event import OpEvent, flatten

MAX_OPS = 500_000  # and calls

_ALWAYS_FOLLOWED = frozenset({"backward", "grad", "register_hook"})


def _has_view(tensors: list[Tensor]) -> bool:
    return any(_torch.base(tensor) is not None for tensor in tensors)


class CaptureMode(TorchFunctionMode):
    lowest = True

    def __init__(self, context: Context, at_limit: Callable[[], None] | None) -> None:
        super().__init__()
        _torch.never_compile_alone(CaptureMode.__torch_function__)
        self._context = context
        self._at_limit = at_limit
        self.passes = Passes(context, self)
        self._has_disagreed = False
        self.alterations: Alterations | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() and loop.in_update():  # an optimizer's own ops are many, and tell nothing
            return func(*args, **kwargs)
        context, spelled = self._context, spellings.spelling(func)
        if self.alterations and self.alterations.force_grad and forcing.asks_for_a_graph_again(spelled.kind, args):
            return None
        if context.op_kinds is not None and self._graph_tells_all(spelled.kind, args, kwargs):
            return self._run_lightly(func, args, kwargs)
        if spelled.kind not in kinds.VALUE_ATTRIBUTES if spelled.attribute else spelled.kind in kinds.QUERIES:
            self._before_query(spelled.kind, args)
            return func(*args, **kwargs)
        scope = context.live_scope()
        if scope is None:
            return func(*args, **kwargs)
        if func in spellings.BACKWARDS:
            return self.passes.run(scope, func, args, kwargs)
        event = OpEvent(func, spelled, args, kwargs, torch.is_grad_enabled())
        run = self._run if self.alterations is None else self._run_altered
        if self._is_selected(scope, event):
            return self._run_as_call(scope, event, functools.partial(run, scope, event))
        return run(scope, event)

    def _graph_tells_all(self, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether no observer asks for this op, and the ports can be found from its nodes alone."""
        context = self._context
        if kind in _ALWAYS_FOLLOWED or kind in (context.op_kinds or ()) or context.selector.functions:
            return False
        return not (_torch.any_autocast() or _torch.in_function_forward() or _has_view(flatten(args, kwargs)))

    def _run_lightly(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        result = func(*args, **kwargs)
        outputs = flatten((result,), {})
        if _has_view(outputs) and torch.is_grad_enabled() and (scope := context.scope()):
            with context.own_work():
                for tensor in outputs:
                    context.views.slot(tensor, scope)
        return result

    def _before_query(self, kind: str, args: tuple[Any, ...]) -> None:
        """A function that reads no values, such as `size`, may still be the first sign of a custom Function."""
        context = self._context
        if kind in kinds.NOTED_QUERIES and (scope := context.live_scope()):
            for observer in context.observers:
                observer.queried(scope, kind, args)
        if args and _torch.in_function_forward() and (scope := context.scope()):
            with context.own_work():
                self._inside_function(scope, [])

    def _is_selected(self, scope: Scope, event: OpEvent) -> bool:
        if event.kind not in self._context.selector.functions:
            return False
        is_inside = scope.current_call is not None
        return (is_inside or (self._context.names.open_ended and event.grad_mode)) and not scope.is_recomputing()

    def _run_as_call(self, scope: Scope, event: OpEvent, run: Callable[[], Any]) -> Any:
        call = OpenCall(sys._getframe(), event.function, scope.current_call)
        with self._context.own_work(grad=True):
            arguments = spellings.bind(event.function, event.args, event.kwargs)
            calls.enter_function(self._context, scope, call, event.kind, arguments)
        scope.stack.enter(call)
        result = run()  # if it raises, the stack finds that out by itself
        scope.stack.leave(sys._getframe(), event.args[0] if event.kind == "setitem" else result)
        return result

    def _run_altered(self, scope: Scope, event: OpEvent) -> Any:
        """A non-reentrant checkpoint's recomputation is altered as its forward was, by a mode of its own."""
        alterations = self.alterations
        assert alterations is not None
        is_followed = event.grad_mode or scope.current_call is not None or _torch.in_function_forward()
        if alterations.opens(event) and is_followed and not scope.is_recomputing():
            result = self._run_opened(scope, event) if opening.can_open(event) else NotImplemented
            if result is not NotImplemented:
                alterations.repeat_in_checkpoints()
                return result
            self._context.note(
                f"{event.spelled.name} was not opened where it had nested, sharded or empty tensors, or static keys."
            )
        result = self._run(scope, event)
        if alterations.forces(event, result) and not scope.is_recomputing():
            return alterations.force_result(result)
        return result

    def _run_opened(self, scope: Scope, event: OpEvent) -> Any:
        def run_fused(part: OpEvent, compute: Callable[[], Any]) -> Any:
            return self._run_as_call(scope, part, compute) if self._is_selected(scope, part) else compute()

        context = self._context
        expected, first = opening.run_fused(event), len(context.record.ops)
        with self:
            result = opening.run_parts(event, expected, opening.TracedParts(run_fused))
        if result is NotImplemented:
            return result
        if not self._has_disagreed and (sentence := opening.disagreement(event, result, expected)):
            self._has_disagreed = True
            context.note(sentence)
        if event.kind in kinds.RECURRENT_LAYERS:
            # What the op that cuts the input into time steps sends back shows each of them.
            for op in context.record.ops[first : first + 1]:
                if op.kind == "unbind":
                    with context.own_work():
                        op.facts.update(facts.run(facts.time_steps, event))
        return result

    def _run(self, scope: Scope, event: OpEvent) -> Any:
        context = self._context
        with context.own_work():
            self._before(scope, event)
        start = _torch.next_sequence_number()
        try:
            event.result = event.function(*event.args, **event.kwargs)
        except Exception as error:
            with context.own_work():
                for tell in context.audience("op_raised"):
                    tell(scope, event, error)
            raise
        end = _torch.next_sequence_number()
        context.saw_autocast = context.saw_autocast or _torch.any_autocast()
        if context.active:
            with context.own_work():
                self._after(scope, event, start, end)
            self.check_limit()
        return event.result

    def check_limit(self) -> None:
        record = self._context.record
        if len(record.ops) + len(record.calls) > MAX_OPS:
            self._context.active = False
            if self._at_limit is not None:
                self._at_limit()

    def _before(self, scope: Scope, event: OpEvent) -> None:
        context = self._context
        event.inputs = flatten(event.args, event.kwargs)
        event.versions = [_torch.version(tensor) for tensor in event.inputs]
        if _torch.in_function_forward():
            self._inside_function(scope, event.inputs)
        if event.grad_mode:
            event.slots = [context.views.slot(tensor, scope) for tensor in event.inputs]
            if event.kind == "register_hook" and event.slots[0] is not None:
                event.slots[0].hooked = True
        for tell in context.audience("before", event.kind):
            tell(scope, event)

    def _inside_function(self, scope: Scope, inputs: list[Tensor]) -> None:
        """Note a custom Function whose forward is running, and the tensors it uses without being given them."""
        running = self._context.applications(scope)
        if not running:
            return
        for tensor in inputs:
            if tensor.requires_grad and _torch.base(tensor) is None and id(tensor) not in running[-1].given:
                self._context.graph.slot(tensor, scope).hidden_use = scope

    def _after(self, scope: Scope, event: OpEvent, start: int, end: int) -> None:
        context = self._context
        event.outputs = flatten((event.result,), {})
        event.written = [t for t, was in zip(event.inputs, event.versions, strict=True) if _torch.version(t) != was]
        event.call = scope.current_call
        if event.grad_mode:
            if end > start:
                for tell in context.audience("nodes_made", event.kind):
                    tell(scope, event, start, end)
            self._follow_views(scope, event, made_nodes=end > start)
        for tell in context.audience("after", event.kind):
            tell(scope, event)

    def _follow_views(self, scope: Scope, event: OpEvent, *, made_nodes: bool) -> None:
        views = self._context.views
        if made_nodes:
            for tensor, slot in zip(event.inputs, event.slots, strict=True):
                if slot is not None:
                    views.bind(tensor, scope)
        for tensor in (*event.written, *event.outputs):
            if tensor.requires_grad or _torch.base(tensor) is not None:
                views.slot(tensor, scope, written=not event.spelled.in_place or tensor is event.inputs[0])
                if made_nodes:
                    views.bind(tensor, scope)
