"""What steps do to the weights: updates that round away (`untrained`), that diverge, or that are not finite."""

import itertools
import math
import statistics
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import loop
from gradtap._diagnose import wording
from gradtap._diagnose.evidence import Earlier
from gradtap._diagnose.loop.accounts import Accounts
from gradtap._diagnose.loop.stepping import Rates
from gradtap._diagnose.loop.training import KnownOptimizer, Training, spread
from gradtap._measure import stats
from gradtap._measure.meter import Fetched
from gradtap._records import FindingRecord, Severity, Site
from gradtap._words import count, number, percent

_ENTRIES = 128  # of a weight that stand for it
_WEIGHTS = 4  # of an optimizer that are looked at in every step
_MOST_STEPS = 128
_TIME_TO_RECOVER = 30  # steps
_CALM_STEPS = 8
_LARGE_UPDATE = 0.1  # of the weights' own size
_Losses = list[tuple[Fetched, Fetched | None]]  # each with its scale


def _is_readable(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or not (_torch.is_ordinary(parameter) and parameter.is_leaf):
        return False
    return parameter.is_floating_point() and parameter.is_contiguous() and parameter.numel() > 0


def _trained(known: KnownOptimizer) -> list[Tensor]:
    """Its parameters that have a gradient now, and whose entries can be read."""
    return [
        parameter for parameter in known.live_parameters() if _is_readable(parameter) and parameter.grad is not None
    ]


def _some_entries(tensor: Tensor) -> Tensor:
    stride = -(-tensor.numel() // _ENTRIES) | 1  # odd, so that it doesn't follow one column
    return tensor.detach().reshape(-1)[::stride]


def _places(known: KnownOptimizer) -> list[wording.Place]:
    return [("the optimizer is made at", known.made_at), ("it steps at", known.stepped_at)]


@dataclass(eq=False)
class _Point:
    """One step, before its update."""

    step: int | None
    rate: float | None
    losses: _Losses
    weights: list[Fetched]

    @property
    def loss(self) -> float:
        return sum(float(loss) / (float(scale or 1) or 1) for loss, scale in self.losses)


@dataclass
class _Course:
    watched: list["weakref.ref[Tensor]"]
    first: _Point | None = None
    points: deque[_Point] = field(default_factory=lambda: deque(maxlen=_MOST_STEPS))


class Updates(loop.LoopListener):
    """Each optimizer's losses, beside a few entries of its weights."""

    needs = (Training, Accounts, Rates)

    def __init__(self, training: Training, accounts: Accounts, rates: Rates) -> None:
        self._training, self._accounts, self._rates = training, accounts, rates
        self._courses: weakref.WeakKeyDictionary[KnownOptimizer, _Course] = weakref.WeakKeyDictionary()
        self._found: FindingRecord | None = None

    def before_update(self, step: loop.RunningStep) -> None:
        known = self._training.of(step.optimizer)
        if step.skipped or step.in_backward or not known.is_ours:
            return
        losses = [(c.loss, c.scale) for c in self._accounts.pending(known) if c.loss is not None]
        if not losses:
            return
        with _torch.unseen():
            self._add_point(known, losses, lambda: _trained(known))

    def before_pass(self, backward: _torch.RunningPass) -> None:
        training = self._training
        if self._accounts.ever_updated and backward.accumulates and not training.optimizers:
            with _torch.unseen():
                if (loss := backward.loss()) is not None:
                    self._add_point(training.by_hand, [(training.meter.fetch(loss), None)], self._trained_by_hand)

    def _trained_by_hand(self) -> list[Tensor]:
        return list(filter(_is_readable, self._accounts.updated_by_hand()))

    def _add_point(self, known: KnownOptimizer, losses: _Losses, trained: Callable[[], list[Tensor]]) -> None:
        if known not in self._courses:
            readable = trained()
            chosen = spread([p for p in readable if p.dim() > 1] or readable, _WEIGHTS)
            self._courses[known] = _Course(list(map(weakref.ref, chosen)))
        course, meter = self._courses[known], self._training.meter
        weights = [meter.fetch(_some_entries(w)) for reference in course.watched if (w := reference()) is not None]
        course.points.append(_Point(self._training.step_number(), self._rates.of(known), losses, weights))
        course.first = course.first or course.points[0]

    def diverging(self, earlier: Earlier) -> Iterator[FindingRecord]:
        died = [finding for finding in earlier.problems("dead") if finding.backward]  # not in the first pass
        for known, course in list(self._courses.items()):
            points = list(course.points)
            # An attack moves its input by hand, and means to raise the loss.
            if known is self._training.by_hand and all(point.loss < 1e6 * points[0].loss for point in points):
                continue
            if course.first is not None and len(points) > 1 and self._found is None:
                self._found = _blow_up(known, course.first, points)
            if self._found is None and not died and points[:1] == [course.first]:
                self._found = _thrown_off(known, points)
            if died and self._found is None and (found := _units_killed(known, points, died[0])):
                yield found
                return
        yield from filter(None, [self._found])


def _update_sizes(points: list[_Point], pick: Callable[[list[float]], float] = max) -> list[float]:
    """Of each step but the last: the largest change of a weight, over that weight's size."""
    sizes = []
    with numpy.errstate(all="ignore"):
        for before, after in itertools.pairwise(points):
            pairs = [(old.values, new.values) for old, new in zip(before.weights, after.weights, strict=False)]
            pairs = [(old, new) for old, new in pairs if old.shape == new.shape and old.any()]
            changes = [float(numpy.linalg.norm(new - old) / numpy.linalg.norm(old)) for old, new in pairs]
            sizes.append(pick([change for change in changes if change == change] or [0.0]))
    return sizes


def _blow_up(known: KnownOptimizer, start: _Point, points: list[_Point]) -> FindingRecord | None:
    """The loss has left its starting size far behind, over several large updates, and has not come back."""
    first = start.loss
    losses = list(itertools.takewhile(math.isfinite, (point.loss for point in points)))
    is_lost = len(losses) < len(points)
    if not 0 < first < math.inf or len(losses) < 2 or max(losses) < 20 * first:
        return None
    has_come_back = not is_lost and statistics.median(losses[-5:]) < 5 * first
    high = next(place for place, loss in enumerate(losses) if loss >= 20 * first)
    if has_come_back or not high or not (is_lost or len(losses) - high >= 3):
        return None
    updates = _update_sizes(points[: len(losses)])
    before = slice(max(0, high - _CALM_STEPS), high)
    largest = max(updates[before])
    was_calm = (high >= _CALM_STEPS or points[0] is not start) and updates[high - 1] <= 3 * statistics.median(
        updates[before]
    )
    if was_calm and losses[high] > 20 * max(losses[before]):
        return None  # no update did that, but a bad batch, which `spike` names
    is_gradual = losses[high] < 10 * max(losses[:high])
    if largest < _LARGE_UPDATE and not (is_gradual and max(losses) > 1e3 * first and max(updates) > _LARGE_UPDATE):
        return None  # a bad batch, or a loss that grows by design while the weights hardly move
    if not is_lost and max(losses) < 1e3 * first and largest < 3 * _LARGE_UPDATE:
        return None
    peak = max(range(len(losses)), key=losses.__getitem__)
    ending = ", and then is not finite" if is_lost else ""
    steps = peak if points[0] is start else (points[peak].step or 0) - (start.step or 0)
    cause = (
        f"The updates are too large, so the run diverges. {_one_step(points[high - 1])} "
        f"changes a weight by {number(max(updates))} times its own size, and the loss grows from "
        f"{number(first)} to {number(losses[peak])} in {count(steps, 'step')}{ending}."
    )
    return _too_fast(known, cause, points[high].step)


def _thrown_off(known: KnownOptimizer, points: list[_Point]) -> FindingRecord | None:
    """The first updates replace the weights outright, the loss leaps, and it never gets below its start."""
    losses = [point.loss for point in points]
    if len(losses) < _TIME_TO_RECOVER or not all(map(math.isfinite, losses)) or losses[0] <= 0:
        return None
    first, peak, now = losses[0], max(losses[:8]), statistics.median(losses[-8:])
    update = max(_update_sizes(points[:4], statistics.median))
    if update < 1 or peak < 3 * first or now < 0.9 * first:
        return None
    cause = (
        f"The updates are too large. {_one_step(points[0])} changes the weights "
        f"by {number(update)} times their own size. The loss leaps from {number(first)} to {number(peak)}, and after "
        f"{len(losses):,} steps it is still {number(now)}."
    )
    return _too_fast(known, cause, points[0].step)


def _units_killed(known: KnownOptimizer, points: list[_Point], dead: FindingRecord) -> FindingRecord | None:
    largest = max(_update_sizes(points), default=0.0)
    if largest < 3 * _LARGE_UPDATE or (dead.step is not None and dead.step == points[0].step):
        return None
    cause = (
        f"The updates are too large, and have killed units. {_one_step(points[0])} "
        f"changes a weight by {number(largest)} times its own size. {dead.cause}"
    )
    found = _too_fast(known, cause, dead.step)
    found.related += [("the units are at", dead.site)] if dead.site else []
    return found


def _one_step(point: _Point) -> str:
    return "One step" if point.rate is None else f"At a rate of {number(point.rate)}, one step"


def _too_fast(known: KnownOptimizer, cause: str, step: int | None) -> FindingRecord:
    mend = "Lower the learning rate, tenfold at a time. Check too that inputs and targets are of about unit size."
    return wording.finding(
        "diverging", "error", "", _places(known), cause, affects="every later step.", mend=mend, step=step
    )


@dataclass
class _Start:
    steps: int  # that the optimizer had taken
    rate: float
    entries: list[tuple["weakref.ref[Tensor]", Tensor, Tensor]]  # of each parameter, and which had a gradient


class Rounding(loop.LoopListener):
    """Whether entries that have a gradient move at all, over a few steps at a steady rate."""

    needs = (Training, Rates)
    _STEPS, _LEAST_STEPS = 8, 3

    def __init__(self, training: Training, rates: Rates) -> None:
        self._training, self._rates = training, rates
        self._starts: weakref.WeakKeyDictionary[KnownOptimizer, _Start | None] = weakref.WeakKeyDictionary()
        self._last_rates: weakref.WeakKeyDictionary[KnownOptimizer, float] = weakref.WeakKeyDictionary()
        self._found: FindingRecord | None = None
        self.cast_at: Site | None = None  # a trace tells the line that cast a parameter to half precision

    def before_update(self, step: loop.RunningStep) -> None:
        known = self._training.of(step.optimizer)
        rate, last_rate = self._rates.of(known), self._last_rates.get(known)
        # Others may keep what is rounded off, or round at random.
        if not rate or step.skipped or not known.is_ours or not known.kind.__module__.startswith("torch.optim"):
            return
        self._last_rates[known] = rate
        start = self._starts.get(known)
        if last_rate is not None and rate > last_rate and (start is not None or known not in self._starts):
            self._starts.pop(known, None)  # it is warming up
        elif known not in self._starts:
            self._starts[known] = self._start(known, rate)
        elif start is not None and known.steps - start.steps >= self._STEPS:
            self._found = self._found or self._judge(known, start)
            self._starts[known] = None

    def _start(self, known: KnownOptimizer, rate: float) -> _Start:
        with _torch.unseen():
            trained = [p for p in _trained(known) if p.grad is not None and _torch.is_ordinary(p.grad)]
            chosen = [p for p in trained if p.dtype in _torch.HALF] or spread(trained, 2 * _WEIGHTS)
            entries = [(weakref.ref(p), _some_entries(p).clone(), _some_entries(p.grad).ne(0)) for p in chosen]  # type: ignore[arg-type]
        return _Start(known.steps, rate, entries)

    def findings(self, earlier: Earlier) -> Iterator[FindingRecord]:
        if earlier.problems("scaling", "vanishing", "untrained"):  # they say why the updates are so small
            return
        found = self._found
        for known, start in list(self._starts.items()):
            if found is None and start is not None and known.steps - start.steps >= self._LEAST_STEPS:
                found = self._judge(known, start) if self._training.is_traced or self._training.has_ended else None
        yield from filter(None, [found])

    def _judge(self, known: KnownOptimizer, start: _Start) -> FindingRecord | None:
        stuck, still, asked = [], 0, 0
        with _torch.unseen():
            for reference, before, has_gradient in start.entries:
                parameter = reference()
                if parameter is None or (now := _some_entries(parameter)).shape != before.shape:
                    return None
                unmoved = (now.to(before) == before) & has_gradient
                own_still, own_asked = torch.stack([unmoved.sum(), has_gradient.sum()]).tolist()
                if own_asked >= 8 and own_still >= 0.95 * own_asked:
                    stuck.append(parameter)
                still, asked = still + own_still, asked + own_asked
        is_half = any(parameter.dtype in _torch.HALF for parameter in stuck)
        if not stuck or not (is_half or still == asked):  # one float32 layer that stands still has a tiny gradient
            return None
        names, dtype = self._training.names_of(stuck), stats.dtype_name(stuck[0].dtype)
        cause = (
            f"The updates are too small for {dtype}, and round away. In {known.steps - start.steps} steps at a rate of "
            f"{number(start.rate)}, {names[0]} did not move, nor did {percent(still / asked)} of all the entries "
            "that were looked at."
        )
        places = [("", self.cast_at), *_places(known)[::-1]] if is_half else _places(known)
        mend = (
            "Keep the weights in float32, and run the forward under torch.autocast." if is_half else "Raise the rate."
        )
        severity: Severity = "error" if still == asked else "warning"
        return wording.finding(
            "untrained", severity, names[0], places, cause, affects=wording.parameters(names), mend=mend
        )


class SpoiledWeights(loop.LoopListener):
    """Whether an optimizer's first steps make finite weights and gradients into weights that are not finite."""

    needs = (Training,)
    _STEPS = 2

    def __init__(self, training: Training) -> None:
        self._training = training
        self._sound: list[Tensor] = []
        self._found: FindingRecord | None = None

    def findings(self) -> Iterator[FindingRecord]:
        yield from filter(None, [self._found])

    def before_update(self, step: loop.RunningStep) -> None:
        known, self._sound = self._training.of(step.optimizer), []
        if self._training.is_traced and known.is_ours and known.steps < self._STEPS and self._found is None:
            with _torch.unseen():
                stepped = [p for p in known.live_parameters() if _is_readable(p) and p.grad is not None]
                # Only an eps that is 0, or rounds to it, does this at the start.
                if any(p.dtype is torch.float16 for p in stepped) or _has_tiny_eps(step):
                    self._sound = [p for p in stepped if not (_nonfinite(p) or _nonfinite(p.grad))]

    def after_step(self, step: loop.RunningStep) -> None:
        sound, self._sound = self._sound, []
        with _torch.unseen():
            spoiled = [parameter for parameter in sound if _nonfinite(parameter)]
        if not spoiled:
            return
        known, dtype = self._training.of(step.optimizer), spoiled[0].dtype
        names = self._training.names_of(spoiled)
        cause = (
            f"The step itself made weights NaN or inf: they and their gradients were finite before {known.name} ran."
        )
        mend = "Lower the learning rate, and keep the weights in float32."
        eps = step.optimizer.param_groups[0].get("eps")
        if isinstance(eps, int | float) and not torch.tensor(eps, dtype=dtype, device="cpu"):
            cause += f" Its eps of {number(eps)} is 0 in {stats.dtype_name(dtype)}, so it divides by zero."
            mend = (
                "Keep the weights in float32 and use torch.autocast, or pass an eps that the dtype holds, such as 1e-3."
            )
        affects, at = wording.parameters(names), self._training.step_number()
        self._found = wording.finding(
            "nonfinite", "error", names[0], _places(known), cause, affects=affects, mend=mend, step=at
        )


def _has_tiny_eps(step: loop.RunningStep) -> bool:
    epses = [group.get("eps") for group in step.optimizer.param_groups]
    return any(isinstance(eps, int | float) and eps < 1e-37 for eps in epses)


def _nonfinite(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(stats.of(tensor.detach()).nonfinite)
