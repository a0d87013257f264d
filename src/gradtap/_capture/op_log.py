"""What a trace notes of each op: its line, its operands, and in the backward what it receives and sends."""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import source
from gradtap._capture.backward import Backward, feed
from gradtap._capture.context import Context
from gradtap._capture.graph import Node, Scope, Slot
from gradtap._capture.observer import Observer
from gradtap._capture.results import Results, Share
from gradtap._capture.wiring import Wire
from gradtap._ops import facts, spellings
from gradtap._ops.event import OpEvent
from gradtap._records import OpBackward, OpRecord, Sent, Site, Stats, Value


class OpLog(Observer):
    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        context.on_frame = self._notice
        self.operands: dict[int, dict[Slot, int]] = {}  # by op: each operand's position
        self.sent_to: dict[int, list[Slot]] = defaultdict(list)  # by op: the values that its backward feeds
        self.fused: set[str] = set()  # composite functions that ran
        self.called_directly: set[int] = set()  # ids of modules whose `forward` ran with no call
        self.grad_off_at: Site | None = None  # the line of the outermost `no_grad`
        self._steps: dict[Results, dict[int, OpBackward]] = defaultdict(dict)  # of the running passes, by op
        self._inner: set[int] = set()  # values inside ops, which a second-order pass reaches
        self._derived: dict[tuple[int, int], int] = {}  # by pass and op: the op that stands for its backward

    # The record's tables

    def add_op(self, op: OpRecord) -> int:
        self._record.ops.append(op)
        return len(self._record.ops) - 1

    def value_of(self, slot: Slot) -> int:
        if slot.value is None:
            slot.value = len(self._record.values)
            self._record.values.append(Value())
        return slot.value

    def op_of(self, node: Node, grad_fn: _torch.GradFn | None = None) -> int | None:
        """The op that made a node. Given the live node, one that no op was seen to make gets an op of its own."""
        if node.op is None:
            call, node.op = node.scope.owner(node.time)
            if node.op is None and grad_fn is not None:
                node.op = self.add_op(self._unseen_op(node, grad_fn, call))
                main = self._context.main
                if node.scope is main and node.time < main.start and _torch.function_of(grad_fn) is None:
                    self._context.note(
                        "Part of the graph was made before the trace opened, so it has no calls or source lines."
                    )
        return node.op

    def describe(self, node: Node, grad_fn: _torch.GradFn) -> OpRecord:
        """The op that made a node, without adding one to the record."""
        op = self.op_of(node)
        if op is None:
            return self._unseen_op(node, grad_fn, node.scope.owner(node.time)[0])
        return self._record.ops[op]

    def _unseen_op(self, node: Node, grad_fn: _torch.GradFn, call: int | None) -> OpRecord:
        site = None if call is None else self._record.calls[call].site
        function = _torch.function_of(grad_fn)
        if function is None:
            name = _torch.name_of(grad_fn)
            return OpRecord(name, name, call, site)
        application = node.scope.applications.get(node.time)
        if application is not None and application.site is not None:
            site = application.site
        if _torch.is_checkpoint(function):
            return OpRecord("checkpoint", "checkpoint", call, site)
        if _torch.is_native_hook(function):
            return OpRecord("native backward hook", "native_hook", call, site)
        name, kind = getattr(function, "gradtap_op", (function.__name__, "Function"))
        return OpRecord(name, kind, call, site)

    # The forward

    def _notice(self, frame: FrameType) -> None:
        outer = frame.f_back
        if outer is None:
            return
        if frame.f_code.co_name == "forward" and not source.is_hidden(outer):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                self.called_directly.add(id(owner))
        elif _torch.is_compiled_frame(outer):
            self._context.note(
                "Compiled code ran eagerly while it was traced, so its rounding and dropout masks are eager's."
            )

    def queried(self, scope: Scope, kind: str, args: tuple[Any, ...]) -> None:
        if kind != "set_grad_enabled":
            return
        if args[0]:
            self.grad_off_at = None
        elif torch.is_grad_enabled():
            self.grad_off_at = self._context.locate(scope)

    def before(self, scope: Scope, event: OpEvent) -> None:
        if any(event.slots):
            event.facts = facts.before(event)

    def nodes_made(self, scope: Scope, event: OpEvent, start: int, end: int) -> None:
        event.site = self._context.locate(scope)
        event.facts.update(facts.after(event))
        name = event.spelled.name
        if event.written and not event.spelled.in_place:  # as with inplace=True
            name += "_"
        op = event.op = self.add_op(OpRecord(name, event.kind, event.call, event.site, event.facts))
        scope.mark(start, event.call, op)
        scope.mark(end, event.call)
        operands = self.operands[op] = {}
        for position, (tensor, slot) in enumerate(zip(event.inputs, event.slots, strict=True)):
            if slot is None:
                continue
            operands.setdefault(slot, position)
            while slot.source is not None:  # a write to a view, or a stale one, sends its gradient to the base
                slot = slot.source[0]
                operands.setdefault(slot, position)
            if slot.node is None and slot.value is None:
                self._record.values[self.value_of(slot)] = Value(None, _global_name(tensor))
        if event.kind in spellings.HIDDEN_IN:
            self.fused.add(event.kind)

    # The backward

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        for grad_fn, node in backward.wiring.nodes.items():
            self.op_of(node, grad_fn)
        scaled_from = None
        if not backward.is_nested:
            backward.results.record.site = self._context.locate(scope)
            scaled_from = self._note_scale(backward)
        received: dict[int, list[int]] = defaultdict(list)  # by op: the values that it made
        for slot, wires in backward.wiring.incoming.items():
            is_unscaled = scaled_from is not None and _comes_after(slot.node, scaled_from)
            unit = 1.0 if is_unscaled else 1 / backward.results.record.loss_scale
            self._connect(backward, slot, wires, received, unit)

    def _note_scale(self, backward: Backward) -> Node | None:
        """The last product with the loss scale, if there is one."""
        scale = _torch.loss_scale(backward.request.roots)
        if scale is None:
            return None
        backward.results.record.loss_scale = float(scale.factor) or 1.0
        if scale.doubt:
            self._context.note(scale.doubt)
        products = [backward.wiring.nodes[grad_fn] for grad_fn in scale.nodes]
        return max(products, key=lambda node: node.time, default=None)

    def _connect(
        self, backward: Backward, slot: Slot, wires: list[Wire], received: dict[int, list[int]], unit: float
    ) -> None:
        """Measure what crosses from one op to another; what stays inside an op is left alone."""
        producer = None if slot.node is None else slot.node.op
        crossing: dict[int | None, list[Wire]] = defaultdict(list)  # by the op that sends; None for a seed
        for wire in wires:
            if wire.node is None:
                crossing[None].append(wire)
            elif wire.node.op != producer:
                crossing[wire.node.op].append(wire)
        if not crossing:
            return
        value = self.value_of(slot)
        self._record.values[value].op, self._record.values[value].hooked = producer, slot.hooked
        from_outside = [wire for group in crossing.values() for wire in group]
        is_whole = len(from_outside) == len(wires)
        note_total = functools.partial(self._note_total, backward, slot, unit, is_whole)
        if is_whole or slot.hooked:
            backward.totals[slot].append(note_total)
        else:  # the op that made it uses it too, and that share is the op's own business
            feed(from_outside, note_total)
        if None in crossing:
            backward.results.record.seeded.append(value)
        if slot.hooked:
            feed(wires, functools.partial(self._note_before_hooks, backward.results, value, unit))
        if producer is not None:
            received[producer].append(value)
            if self._is_inner(slot, producer, crossing):
                self._inner.add(value)
        for op, group in crossing.items():
            if op is not None:
                self.sent_to[op].append(slot)
                feed(group, functools.partial(self._note_sent, backward.results, op, received[op], slot, unit))

    def _is_inner(self, slot: Slot, producer: int, senders: Iterable[int | None]) -> bool:
        """Whether only an earlier backward used it, as a linear layer's does its transposed weight."""
        is_hidden = producer in self.operands and slot.node is not None and not slot.node.visible
        return is_hidden and all(op is not None and self._record.ops[op].kind == "derived" for op in senders)

    def _note_before_hooks(self, results: Results, value: int, unit: float, share: Share | None) -> None:
        meter, found = self._context.meter, results.record.before_hooks
        if share is not None and (reading := share.read(meter.measure)) is not None:
            meter.when_known(reading, lambda measured: found.update({value: measured.times(unit)}))

    def _note_total(self, backward: Backward, slot: Slot, unit: float, is_whole: bool, share: Share | None) -> None:
        meter, totals, value = self._context.meter, backward.results.record.totals, self.value_of(slot)
        if share is None or (reading := share.read(meter.measure)) is None:
            return
        if is_whole:
            backward.arrived[slot] = reading

        def note(measured: Stats) -> None:
            if value in totals:
                backward.results.record.in_parts.append(value)
            totals[value] = measured.times(unit)

        meter.when_known(reading, note)

    def _note_sent(
        self, results: Results, op: int, received: list[int], slot: Slot, unit: float, share: Share | None
    ) -> None:
        steps, meter = self._steps[results], self._context.meter
        if op not in steps:
            steps[op] = OpBackward(op, received, inner=[value for value in received if value in self._inner])
            results.record.steps.append(steps[op])
        if share is None or (reading := share.read(meter.measure)) is None:
            return
        sent, value, position = steps[op].sent, self.value_of(slot), self.operands.get(op, {}).get(slot, -1)
        meter.when_known(reading, lambda measured: sent.append(Sent(value, measured.times(unit), position)))

    def node_derived(self, backward: Backward, new: Node, source: Node) -> None:
        assert source.op is not None
        key = (backward.results.index, source.op)
        if key not in self._derived:
            op = self._record.ops[source.op]
            self._derived[key] = self.add_op(OpRecord(f"backward of {op.name}", "derived", op.call, op.site))
        new.op = self._derived[key]

    def pass_ended(self, results: Results, error: BaseException | None) -> None:
        self._steps.pop(results, None)


def _comes_after(node: Node | None, product: Node) -> bool:
    """A gradient that has yet to pass the scaler's product is in true units."""
    return node is not None and node.scope is product.scope and node.time >= product.time


def _global_name(leaf: Tensor) -> str:
    """What a script calls a leaf tensor that no module owns. Reading a frame's locals would keep them alive."""
    for frame in _torch.frames(sys._getframe()):
        if not source.is_hidden(frame):
            return next((name for name, value in frame.f_globals.items() if value is leaf), "")
    return ""
