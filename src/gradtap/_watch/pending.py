"""What is gathered between two steps."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls import source
from gradtap._measure import device, stats
from gradtap._measure.meter import Fetched, Meter, Reading, on_host
from gradtap._records import Site, SplitRecord
from gradtap._watch.parts import StepParts, Summary
from gradtap._watch.targets import Target
from gradtap._watch.weights import Gradients

if TYPE_CHECKING:
    from gradtap._watch.guard import KeptForward

_MOST_PASSES = 128  # that are kept apart. Then the earlier ones are summed up.
_MOST_READINGS = 500_000
# Of earlier micro-batches, how many keep their inputs for a replay. On a device it isn't known yet which will matter.
_MOST_SUSPECTS, _MOST_UNKNOWN, _MOST_BYTES = 2, 64, 32 * 1024**2
_UNUSUAL = 3  # times a whole step's usual norm, for what one pass adds


@dataclass(slots=True)
class Relu:
    name: str  # of the call that ran it
    site: Site | None
    units: int
    samples: int
    counts: Fetched  # dead units, and entries that fired

    @staticmethod
    def of(name: str, output: Tensor, meter: Meter, *, located: bool = True) -> "Relu | None":
        if output.dim() < 2 or not output.numel() or not _torch.is_ordinary(output):
            return None
        peaks = stats.unit_peaks(output.detach())
        dead = (peaks <= 0).sum()
        if on_host(output) and dead < peaks.numel() / 2:
            return None
        fired = torch.linalg.vector_norm(output.detach(), 0, dtype=device.working_dtype(output))  # with no mask
        counts = meter.fetch(torch.stack([dead.to(fired.dtype), fired]))
        return Relu(name, source.locate() if located else None, peaks.numel(), output.numel() // peaks.numel(), counts)


@dataclass(eq=False)
class Rows:
    readings: dict[tuple[str, str, str], list[Reading | None]] = field(default_factory=dict)  # by name, kind and key
    relus: list[Relu] = field(default_factory=list)
    count: int = 0

    def add(self, name: str, kind: str, key: str, reading: Reading | None) -> None:
        self.readings.setdefault((name, kind, key), []).append(reading)
        self.count += 1

    def extend(self, other: "Rows") -> None:
        for key, readings in other.readings.items():
            self.readings.setdefault(key, []).extend(readings)
        self.relus += other.relus
        self.count += other.count

    @staticmethod
    def merged(parts: Iterable["Rows"]) -> "Rows":
        """A forward's rows count once, however many passes reached it."""
        whole = Rows()
        for part in dict.fromkeys(parts):
            whole.extend(part)
        return whole

    def condensed(self) -> "Rows":
        """With one reading for each row, and one count for each ReLU. All must have been collected."""
        small = Rows()
        for key, readings in self.readings.items():
            known = [reading for reading in readings if reading is not None]
            if known:
                small.add(*key, Reading.merged(known))
            if len(known) < len(readings):
                small.add(*key, None)
        liveliest_last = sorted(self.relus, key=lambda relu: -float(relu.counts))
        small.relus = list({(relu.name, relu.site, relu.units): relu for relu in liveliest_last}.values())
        return small

    @property
    def full(self) -> bool:
        return self.count >= _MOST_READINGS


@dataclass(eq=False, slots=True)
class WatchedPass:
    """A pass that reached the watched model, or the sum of many."""

    site: Site | None
    accumulates: bool
    loss: Fetched | None = None  # as it was given to `backward`
    scale: Fetched | None = None
    earlier: Gradients | None = None  # as it found them
    gradients: Gradients | None = None  # as it left them
    start_norms: Fetched | None = None  # if the loop wrote to the gradients before it, perhaps zeros
    number: int = 0  # among the step's micro-batches
    forwards: list["KeptForward"] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    split: SplitRecord | None = None  # by samples
    alone: Summary | None = None  # its parts, while it may turn out to be a step of its own
    touched: set[int] = field(default_factory=set)  # ids of parameters
    rows: Rows = field(default_factory=Rows)  # of its gradients
    forward_rows: list[Rows] = field(default_factory=list)  # of each forward that it reached

    def forget_batch(self) -> None:
        self.forwards, self.targets = [], []

    def rise(self) -> float:
        """How much it added to the gradient's norm: inf if it spoiled it, and nothing if it came after that."""
        before = 0.0 if self.earlier is None else self.earlier.norm()
        if self.gradients is None or not math.isfinite(before):
            return -math.inf
        after = self.gradients.norm()
        return after - before if math.isfinite(after) else math.inf


@dataclass
class Pending:
    """The passes that no step has used yet. Several optimizers may each take a step from them."""

    sampled: bool
    step: int | None = None  # by a trainer's clock
    passes: list[WatchedPass] = field(default_factory=list)
    stepped: list[object] = field(default_factory=list)  # the tracks that have taken a step from it
    accumulated: int = 0  # passes, also those that were summed up or discarded
    micro_batches: int = 0  # those of them that still count
    has_discarded: bool = False
    divisor: float = 1.0  # by which a pipeline's schedule has divided the gradients, for a mean of the losses
    final: Gradients | None = None  # after that
    is_summed_up: bool = False
    parts: StepParts = field(default_factory=StepParts)
    _whole: list[WatchedPass] = field(default_factory=list)  # those that may still have their grad_outputs
    _earlier: list[WatchedPass] = field(default_factory=list)  # the others that have their forwards

    def of(self, parameters: set[int]) -> "Pending":
        """With only the passes that reached these parameters: a loop may clip them before another model's backward."""
        own = [p for p in self.passes if not p.touched or not p.touched.isdisjoint(parameters)]
        if 0 < len(own) < len(self.passes):
            return replace(self, passes=own)
        return self

    def counted(self) -> list[WatchedPass]:
        """`autograd.grad`, as for a gradient penalty, is not the training's backward where there is one."""
        return [p for p in self.passes if p.accumulates] or self.passes

    def gradients(self) -> Gradients | None:
        return self.final or next((p.gradients for p in reversed(self.passes) if p.gradients is not None), None)

    def scale(self) -> Fetched | None:
        return self.counted()[-1].scale if self.passes else None

    def suspect(self) -> WatchedPass:
        """The pass that spoiled the gradient, or else raised it most. With DDP, other ranks' come in with the last."""
        measured = [backward for backward in self.passes if backward.gradients is not None]
        return max(measured, key=WatchedPass.rise, default=WatchedPass(site=None, accumulates=True))

    def take_rows(self) -> Rows:
        """The modules' rows, which go to the first sampled step that asks."""
        return _take_rows(self.counted())

    def add(self, backward: WatchedPass) -> None:
        backward.number = self.micro_batches
        self.micro_batches += backward.accumulates
        self.passes.append(backward)
        self._whole.append(backward)
        self.accumulated += backward.accumulates
        self.final = None

    def discard(self, count: int | None = None) -> "Pending":
        """Take away all passes, or the first `count`, since their gradients were cleared."""
        gone = Pending(sampled=False, passes=self.passes[:count])
        self.passes, self.has_discarded = self.passes[len(gone.passes) :], True
        self.final = self.final if self.passes else None
        self.parts = StepParts()  # a split pass is added only once the discards before it are known
        cleared = next((backward.number for backward in self.passes), self.micro_batches)
        gone.micro_batches, self.micro_batches = cleared, self.micro_batches - cleared
        for backward in self.passes:
            backward.number -= cleared
        return gone

    def discard_zeroed(self) -> "Pending | None":
        """On a device it shows only after a `collect` that the loop had zeroed the gradients by hand."""
        zeroed = [i for i, p in enumerate(self.passes) if p.start_norms is not None and not p.start_norms.values.any()]
        if not zeroed:
            return None
        self.passes[zeroed[-1]].start_norms = self.passes[zeroed[-1]].earlier = None
        return self.discard(zeroed[-1])

    def make_room(self, *, usual_norm: float, is_known: bool) -> None:
        """Another micro-batch begins, so let go of most that was kept of the last. `is_known` if its norms are."""
        for backward in self._whole:
            factor = 1.0 if backward.scale is None or not is_known else float(backward.scale)
            if not (is_known and backward.rise() >= _UNUSUAL * usual_norm * factor):
                for forward in backward.forwards:
                    forward.release_grad_outputs()
                backward.targets = [target for target in backward.targets if target.is_small]
        self._earlier += [backward for backward in self._whole if backward.forwards]
        self._whole = []
        if is_known:
            self._earlier.sort(key=lambda backward: (backward in self.passes, backward.rise()))
        while len(self._earlier) > (_MOST_SUSPECTS if is_known else _MOST_UNKNOWN):
            self._earlier.pop(0).forget_batch()
        sizes = [sum(forward.size for forward in backward.forwards) for backward in self._earlier]
        while not is_known and sum(sizes) > _MOST_BYTES:
            self._earlier.pop(0).forget_batch()
            sizes.pop(0)

    def end(self) -> None:
        """The loop's old loss still holds the graph, and that holds the kept forwards."""
        for backward in (*self._earlier, *self._whole):
            for forward in backward.forwards:
                forward.grad_outputs, forward.outlines = {}, {}

    @property
    def is_long(self) -> bool:
        return len(self.passes) > _MOST_PASSES

    def sum_up(self) -> None:
        """Make one pass of all that reached the same parameters, but for the suspect. All must have been collected."""
        apart, self.is_summed_up = (self.suspect(), self.passes[-1]), True
        groups: dict[object, list[WatchedPass]] = defaultdict(list)
        for backward in self.passes:
            if backward not in apart:
                groups[backward.accumulates, frozenset(backward.touched)].append(backward)
        if len(groups) > _MOST_PASSES // 2:  # as where each pass reaches other experts
            passes = [backward for backward in self.passes if backward not in apart]
            groups = {kind: [p for p in passes if p.accumulates is kind] for kind in (False, True)}
        sums = {group[-1]: _sum(group) for group in groups.values() if group}
        self.passes = [sums.get(backward, backward) for backward in self.passes if backward in (*apart, *sums)]


def _take_rows(passes: list[WatchedPass]) -> Rows:
    parts = []
    for backward in passes:
        parts += [*backward.forward_rows, backward.rows]
        backward.rows, backward.forward_rows = Rows(), []
    return Rows.merged(parts)


def _sum(passes: list[WatchedPass]) -> WatchedPass:
    last, losses = passes[-1], [backward.loss for backward in passes]
    whole = WatchedPass(last.site, last.accumulates, None, last.scale, last.earlier, last.gradients)
    if None not in losses:
        whole.loss = Fetched()
        whole.loss.values = numpy.array([sum(float(loss or 0) for loss in losses)])
    whole.touched = whole.touched.union(*(backward.touched for backward in passes))
    forward_rows = [rows for backward in passes for rows in backward.forward_rows]
    whole.rows = _take_rows(passes).condensed()
    for rows in forward_rows:  # a later pass may reach the same forward
        rows.readings, rows.relus = {}, []
    return whole
