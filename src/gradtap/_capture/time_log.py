"""The gradient's size at each time step of a fused recurrent layer, which is one op for all of them.

What the op sends to its input shows it. Where the input needs no gradient, the op alone runs again after the pass, on
copies, and is given the gradients that its results got.
"""

import functools
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls import entries
from gradtap._calls.session import muted
from gradtap._capture.backward import Backward, feed
from gradtap._capture.context import Context
from gradtap._capture.graph import Scope, Slot
from gradtap._capture.observer import Observer
from gradtap._capture.op_log import OpLog
from gradtap._capture.results import Results, Share
from gradtap._capture.wiring import Wire
from gradtap._measure.meter import Fetched
from gradtap._ops import kinds
from gradtap._ops.event import OpEvent

_FEWEST_STEPS = 4
_MOST_WAITING = 8  # layers whose copies are kept, for a backward that may never come


@dataclass
class _Rerun:
    function: _torch.AnyFunction
    args: list[Any]  # copies, without dropout
    results: list[Slot | None]


class TimeLog(Observer):
    op_kinds = kinds.RECURRENT_LAYERS

    def __init__(self, context: Context, ops: OpLog, unchecked: dict[str, str]) -> None:
        """What it can't measure it puts in `unchecked`, with the reason."""
        self._context, self._ops, self._unchecked = context, ops, unchecked
        self._batch_sizes: dict[int, list[int]] = {}  # by op, of a packed sequence
        self._waiting: dict[int, _Rerun] = {}  # by op
        self._dropped: set[int] = set()  # ops
        self._seeds: dict[Results, dict[int, dict[int, Tensor]]] = defaultdict(dict)  # by op, then by result
        self._norms: dict[Results, dict[int, Fetched]] = defaultdict(dict)  # by op

    def after(self, scope: Scope, event: OpEvent) -> None:
        if event.op is None or event.facts.get("steps", 0) < _FEWEST_STEPS or event.kwargs:
            return
        is_packed = "time_axis" not in event.facts
        if is_packed:
            self._batch_sizes[event.op] = event.args[1].tolist()
        if event.args[0].requires_grad:
            return
        if not all(map(_torch.is_ordinary, event.inputs)):
            self._give_up(event.op, "its tensors are not plain ones")
            return
        args = list(entries.replace(event.args, lambda tensor: _torch.widened(tensor.detach()).clone()))
        dropout = 6 if is_packed else 5  # and then `train`, without which cuDNN has no backward
        if args[dropout] and args[dropout + 1] and args[dropout - 1] > 1:
            event.facts["timed_without_dropout"] = 1.0
        args[dropout : dropout + 2] = 0.0, True
        with torch.enable_grad():
            results = [self._context.views.slot(tensor, scope) for tensor in event.outputs]
        self._waiting[event.op] = _Rerun(event.function, args, results)
        if len(self._waiting) > _MOST_WAITING:
            self._dropped.add(oldest := next(iter(self._waiting)))
            del self._waiting[oldest]

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        results, ops = backward.results, self._context.record.ops
        reached = {node.op for node in backward.wiring.nodes.values()}
        timed = {op for op in reached if op is not None and "steps" in ops[op].facts}
        if not timed:
            return
        for op in timed & self._dropped:
            self._give_up(op, f"only the last {_MOST_WAITING} layers whose input needs no gradient are run again")
        for slot, wires in backward.wiring.incoming.items():
            maker = slot.node and slot.node.op
            crossing = [wire for wire in wires if wire.node is None or wire.node.op != maker]
            if maker is not None and maker in self._waiting and crossing:
                self._keep_seed(results, maker, slot, crossing)
            senders: dict[int, list[Wire]] = defaultdict(list)
            for wire in crossing:
                if wire.node is not None and wire.node.op is not None and wire.node.op in timed:
                    senders[wire.node.op].append(wire)
            for op, group in senders.items():
                if self._ops.operands.get(op, {}).get(slot) == 0:
                    feed(group, functools.partial(self._measure_share, results, op))

    def _keep_seed(self, results: Results, op: int, slot: Slot, wires: list[Wire]) -> None:
        if slot not in self._waiting[op].results:
            del self._waiting[op]
            if not any(self._context.record.ops[wire.node.op or 0].kind == "derived" for wire in wires if wire.node):
                self._give_up(op, "its result was changed in place")
            return
        seeds, position = self._seeds[results].setdefault(op, {}), self._waiting[op].results.index(slot)

        def keep(share: Share | None) -> None:
            if share is not None:
                seeds[position] = _torch.widened(share.tensor.detach()).clone()

        feed(wires, keep)

    def _measure_share(self, results: Results, op: int, share: Share | None) -> None:
        if share is not None:
            self._measure(results, op, share.tensor)

    def _measure(self, results: Results, op: int, gradient: Tensor) -> None:
        if not _torch.is_ordinary(gradient) or gradient.is_complex() or not gradient.numel():
            return
        facts, gradient = self._context.record.ops[op].facts, _torch.widened(gradient)
        sizes = self._batch_sizes.get(op)
        if sizes is not None and gradient.dim() == 2 and len(gradient) == sum(sizes):
            steps = torch.nn.utils.rnn.pad_sequence(list(gradient.split(sizes)), batch_first=True).flatten(1)
        elif "time_axis" in facts and gradient.dim() == 3:
            steps = gradient.movedim(int(facts["time_axis"]), 0).flatten(1)
        else:
            return
        if len(steps) == facts["steps"]:
            peaks = steps.abs().amax(1)  # or the squares of a tiny gradient would be zero
            norms = peaks * (steps / peaks[:, None]).nan_to_num(0).norm(dim=1)
            self._norms[results][op] = self._context.meter.fetch(norms)

    def pass_ended(self, results: Results, error: BaseException | None) -> None:
        for op, seeds in self._seeds.pop(results, {}).items():
            rerun = self._waiting.pop(op, None)
            if rerun is None or not seeds or error is not None:
                continue
            try:
                self._measure(results, op, _input_gradient(rerun, seeds))
            except RuntimeError as failure:
                self._give_up(op, f"running it again raised {str(failure).splitlines()[0].rstrip('.')}")
        norms = self._norms.pop(results, {})
        if norms:
            self._context.meter.collect()
            for step in results.record.steps:
                if step.op in norms:
                    step.by_time = (norms[step.op].values / results.record.loss_scale).tolist()

    def _give_up(self, op: int, why: str) -> None:
        record = self._context.record.ops[op]
        at = f" at {record.site.label}" if record.site else ""
        self._unchecked[f"the gradient through time in {record.name}{at}"] = why


def _input_gradient(rerun: _Rerun, seeds: dict[int, Tensor]) -> Tensor:
    with muted, torch.enable_grad(), _torch.saving_directly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # cuDNN would like the copied weights in one piece
        x = rerun.args[0].requires_grad_()
        outputs = rerun.function(*rerun.args)
        return torch.autograd.grad([outputs[position] for position in seeds], x, list(seeds.values()))[0]
