"""What the graph holds for the backward: each storage once, at the first op that saved it.

Nodes are read as they are made, since a backward frees what they hold, and an op that runs out of memory is followed
by none. Saving through hooks of its own would be simpler, but would turn off PyTorch's check for in-place writes.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import source
from gradtap._capture.backward import Backward
from gradtap._capture.context import Context
from gradtap._capture.graph import Application, Node, OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._capture.op_log import OpLog
from gradtap._errors import add_note
from gradtap._ops import rehearsal
from gradtap._ops.event import OpEvent, flatten
from gradtap._records import MemoryRecord, OpRecord, SavedStorage, TraceRecord, Uncounted
from gradtap._torch.tensor_table import TensorTable


@dataclass(eq=False, slots=True)
class _Held:
    record: SavedStorage
    storage: "weakref.ref[torch.UntypedStorage] | None"  # None if it is known only from a rehearsal
    is_parameter: bool = False


class MemoryLog(Observer):
    """`describe` words the note for an out-of-memory error, from the rows that are held at that time."""

    def __init__(
        self, context: Context, ops: OpLog, describe: Callable[[TraceRecord, list[SavedStorage]], str]
    ) -> None:
        self._context, self._ops, self._describe = context, ops, describe
        self._record = context.record.memory = MemoryRecord()
        self._all: list[_Held] = []
        self._by_storage: TensorTable[_Held] = TensorTable()
        self._parameters: TensorTable[bool] = TensorTable()  # by storage
        self._by_node: dict[Node, list[_Held]] = {}  # of every node that has been read
        self._results: list[weakref.ref[Tensor]] = []  # that a custom Function may return, which gives them its node
        self._running: int | None = None  # the outermost pass
        self._hooks: dict[Application, _Saving] = {}
        self._checkpoints: weakref.WeakKeyDictionary[object, _Checkpoint] = weakref.WeakKeyDictionary()

    def settle(self) -> None:
        """Bring the record up to date."""
        with _torch.unseen():
            self._read_functions()
            self._note_parameters(self._context.names.parameters().values())
        self._record.saved = [held.record for held in self._all if not held.is_parameter]

    # The forward. What runs inside a backward is a recomputation, which is not held.

    def before(self, scope: Scope, event: OpEvent) -> None:
        if self._results and scope.function is None and not _torch.in_function_forward():
            self._read_functions()

    def after(self, scope: Scope, event: OpEvent) -> None:
        if scope.function is not None:
            return
        self._note_parameters(event.inputs)
        if event.op is not None:
            results = (*event.written, *event.outputs)
            self._read([tensor.grad_fn for tensor in results if tensor.requires_grad], event)
        elif _torch.in_function_forward():
            self._results += map(weakref.ref, event.outputs)

    def function_applied(self, scope: Scope, application: Application, args: tuple[Any, ...]) -> None:
        if scope.function is None:
            self._note_parameters(flatten(args, {}))
            self._hooks[application] = self._saving()

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        if scope.function is None:
            self._results += map(weakref.ref, outputs.values())

    def op_raised(self, scope: Scope, event: OpEvent, error: Exception) -> None:
        self.explain(error)

    # The backward

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        if scope.function is not None:
            return
        self._read_functions()
        self._read([grad_fn for grad_fn, node in backward.wiring.nodes.items() if node not in self._by_node])
        index = self._running = backward.results.index
        for node in backward.wiring.nodes.values():
            for held in self._by_node[node]:
                if index not in held.record.passes[-1:] and not _is_freed(held):
                    held.record.passes.append(index)
        self.settle()

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        if error is not None:
            self.explain(error)
        if backward.results.index == self._running and not backward.is_nested:
            self._running = None
        if error is None and backward.request.create_graph and _torch.graph_task() == -1:
            gradients = backward.returned or [leaf.grad for leaf in backward.wiring.leaves]
            self._read([gradient.grad_fn for gradient in gradients if gradient is not None], is_derived=True)

    def explain(self, error: BaseException) -> None:
        """If it is for want of memory, add a note that says where that went."""
        is_explained = any(note.startswith("gradtap:") for note in getattr(error, "__notes__", ()))
        if is_explained or not _torch.is_out_of_memory(error):
            return
        self.settle()
        held = [each for each in self._all if self._running in each.record.passes or _is_still_held(each)]
        add_note(error, self._describe(self._context.record, [each.record for each in held if not each.is_parameter]))

    # Reading nodes

    def _read_functions(self) -> None:
        results, self._results = self._results, []
        nodes = []
        for reference in results:
            if (tensor := reference()) is not None:
                with contextlib.suppress(RuntimeError):  # a view made with no grad, whose base has changed since
                    nodes.append(tensor.grad_fn)
        self._read(nodes)

    def _read(
        self, roots: Iterable[_torch.GradFn | None], event: OpEvent | None = None, *, is_derived: bool = False
    ) -> None:
        """Read the nodes up to those that have been read, oldest first. `event` is the op that has just run."""
        graph, main = self._context.graph, self._context.main

        def is_done(grad_fn: _torch.GradFn) -> bool:
            return _torch.leaf_of(grad_fn) is not None or graph.known(grad_fn) in self._by_node

        new = [(grad_fn, graph.node(grad_fn, main)) for grad_fn in _torch.walk(roots, is_done)]
        now = self._saving() if event is not None or is_derived else None
        for grad_fn, node in sorted(new, key=lambda pair: pair[1].time):
            is_own = event is not None and self._ops.op_of(node) == event.op
            application = node.scope.applications.get(node.time)
            saving = now if is_own or is_derived else self._hooks.get(application) if application else None
            self._by_node[node] = self._read_node(grad_fn, node, saving, event if is_own else None)

    def _read_node(
        self, grad_fn: _torch.GradFn, node: Node, saving: "_Saving | None", event: OpEvent | None
    ) -> list[_Held]:
        """`saving` is None where the node was not seen to be made."""
        op = self._ops.describe(node, grad_fn)
        found: list[_Held] = []
        if saving is not None:
            for checkpoint in saving.checkpoints:
                checkpoint.held += self._hold_all(checkpoint.cache.news(), op)
                found += checkpoint.held
            if saving.is_dropped:
                return found + self._hold_all(_torch.kept_on_context(grad_fn), op)
        may_be_packed = saving is None or saving.is_packed
        if _torch.is_write_to_view(grad_fn) and event is not None:
            return found + self._read_write_to_view(event, op, may_be_packed=may_be_packed)
        return found + self._hold_all(_torch.held_by(grad_fn, may_be_packed=may_be_packed), op)

    def _read_write_to_view(self, event: OpEvent, op: OpRecord, *, may_be_packed: bool) -> list[_Held]:
        saves = rehearsal.saved_by(event)
        if saves is None or (may_be_packed and (saves.operands or saves.others)):
            return self._hold_all(None, op)
        others = [_Held(_row(tensor, op, event.inputs[0].device), None) for tensor in saves.others]
        self._all += others
        return self._hold_all(saves.operands, op) + others

    def _hold_all(self, items: Iterable[object] | None, op: OpRecord) -> list[_Held]:
        if items is None:
            self._leave_out(op, "hidden")
            return []
        found: list[_Held] = []
        for item in items:
            tensors = _torch.tensors_in(item)
            if not tensors:
                self._leave_out(op, "packed")
            for tensor in tensors:
                self._note_parameters([tensor, _torch.base(tensor)])
                parts = _torch.stored_parts(tensor)
                if parts is None and not isinstance(tensor, nn.Parameter):
                    self._leave_out(op, "hidden")
                found += filter(None, (self._hold(part, op) for part in parts or ()))
        return found

    def _hold(self, tensor: Tensor, op: OpRecord) -> _Held | None:
        storage = tensor.untyped_storage()
        held = self._by_storage.get(storage)
        if held is None and storage.nbytes() and not self._parameters.get(storage):
            held = _Held(_row(tensor, op, tensor.device), weakref.ref(storage))
            self._by_storage.set(storage, held)
            self._all.append(held)
        return held

    def _leave_out(self, op: OpRecord, why: Literal["hidden", "packed"]) -> None:
        uncounted = Uncounted(op.name, op.site, why)
        if uncounted not in self._record.uncounted:
            self._record.uncounted.append(uncounted)

    def _note_parameters(self, tensors: Iterable[Tensor | None]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
                continue
            for part in _torch.stored_parts(tensor) or ():
                storage = part.untyped_storage()
                self._parameters.set(storage, True)
                if (held := self._by_storage.get(storage)) is not None:
                    held.is_parameter = True

    # Hooks and checkpoints

    def _saving(self) -> "_Saving":
        hook = _torch.pack_hook()
        if hook is None:
            return _DIRECTLY
        running = reversed(list(_torch.running_checkpoints(sys._getframe())))
        checkpoints = [self._checkpoint(each) for each in running]
        return _Saving(checkpoints, is_packed=True, is_dropped=_torch.is_of_checkpointing(hook))

    def _checkpoint(self, running: _torch.RunningCheckpoint) -> "_Checkpoint":
        known = self._checkpoints.get(running.state)
        if known is None:
            around = set(_torch.frames(running.frame))
            calls = [call.index for call in self._context.main.stack.calls if call.frame in around]
            op = OpRecord("checkpoint", "checkpoint", calls[-1] if calls else None, source.locate(start=running.frame))
            held = self._hold_all(running.inputs(), op)
            if (grad_fn := running.input_node()) is not None:
                self._read([grad_fn])
                held = self._by_node[self._context.graph.node(grad_fn, self._context.main)]
            known = self._checkpoints[running.state] = _Checkpoint(held, running.cache())
        return known


@dataclass(eq=False, slots=True)
class _Checkpoint:
    held: list[_Held]  # for the sake of all nodes inside it
    cache: _torch.SelectiveCache


@dataclass(frozen=True, slots=True)
class _Saving:
    """How tensors are saved at some point of the forward."""

    checkpoints: list[_Checkpoint]
    is_packed: bool  # by a hook
    is_dropped: bool  # that hook is a checkpoint's


_DIRECTLY = _Saving([], is_packed=False, is_dropped=False)


def _row(tensor: Tensor, op: OpRecord, device: torch.device) -> SavedStorage:
    size, dtype = tensor.untyped_storage().nbytes(), str(tensor.dtype).removeprefix("torch.")
    is_part = not tensor.is_nested and tensor.numel() * tensor.element_size() < size
    return SavedStorage(op.name, op.call, op.site, _torch.shape(tensor), dtype, size, str(device), is_part)


def _is_freed(held: _Held) -> bool:
    return held.storage is not None and held.storage() is None


def _is_still_held(held: _Held) -> bool:
    return not held.record.passes if held.storage is None else held.storage() is not None
