"""Where the gradients of two traces first part."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gradtap._analysis import gradients
from gradtap._errors import listed
from gradtap._ops import kinds
from gradtap._records import Gradient, PassRecord, Side, Stats, TraceRecord, joint_norm

# Relative differences up to these are rounding, after it has built up over a deep network.
TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-3,
    "complex64": 1e-3,
    "float16": 2e-2,
    "bfloat16": 1e-1,
}
SIDES: tuple[Side, ...] = ("grad_output", "grad_input", "grad_params")
_NOT_COUNTED = kinds.RESHAPES | kinds.CASTS | {"gate", "checkpoint", "native_hook"}


@dataclass
class Pair:
    """One call on both sides. A difference is the norm of a - b over the larger norm."""

    address: str
    backward: int
    norms: tuple[float | None, float | None]  # of grad_output
    differences: dict[Side, float]


@dataclass
class Difference:
    first: str | None = None
    why: str = ""
    tolerance: float = 0.0
    pairs: list[Pair] = field(default_factory=list)  # in backward order
    only: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    step: int | None = None


def _distance(a: Gradient | None, b: Gradient | None) -> tuple[float, float]:
    """An estimate of the norm of a - b, and the larger of their norms."""
    if (a and a.unknown) or (b and b.unknown):
        return 0.0, 0.0
    x, y = a and a.stats, b and b.stats
    if not (a and b and x and y):
        size = x.norm if x else y.norm if y else 0.0
        return (size, size) if math.isfinite(size) else (1.0, 1.0)
    if x.nonfinite or y.nonfinite or x.numel != y.numel:
        return float((x.nonfinite, x.numel) != (y.nonfinite, y.numel)) * 1e300, 1e300
    projected = (
        math.dist(a.sketch, b.sketch) / math.sqrt(len(a.sketch)) if a.sketch and len(a.sketch) == len(b.sketch) else 0
    )
    return max(abs(x.norm - y.norm), projected), max(x.norm, y.norm)


def _in_order(record: TraceRecord, backward: PassRecord, call: int, side: Side) -> dict[str, Gradient | None]:
    found = {g.key: g for g in backward.gradients.get(call, ()) if g.side == side}
    entries = record.calls[call].entries(side)
    return {entry.key: found.get(entry.key) for entry in entries if entry.requires_grad and entry.same_as is None}


def _parameter_gradients(record: TraceRecord, backward: PassRecord) -> dict[str, Stats | None]:
    """What this pass gave each parameter, or None if that is not known. `params` also has what `.grad` held before."""
    totals = {record.values[v].name: stats for v, stats in backward.totals.items() if record.values[v].parameter}
    return {name: totals.get(name) for name in backward.params}


def _parameter_distances(
    names: list[str], ours: dict[str, Stats | None], theirs: dict[str, Stats | None]
) -> dict[str, tuple[float, float]]:
    """As `_distance`, by name. Names that one side lacks may be a refactoring's, so they are judged together."""
    found = {}
    for name in names:
        if (x := ours.get(name)) and (y := theirs.get(name)):
            distance, size = _distance(Gradient("grad_params", name, 0, x), Gradient("grad_params", name, 0, y))
            shift = abs(x.mean - y.mean) * math.sqrt(x.numel)
            found[name] = (max(distance, shift) if math.isfinite(shift) else distance, size)
    if lone := [name for name in names if (name in ours) != (name in theirs)]:
        a, b = (joint_norm(stats for name in lone if (stats := side.get(name))) for side in (ours, theirs))
        if math.isfinite(a + b):
            found.update(dict.fromkeys(lone, (abs(a - b) / math.sqrt(len(lone)), max(a, b) / math.sqrt(len(lone)))))
    return found


class _Comparison:
    def __init__(self, a: TraceRecord, b: TraceRecord) -> None:
        self._a, self._b = a, b
        self._addresses = a.addresses()
        ours, theirs = (
            {
                (call.kind == "tap", address): i
                for i, (call, address) in enumerate(zip(r.calls, r.addresses(), strict=True))
                if call.selected
            }
            for r in (a, b)
        )
        self._partner = {index: theirs[key] for key, index in ours.items() if key in theirs}
        dtypes = {stats.dtype for r in (a, b) for backward in r.passes for stats in backward.totals.values()}
        self.result = Difference(tolerance=max((TOLERANCES.get(dtype, 0.3) for dtype in dtypes), default=0.0))
        self.result.only = (
            [key[1] for key in ours if key not in theirs],
            [key[1] for key in theirs if key not in ours],
        )

    def _difference(self, passes: tuple[PassRecord, PassRecord], call: int, side: Side) -> float:
        side = "tap" if self._a.calls[call].kind == "tap" and side == "grad_output" else side
        ours, theirs = (
            _in_order(self._a, passes[0], call, side),
            _in_order(self._b, passes[1], self._partner[call], side),
        )
        if len(ours) == len(theirs) and ours.keys() != theirs.keys():  # a refactoring may rename an argument
            theirs = dict(zip(ours, theirs.values(), strict=True))
        keys = ours.keys() | theirs.keys() if side == "grad_params" else ours.keys() & theirs.keys()
        distances = [_distance(ours.get(key), theirs.get(key)) for key in keys]
        # A gradient that cancels to rounding noise, as a bias's before a batch norm does, is judged by its source.
        floor = 1e-2 * self.result.tolerance * (gradients.norm(passes[0], call, "grad_output") or 0)
        distance, size = math.hypot(*(d for d, _ in distances)), math.hypot(*(s for _, s in distances))
        return distance / size if size and not distance <= floor < math.inf else 0.0

    def _events(self) -> list[tuple[int, bool]]:
        """Each call as the gradient enters it (False) and leaves it (True), in backward order."""
        children = defaultdict(list)
        for index, call in enumerate(self._a.calls):
            children[call.parent].append(index)
        events, pending = [], [(index, False) for index in children[None]]
        while pending:
            index, leaving = pending.pop()
            events.append((index, leaving))
            if not leaving:
                pending += [(index, True), *((child, False) for child in children[index])]
        return [event for event in events if event[0] in self._partner]

    def run(self) -> Difference:
        result, events = self.result, self._events()
        for number, passes in enumerate(zip(self._a.passes, self._b.passes, strict=False)):
            pairs = {}
            for call, leaving in events:
                if leaving and (call in passes[0].gradients or self._partner[call] in passes[1].gradients):
                    side: Side = "tap" if self._a.calls[call].kind == "tap" else "grad_output"
                    norms = (
                        gradients.norm(passes[0], call, side),
                        gradients.norm(passes[1], self._partner[call], side),
                    )
                    differences = {side: self._difference(passes, call, side) for side in SIDES}
                    pairs[call] = Pair(self._addresses[call], number, norms, differences)
            result.pairs += pairs.values()
            if result.first is None:
                self._find_first([event for event in events if event[0] in pairs], pairs, passes)
            if result.first is None:
                self._blame_parameters(pairs, passes)
        if len(self._a.passes) != len(self._b.passes):
            result.why += f" One has {len(self._a.passes)} backward passes and the other {len(self._b.passes)}."
        return result

    def _find_first(
        self, events: list[tuple[int, bool]], pairs: dict[int, Pair], passes: tuple[PassRecord, PassRecord]
    ) -> None:
        result = self.result
        for call, leaving in events:
            differences = pairs[call].differences
            if leaving and max(differences["grad_input"], differences["grad_params"]) > result.tolerance:
                result.first, result.why = (
                    pairs[call].address,
                    "It receives the same gradient on both sides, and sends back another.",
                )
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
                    self._blame_forward(pairs, passes)
                return

    def _blame_parameters(self, pairs: dict[int, Pair], passes: tuple[PassRecord, PassRecord]) -> None:
        """No call's share shows a native hook on a parameter, or a parameter of a module that is never called."""
        result = self.result
        ours, theirs = _parameter_gradients(self._a, passes[0]), _parameter_gradients(self._b, passes[1])
        calls: dict[str, int] = {}  # each module's first call in backward order
        ran = {call.name for call in self._b.calls if call.kind == "module"}
        for call in (*pairs, *reversed(range(len(self._a.calls)))):
            if self._a.calls[call].kind == "module" and self._a.calls[call].name in ran:
                calls.setdefault(self._a.calls[call].name, call)
        groups: dict[int | None, list[str]] = {call: [] for call in calls.values()}
        for name in {**ours, **theirs}:
            owner = name.rpartition(".")[0]
            while owner and owner not in calls:
                owner = owner.rpartition(".")[0]
            if owner in calls or (name in ours and name in theirs):
                groups.setdefault(calls.get(owner), []).append(name)
        largest = max((stats.norm for stats in ours.values() if stats and not stats.nonfinite), default=0.0)
        for blamed, names in groups.items():
            distances = _parameter_distances(names, ours, theirs)
            source = None if blamed is None else gradients.norm(passes[0], blamed, "grad_output")
            floor = 1e-2 * result.tolerance * (source or largest)
            distance = math.hypot(*(d for d, _ in distances.values()))
            size = math.hypot(*(s for _, s in distances.values()))
            if distance > result.tolerance * size and not distance <= floor < math.inf:
                differing = [name for name, (d, s) in distances.items() if d > result.tolerance * s]
                result.first = differing[0] if blamed is None else self._addresses[blamed]
                result.why = f"The calls pass on the same gradients, but another one reaches {listed(differing)}."
                if blamed in pairs:
                    pairs[blamed].differences["grad_params"] = distance / size
                return

    def _blame_forward(self, pairs: dict[int, Pair], passes: tuple[PassRecord, PassRecord]) -> None:
        """The gradients differ from the start, so the numbers can't single a call out. Its ops may."""
        ours, theirs = _own_ops(self._a, passes[0]), _own_ops(self._b, passes[1])
        result = self.result
        result.why = (
            "The gradient that the loss sends back differs already, so the loss or the forward's values differ."
        )
        for call, pair in pairs.items():
            a, b = ours[call], theirs[self._partner[call]]
            if a != b:
                only = [", ".join(sorted(extra)) or "nothing" for extra in (a - b, b - a)]
                result.first = pair.address
                result.why += f" This is the first call that runs other ops: {only[0]} against {only[1]}."
                return
        result.first = next(
            pair.address for pair in pairs.values() if max(pair.differences.values()) > result.tolerance
        )


def _own_ops(record: TraceRecord, backward: PassRecord) -> dict[int | None, Counter[str]]:
    found: dict[int | None, Counter[str]] = defaultdict(Counter)
    for op in (record.ops[step.op] for step in backward.steps):
        if op.kind not in _NOT_COUNTED:
            found[op.call][op.kind] += 1
    return found


def compare_traces(a: TraceRecord, b: TraceRecord) -> Difference:
    return _Comparison(a, b).run()
