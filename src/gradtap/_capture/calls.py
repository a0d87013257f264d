"""Records calls and taps, and opens the ports at their boundaries. Call these inside `Context.own_work`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls import entries
from gradtap._capture.context import Context
from gradtap._capture.graph import OpenCall, Port, Scope
from gradtap._records import CallRecord, Side


def enter_module(context: Context, scope: Scope, call: OpenCall, name: str, arguments: Mapping[str, Any]) -> None:
    module = call.target
    kind = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        kind = getattr(module, "original_name", kind)
    record = CallRecord(name, "module", kind, call.index, None, False)
    if _register(context, scope, call, record):
        record.selected = context.selector.selects(name, module, context.main.stack.count(name))
    _enter(context, scope, call, arguments)


def enter_function(context: Context, scope: Scope, call: OpenCall, kind: str, arguments: Mapping[str, Any]) -> None:
    around = call.index
    while around is not None and context.record.calls[around].kind == "function":  # an opened one
        around = context.record.calls[around].parent
    if around is None:
        owner, module, name = "", None, kind
    else:
        owner, module = context.record.calls[around].name, context.targets[around]
        name = f"{owner}/{kind}"
    record = CallRecord(name, "function", kind, call.index, None, False)
    if _register(context, scope, call, record):
        record.selected = context.selector.selects(owner, module, context.main.stack.count(name), kind)
    _enter(context, scope, call, arguments)


def tap(context: Context, scope: Scope, tensor: Tensor, name: str) -> int:
    call = OpenCall(None, None, scope.current_call)
    _register(context, scope, call, CallRecord(name, "tap", "tap", call.index, None, True))
    assert call.index is not None
    slot = None if _torch.in_function_forward() else context.views.slot(tensor, scope)
    if slot is not None:
        slot.taps += (Port(slot, scope, call.index, "tap", ["output"], -math.inf, before_hooks=False),)
    for observer in context.observers:
        observer.tapped(scope, call.index, tensor)
    return call.index


def _register(context: Context, scope: Scope, call: OpenCall, record: CallRecord) -> bool:
    """Give the call its index, and say whether it is new: a reentrant checkpoint's second run is the same call."""
    calls = context.record.calls
    key = f"{record.kind} {record.name}"
    first_runs = scope.unmatched.get(key)
    if first_runs:
        index = first_runs.pop()
    else:
        index, call.is_new = len(calls), True
        calls.append(record)
        context.targets[index] = call.target
    call.index, call.recorded = index, True
    calls[index].no_grad = not torch.is_grad_enabled()
    if _torch.in_function_forward():
        for application in context.applications(scope):
            application.calls.append((key, index))
    return call.is_new


def _enter(context: Context, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
    assert call.index is not None
    scope.mark(_torch.next_sequence_number(), call.index)
    if context.record.calls[call.index].selected:
        open_ports(context, scope, call, "grad_input", entries.entries(arguments))
    for tell in context.audience("call_entered"):
        tell(scope, call, arguments)


def open_ports(context: Context, scope: Scope, call: OpenCall, side: Side, tensors: dict[str, Tensor]) -> None:
    """One port for each distinct tensor that requires a gradient."""
    assert call.index is not None
    now = _torch.next_sequence_number()
    ports: dict[int, Port] = {}
    for key, tensor in tensors.items():
        port = ports.get(id(tensor))
        if port is not None:
            port.keys.append(key)
            continue
        slot = context.views.slot(tensor, scope) if torch.is_grad_enabled() else None
        if slot is not None:
            port = ports[id(tensor)] = slot.open(Port(slot, scope, call.index, side, [key], now))
            # A hook that the caller puts on an output later is part of the code after the call.
            port.before_hooks = side != "grad_output" or slot.hooked
        if side != "grad_output":
            call.inputs.append((tensor, _torch.version(tensor), port))


def leave(context: Context, scope: Scope, call: OpenCall, result: object, *, raised: bool) -> None:
    """`call` has left the scope's stack already."""
    assert call.index is not None
    record = context.record.calls[call.index]
    now = _torch.next_sequence_number()
    scope.mark(now, scope.current_call)
    record.raised = raised
    if not record.selected:
        return
    outputs = entries.entries({"output": result})
    returned = {id(tensor) for tensor in outputs.values()}
    untouched = set()
    for tensor, version, port in reversed(call.inputs):
        if id(tensor) in returned and _is_unchanged(context, scope, tensor, version, port):
            untouched.add(id(tensor))
        elif port is not None:
            port.slot.close(port, now)
    record.passthrough = [key for key, tensor in outputs.items() if id(tensor) in untouched]
    open_ports(context, scope, call, "grad_output", outputs)
    for tell in context.audience("call_left"):
        tell(scope, call, result, outputs)


def _is_unchanged(context: Context, scope: Scope, tensor: Tensor, version: int, port: Port | None) -> bool:
    """A write that makes no graph leaves the tensor the same value to autograd."""
    return _torch.version(tensor) == version or (port is not None and context.views.slot(tensor, scope) is port.slot)
