"""What a trace notes of each call: its line, its entries, its parameters' ports, and the values that it keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries, objects
from gradtap._calls.names import Names, join
from gradtap._capture import calls
from gradtap._capture.context import Context
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._capture.op_log import OpLog
from gradtap._measure.stats import dtype_name
from gradtap._ops.event import OpEvent
from gradtap._records import CallRecord, Entry, Side, Value
from gradtap._torch.tensor_table import TensorTable

Keep = Literal["stats", "grads", "all"]


@dataclass(slots=True)
class KeptTensors:
    """The part of a trace that is not plain data, and so is not saved."""

    keep: Keep
    targets: dict[int, Any]  # by call: its module or function
    names: Names
    gradients: dict[tuple[int, int, Side, str], Tensor] = field(default_factory=dict)  # by pass, call, side and key
    arguments: dict[int, dict[str, Any]] = field(default_factory=dict)
    outputs: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    replaced: dict[tuple[int, int, int], tuple[Tensor | None, Tensor | None]] = field(default_factory=dict)


class CallLog(Observer):
    def __init__(self, context: Context, ops: OpLog, kept: KeptTensors) -> None:
        self._context, self._ops, self._kept = context, ops, kept
        self._copies: TensorTable[tuple[int, Tensor]] = TensorTable()
        self.scripted: list[str] = []

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        assert call.index is not None
        record = self._context.record.calls[call.index]
        if call.is_new:
            record.site = self._context.locate(scope)
        call.site = record.site
        if isinstance(call.target, torch.jit.ScriptModule) and record.name not in self.scripted:
            self.scripted.append(record.name)
        if not record.selected:
            return
        record.inputs = _describe(entries.entries(arguments))
        _note_closed(record, "input", arguments)
        if call.is_new and self._kept.keep == "all":
            self._kept.arguments[call.index] = entries.replace(arguments, self._copy)
        if record.kind == "module":
            self._open_params(scope, call)

    def before(self, scope: Scope, event: OpEvent) -> None:
        """A module's own pre-hook, such as FSDP's, may have put other parameters in place since its entry."""
        if not (event.grad_mode and scope.stack.calls):
            return
        call = scope.stack.calls[-1]
        if call.recorded and isinstance(call.target, nn.Module) and _torch.has_forward_pre_hooks(call.target):
            if self._context.record.calls[call.index or 0].selected:
                with torch.enable_grad():
                    self._open_params(scope, call)

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        assert call.index is not None
        record = self._context.record.calls[call.index]
        record.outputs = _describe(outputs)
        _note_closed(record, "output", {"output": result})
        self._keep_outputs(call.index, outputs)

    def tapped(self, scope: Scope, call: int, tensor: Tensor) -> None:
        record = self._context.record.calls[call]
        record.site = record.site or self._context.locate(scope)
        record.outputs = _describe({"output": tensor})
        self._keep_outputs(call, {"output": tensor})

    def clear(self) -> None:
        self._copies.clear()

    def _open_params(self, scope: Scope, call: OpenCall) -> None:
        assert call.index is not None
        context = self._context
        current = _torch.own_parameters(call.target)
        new = {key: tensor for key, tensor in current.items() if call.params.get(key) is not tensor}
        if not new:
            return
        call.params = current
        record = context.record.calls[call.index]
        record.params = _describe(current)
        calls.open_ports(context, scope, call, "grad_params", new)
        for key, tensor in new.items():
            if (slot := context.graph.leaves.get(tensor)) is not None and slot.value is None:
                context.record.values[self._ops.value_of(slot)] = Value(None, join(record.name, key), parameter=True)

    def _keep_outputs(self, call: int, outputs: dict[str, Tensor]) -> None:
        if self._kept.keep == "all" and call not in self._kept.outputs:
            self._kept.outputs[call] = {key: self._copy(tensor) for key, tensor in outputs.items()}

    def _copy(self, tensor: Tensor) -> Tensor:
        """One copy serves the call that made a tensor and those that take it, unless it was written between."""
        known = self._copies.get(tensor)
        if known is None or known[0] != _torch.version(tensor) or not tensor.requires_grad:
            known = (_torch.version(tensor), tensor.detach().clone())
            self._copies.set(tensor, known)
        return known[1]


def _describe(tensors: dict[str, Tensor]) -> list[Entry]:
    first: dict[int, str] = {}
    described = []
    for key, tensor in tensors.items():
        shape = () if nn.parameter.is_lazy(tensor) else _torch.shape(tensor)
        described.append(Entry(key, shape, dtype_name(tensor.dtype), tensor.requires_grad, first.get(id(tensor))))
        first.setdefault(id(tensor), key)
    return described


def _note_closed(record: CallRecord, side: Literal["input", "output"], named: Mapping[str, Any]) -> None:
    """Note an object that isn't opened, such as a distribution, if the gradient can pass only through that."""
    if any(entry.requires_grad for entry in (record.inputs if side == "input" else record.outputs)):
        return
    if side == "input" and any(t.dtype in (torch.int32, torch.int64) for t in entries.tensors(named).values()):
        return  # token ids are the input, and an object beside them is a cache
    for path, value in entries.objects(named).items():
        if any(t.requires_grad and not isinstance(t, nn.Parameter) for t in objects.tensors_inside(value)):
            record.closed[side] = f"{path!r}, a {type(value).__name__}"
