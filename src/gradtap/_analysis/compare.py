"""Where the gradients of two traces first part."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradtap._analysis import gradients
from gradtap._analysis.compare_forward import Forwards, boundaries
from gradtap._errors import listed
from gradtap._records import Gradient, PassRecord, Side, Stats, TraceRecord, joint_norm
from gradtap._words import count, title

# Relative differences up to these are rounding, after it has built up over a deep network.
TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-3,
    "complex64": 1e-3,
    "float16": 2e-2,
    "bfloat16": 1e-1,
}
_ROUNDING = {"float16": 0.25, "bfloat16": 0.25}  # of the tolerance: what a few ops in a row can give; else 0.01
_COARSEST_TOLERANCE = 0.3  # for other dtypes, such as float8
_HUGE = 1e300  # the size given to a gradient with a NaN or inf, so that it outweighs the others
SIDES: tuple[Side, ...] = ("grad_output", "grad_input", "grad_params")


@dataclass
class Pair:
    """One call on both sides. A difference is the norm of a - b over the larger norm."""

    address: str
    backward: int
    norms: tuple[float | None, float | None]  # of grad_output
    differences: dict[Side, float]
    forward: float | None = None  # of its outputs, if that is known
    is_tap: bool = False  # a tap may have a module's name


@dataclass
class Difference:
    first: str | None = None
    why: str = ""
    tolerance: float = 0.0
    pairs: list[Pair] = field(default_factory=list)  # in backward order
    only: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    step: int | None = None
    optimizer: int | None = None  # that took the step
    is_placed: bool = True  # False if `first` is "" only because no call can be named
    coverage: str = ""  # how much of the two sides was compared
    first_is_tap: bool = False
    first_kind: str = ""  # of two runs: the kind of row that differs there
    is_partial: bool = False  # one side has calls, passes or steps that the other lacks
    beyond: str = ""  # a NaN or inf in what only one side has

    def at_first(self) -> list[Pair]:
        """The pairs of the call in which the sides first part, one for each pass."""
        return [pair for pair in self.pairs if (pair.address, pair.is_tap) == (self.first, self.first_is_tap)]


def tolerance_of(dtype: str) -> float:
    return TOLERANCES.get(dtype, _COARSEST_TOLERANCE)


class _Gap(NamedTuple):
    """How far apart two gradients are."""

    distance: float  # an estimate of the norm of a - b
    size: float  # the larger of their norms


class _Event(NamedTuple):
    call: int
    leaving: bool  # the gradient leaves the call; else it enters


def _joint_gap(gaps: Iterable[_Gap]) -> _Gap:
    gaps = list(gaps)
    return _Gap(math.hypot(*(gap.distance for gap in gaps)), math.hypot(*(gap.size for gap in gaps)))


def _gap(a: Gradient | None, b: Gradient | None) -> _Gap:
    if (a and a.unknown) or (b and b.unknown):
        return _Gap(0.0, 0.0)
    if not (a and a.stats and b and b.stats):  # a missing gradient counts as zero
        norm = next((side.stats.norm for side in (a, b) if side and side.stats), 0.0)
        if not math.isfinite(norm):
            norm = 1.0
        return _Gap(norm, norm)
    ours, theirs = a.stats, b.stats
    if (ours.nonfinite, ours.numel) != (theirs.nonfinite, theirs.numel):
        return _Gap(_HUGE, _HUGE)
    if ours.nonfinite:
        return _Gap(0.0, _HUGE)
    projected = 0.0
    if a.sketch and len(a.sketch) == len(b.sketch):
        projected = math.dist(a.sketch, b.sketch) / math.sqrt(len(a.sketch))
    return _Gap(max(abs(ours.norm - theirs.norm), projected), max(ours.norm, theirs.norm))


def _in_order(record: TraceRecord, backward: PassRecord, call: int, side: Side) -> dict[str, Gradient | None]:
    found = {g.key: g for g in backward.gradients.get(call, ()) if g.side == side}
    entries = record.calls[call].entries(side)
    return {entry.key: found.get(entry.key) for entry in entries if entry.requires_grad and entry.same_as is None}


def _parameter_gradients(record: TraceRecord, backward: PassRecord) -> dict[str, Stats | None]:
    """What this pass gave each parameter, or None if that is not known. `params` also has what `.grad` held before."""
    totals = gradients.own_shares(record, backward)
    return {name: totals.get(name) for name in backward.params}


def _parameter_gaps(
    names: list[str], ours: dict[str, Stats | None], theirs: dict[str, Stats | None]
) -> dict[str, _Gap]:
    """By name. Names that one side lacks may have been renamed in a refactoring, so they are judged together."""
    found = {}
    for name in names:
        if (a := ours.get(name)) and (b := theirs.get(name)):
            distance, size = _gap(Gradient("grad_params", name, 0, a), Gradient("grad_params", name, 0, b))
            shift = abs(a.mean - b.mean) * math.sqrt(a.numel)
            if math.isfinite(shift):
                distance = max(distance, shift)
            found[name] = _Gap(distance, size)
    if lone := [name for name in names if (name in ours) != (name in theirs)]:
        norm_a, norm_b = (joint_norm(filter(None, map(side.get, lone))) for side in (ours, theirs))
        if math.isfinite(norm_a + norm_b):
            root = math.sqrt(len(lone))
            found.update(dict.fromkeys(lone, _Gap(abs(norm_a - norm_b) / root, max(norm_a, norm_b) / root)))
    return found


def _selected(record: TraceRecord) -> dict[tuple[bool, str], int]:
    """The selected calls, by whether each is a tap and by its address."""
    addresses = record.addresses()
    return {(call.kind == "tap", addresses[index]): index for index, call in enumerate(record.calls) if call.selected}


class _Comparison:
    def __init__(self, a: TraceRecord, b: TraceRecord) -> None:
        self._a, self._b = a, b
        self._addresses = a.addresses()
        ours, theirs = _selected(a), _selected(b)
        self._partner = {index: theirs[key] for key, index in ours.items() if key in theirs}
        dtypes = {stats.dtype for backward in a.passes + b.passes for stats in backward.totals.values()}
        self.result = Difference(tolerance=max(map(tolerance_of, dtypes), default=0.0))
        self.result.only = (
            [address for is_tap, address in ours if (is_tap, address) not in theirs],
            [address for is_tap, address in theirs if (is_tap, address) not in ours],
        )
        self._totals = (len(ours), len(theirs))
        coarsest = max(dtypes, key=tolerance_of, default="")
        rounding = self.result.tolerance * _ROUNDING.get(coarsest, 0.01)
        self._forwards = Forwards(a, b, self._partner, rounding, self.result.tolerance)

    def _is_noise(self, distance: float, source: float) -> bool:
        """A gradient can cancel to rounding noise, as a bias's does before a batch norm. Judge it by its source."""
        floor = 1e-2 * self.result.tolerance * source
        return math.isfinite(floor) and distance <= floor

    def _difference(self, passes: tuple[PassRecord, PassRecord], call: int, side: Side) -> float:
        if side == "grad_output":
            side = gradients.output_side(self._a, call)
        ours = _in_order(self._a, passes[0], call, side)
        theirs = _in_order(self._b, passes[1], self._partner[call], side)
        if len(ours) == len(theirs) and ours.keys() != theirs.keys():  # a refactoring may rename an argument
            theirs = dict(zip(ours, theirs.values(), strict=True))
        keys = ours.keys() | theirs.keys() if side == "grad_params" else ours.keys() & theirs.keys()
        distance, size = _joint_gap(_gap(ours.get(key), theirs.get(key)) for key in keys)
        if not size or self._is_noise(distance, gradients.norm(passes[0], call, "grad_output") or 0):
            return 0.0
        return distance / size

    def _events(self) -> list[_Event]:
        """The gradient's entering and leaving of each paired call, in backward order."""
        events = [_Event(call, not leaving) for call, leaving in boundaries(self._a) if call in self._partner]
        return events[::-1]

    def run(self) -> Difference:
        result, events = self.result, self._events()
        for position, passes in enumerate(zip(self._a.passes, self._b.passes, strict=False)):
            pairs = {}
            for call, leaving in events:
                if leaving and (call in passes[0].gradients or self._partner[call] in passes[1].gradients):
                    side = gradients.output_side(self._a, call)
                    norms = (
                        gradients.norm(passes[0], call, side),
                        gradients.norm(passes[1], self._partner[call], side),
                    )
                    differences = {side: self._difference(passes, call, side) for side in SIDES}
                    forward = self._forwards.at_output(call)
                    pairs[call] = Pair(self._addresses[call], position, norms, differences, forward, side == "tap")
            result.pairs += pairs.values()
            if result.first is None:
                self._find_first([event for event in events if event.call in pairs], pairs, passes)
            if result.first is None:
                self._blame_parameters(pairs, passes)
        self._weigh_the_forward()
        result.coverage = self._coverage()
        result.is_partial = any(result.only) or len(self._a.passes) != len(self._b.passes)
        result.beyond = self._trouble_in_further_passes()
        return result

    def _trouble_in_further_passes(self) -> str:
        common = min(len(self._a.passes), len(self._b.passes))
        for side, record in zip("AB", (self._a, self._b), strict=True):
            for position, backward in enumerate(record.passes[common:], common):
                if backward.error:
                    return f"Backward {position}, which only {side} has, raised."
                if any(stats.nonfinite for stats in backward.totals.values()):
                    return f"Backward {position}, which only {side} has, gives NaN or inf."
        return ""

    def _weigh_the_forward(self) -> None:
        """Once a forward value differs, so do the gradients of calls that are the same on both sides."""
        result, forwards = self.result, self._forwards
        parting = forwards.parting()
        if result.first is None:
            if parting is not None:
                result.why = f" The forward's values differ in {title(parting.address)}, though. {parting.why}"
            return
        found = (max(pair.differences.values()) for pair in result.at_first())
        is_too_small = result.is_placed and forwards.largest < min(result.tolerance, 0.01 * max(found, default=0))
        if parting is not None and not is_too_small:
            (result.first, result.why, result.first_is_tap), result.is_placed = parting, True
        elif forwards.largest > result.tolerance:
            result.first, result.is_placed = "", False
            result.why = (
                "The forward's values drift apart, with no jump at any one call. That may be rounding that builds up."
            )

    def _coverage(self) -> str:
        a, b = self._a, self._b
        paired = len({(pair.address, pair.is_tap) for pair in self.result.pairs})
        calls = f"{paired:,} of {count(self._totals[0], 'call')}"
        if self._totals[0] != self._totals[1]:
            calls = f"{paired:,} of A's {count(self._totals[0], 'call')} and B's {self._totals[1]:,}"
        names = [{name for backward in record.passes for name in backward.params} for record in (a, b)]
        shares = [
            {name for backward in record.passes[: len(other.passes)] for name in gradients.own_shares(record, backward)}
            for record, other in ((a, b), (b, a))
        ]
        parameters = f"{len(shares[0] & shares[1]):,} of {count(len(names[0] | names[1]), 'parameter')} with a gradient"
        passes = count(min(len(a.passes), len(b.passes)), "backward pass")
        text = f"Compared {calls}, and {parameters}, in {passes}."
        if len(a.passes) != len(b.passes):
            text += f" A has {count(len(a.passes), 'pass')} and B has {len(b.passes):,}."
        return text

    def _find_first(self, events: list[_Event], pairs: dict[int, Pair], passes: tuple[PassRecord, PassRecord]) -> None:
        result = self.result
        for call, leaving in events:
            differences = pairs[call].differences
            if leaving and max(differences["grad_input"], differences["grad_params"]) > result.tolerance:
                result.first = pairs[call].address
                result.why = "It receives the same gradient on both sides, and sends back another."
                return
            if not leaving and differences["grad_output"] > result.tolerance:
                parent = self._a.calls[call].parent
                while parent is not None and parent not in pairs:
                    parent = self._a.calls[parent].parent
                if parent is not None:
                    result.first = pairs[parent].address
                    result.why = (
                        f"Its own code, after {pairs[call].address!r} in the forward, sends back another gradient."
                    )
                else:
                    self._blame_outside(pairs)
                return

    def _parameters_by_call(
        self, ours: Collection[str], theirs: Collection[str], pairs: dict[int, Pair]
    ) -> dict[int | None, list[str]]:
        """Both sides' parameters, under the nearest module around them that ran on both, or else under None."""
        calls: dict[str, int] = {}  # each module's first call in backward order
        ran = {call.name for call in self._b.calls if call.kind == "module"}
        for call in (*pairs, *reversed(range(len(self._a.calls)))):
            if self._a.calls[call].kind == "module" and self._a.calls[call].name in ran:
                calls.setdefault(self._a.calls[call].name, call)
        groups: dict[int | None, list[str]] = {call: [] for call in calls.values()}
        for name in dict.fromkeys([*ours, *theirs]):
            owner = name.rpartition(".")[0]
            while owner and owner not in calls:
                owner = owner.rpartition(".")[0]
            if owner in calls or (name in ours and name in theirs):
                groups.setdefault(calls.get(owner), []).append(name)
        return groups

    def _blame_parameters(self, pairs: dict[int, Pair], passes: tuple[PassRecord, PassRecord]) -> None:
        """Compare whole parameter gradients: calls show no hook on a parameter, and no module that is not called."""
        result = self.result
        ours, theirs = _parameter_gradients(self._a, passes[0]), _parameter_gradients(self._b, passes[1])
        largest = max((stats.norm for stats in ours.values() if stats and not stats.nonfinite), default=0.0)
        for blamed, names in self._parameters_by_call(ours, theirs, pairs).items():
            gaps = _parameter_gaps(names, ours, theirs)
            source = None if blamed is None else gradients.norm(passes[0], blamed, "grad_output")
            distance, size = _joint_gap(gaps.values())
            if distance > result.tolerance * size and not self._is_noise(distance, source or largest):
                differing = [name for name, gap in gaps.items() if gap.distance > result.tolerance * gap.size]
                result.first = differing[0] if blamed is None else self._addresses[blamed]
                result.why = f"The calls pass on the same gradients, but another one reaches {listed(differing)}."
                if blamed in pairs:
                    pairs[blamed].differences["grad_params"] = distance / size
                return

    def _blame_outside(self, pairs: dict[int, Pair]) -> None:
        """The gradient differs before it reaches any call that both sides have."""
        result = self.result
        result.first, result.is_placed = "", False
        if self._forwards.is_known:
            result.why = (
                "The calls' forward values agree, but the gradient that comes to them does not. So the loss, its "
                "targets, or other code outside these calls differs."
            )
            return
        result.why = (
            "The gradient that the loss sends back differs already, so the loss or the forward's values differ. A "
            "trace saved by an older gradtap has no forward values to tell where: trace both sides again."
        )
        for call in sorted(pairs):
            if other_ops := self._forwards.other_ops(call):
                result.first, result.is_placed = pairs[call].address, True
                result.why = f"The gradient that the loss sends back differs already. {other_ops}"
                return


def compare_traces(a: TraceRecord, b: TraceRecord) -> Difference:
    return _Comparison(a, b).run()
