"""Measures the activations and gradients at calls, in a sampled step. It is an observer of a capture with no ops."""

from collections import defaultdict

from torch import Tensor

from gradtap import _torch
from gradtap._calls.names import Names
from gradtap._calls.selectors import Selector
from gradtap._capture.capture import Capture
from gradtap._capture.context import OnFailure
from gradtap._capture.graph import OpenCall, Port, Scope
from gradtap._capture.observer import Observer
from gradtap._capture.results import Results, Share
from gradtap._measure.meter import Meter, Reading
from gradtap._ops.event import OpEvent
from gradtap._split.splitter import SplitOptions, Splitter
from gradtap._split.sums import SplitPass
from gradtap._torch.tensor_table import TensorTable
from gradtap._watch.pending import Relu, Rows, WatchedPass


class Sampler(Observer):
    """A forward is known by the index of its outermost call."""

    op_kinds = frozenset({"relu"})

    def __init__(
        self, names: Names, selector: Selector, meter: Meter, on_failure: OnFailure, split: SplitOptions | None
    ) -> None:
        self.capture = Capture(names, selector, meter, on_failure=on_failure)
        self._calls = self.capture.context.record.calls
        self._meter = meter
        self._read: TensorTable[tuple[int, Reading | None]] = TensorTable()
        self._forward_of: list[int] = []  # by call
        self._measured: set[int] = set()  # calls
        self._rows: dict[int, Rows] = defaultdict(Rows)  # by forward
        self._learning: set[int] = set()  # forwards with an output that requires a gradient
        self._reached: set[int] = set()  # forwards
        self._found: dict[Results, dict[Port, Reading | None]] = defaultdict(dict)
        self._ended: list[dict[Port, Reading | None]] = []
        self.steps = self.passes = 0  # that have ended since it was made
        self.capture.context.observe(self)
        self._splits: list[SplitPass] = []
        if split is not None:
            Splitter(self.capture.context, split, self._splits.append)
        self.capture.resume()

    def take_split(self) -> SplitPass | None:
        """Of the pass that has just ended."""
        return self._splits.pop() if self._splits else None

    def close(self) -> None:
        self.capture.stop()
        self.capture.clear()

    @property
    def waits_for_backward(self) -> bool:
        return self.capture.context.active and not self._learning <= self._reached

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        assert call.index is not None
        forward = self._forward(call.index)
        if any(tensor.requires_grad for tensor in outputs.values()):
            self._learning.add(forward)
        if call.index not in self._measured:  # else it is a recomputation
            self._measured.add(call.index)
            for key, tensor in outputs.items():
                self._rows[forward].add(self._calls[call.index].name, "activation", key, self._reading(tensor))

    def after(self, scope: Scope, event: OpEvent) -> None:
        if event.kind == "relu" and event.call is not None and event.grad_mode and event.outputs[0].requires_grad:
            relu = Relu.of(self._calls[event.call].name, event.outputs[0], self._meter)
            if relu is not None:
                self._rows[self._forward(event.call)].relus.append(relu)

    def port_filled(self, results: Results, port: Port, share: Share) -> None:
        found = self._found[results]
        # Statistics can't be added, so a gradient that nested backward calls bring in two parts is left out.
        found[port] = None if port in found else share.read(self._meter.measure_real)

    def port_unknown(self, results: Results, port: Port, reason: str) -> None:
        self._found[results][port] = None

    def pass_ended(self, results: Results, error: BaseException | None) -> None:
        found = self._found.pop(results, {})
        if error is None:
            self._ended.append(found)

    def hand_rows_to(self, backward: WatchedPass | None) -> None:
        """Those of the pass that has just ended, and of the forwards that it reached. With None they are dropped."""
        ended, self._ended = self._ended, []
        self.passes += 1
        if backward is None:
            return
        reached = set()
        for found in ended:
            for port, reading in found.items():
                reached.add(self._forward(port.call))
                for key in port.keys:
                    backward.rows.add(self._calls[port.call].name, port.side, key, reading)
        self._reached |= reached
        backward.forward_rows += [self._rows[forward] for forward in self._with_frozen(reached)]

    def _with_frozen(self, reached: set[int]) -> list[int]:
        """A frozen model that ran with gradients on goes with the next one that learns, unless that is evaluated."""
        forwards = []
        counts = True
        for forward in sorted(self._rows.keys() | reached, reverse=True):
            if forward in self._learning or forward in reached:
                counts = forward in reached
            if counts:
                forwards.append(forward)
        return forwards[::-1]

    def _forward(self, call: int) -> int:
        for index in range(len(self._forward_of), call + 1):
            parent = self._calls[index].parent
            self._forward_of.append(index if parent is None else self._forward_of[parent])
        return self._forward_of[call]

    def _reading(self, tensor: Tensor) -> Reading | None:
        """A container's output is its last child's, and is measured once."""
        known = self._read.get(tensor)
        if known is None or known[0] != _torch.version(tensor):
            self._read.set(tensor, known := (_torch.version(tensor), self._meter.measure_real(tensor)))
        return known[1]
