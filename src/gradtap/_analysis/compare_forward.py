"""Where the forwards of two traces first part.

Rounding builds up little by little from call to call. A change shows as a jump.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gradtap._errors import listed
from gradtap._ops import kinds
from gradtap._records import Fingerprint, ForwardRecord, TraceRecord

_JUMP, _CLEAR_JUMP = 10, 100  # times the largest difference so far
_NOT_COUNTED = kinds.RESHAPES | kinds.CASTS | {"gate", "checkpoint", "native_hook", "derived"}
_RANDOM = kinds.DROPOUTS | kinds.SAMPLERS | {"gumbel_softmax", "rrelu"}


class Boundary(NamedTuple):
    """The forward's entering or leaving of a call."""

    call: int
    leaving: bool


class Parting(NamedTuple):
    address: str
    why: str
    is_tap: bool = False


def boundaries(record: TraceRecord) -> Iterator[Boundary]:
    """In forward order. Read from the end, that is the order in which the gradient leaves and enters the calls."""
    running: list[int] = []
    for index, call in enumerate(record.calls):
        while running and running[-1] != call.parent:
            yield Boundary(running.pop(), leaving=True)
        running.append(index)
        yield Boundary(index, leaving=False)
    while running:
        yield Boundary(running.pop(), leaving=True)


def _apart(a: Fingerprint, b: Fingerprint) -> float:
    """An estimate of the norm of a - b, over the larger norm."""
    if math.prod(a.shape) != math.prod(b.shape) or math.isfinite(a.norm) != math.isfinite(b.norm):
        return 1.0
    if not all(map(math.isfinite, (a.norm, *a.sketch, *b.sketch))) or len(a.sketch) != len(b.sketch):
        return 0.0  # as for a mask of -inf
    distance = max(abs(a.norm - b.norm), math.dist(a.sketch, b.sketch) / math.sqrt(len(a.sketch) or 1))
    relative = distance / (max(a.norm, b.norm) or 1)
    if a.is_exact and b.is_exact:  # one other token among many is no rounding
        return float(relative > 1e-6)
    return relative


def _gaps(ours: dict[str, Fingerprint], theirs: dict[str, Fingerprint]) -> dict[str, float]:
    if len(ours) == len(theirs) == 1:  # a refactoring may rename an argument
        theirs = dict(zip(ours, theirs.values(), strict=True))
    return {key: _apart(ours[key], theirs[key]) for key in ours if key in theirs}


def _own_ops(record: TraceRecord) -> dict[int | None, Counter[str]]:
    found: dict[int | None, Counter[str]] = defaultdict(Counter)
    for op in {step.op for backward in record.passes for step in backward.steps}:
        if record.ops[op].kind not in _NOT_COUNTED:
            found[record.ops[op].call][record.ops[op].kind] += 1
    return found


class Forwards:
    def __init__(self, a: TraceRecord, b: TraceRecord, partner: dict[int, int], rounding: float, tolerance: float):
        """Relative differences up to `rounding` mean nothing, and those over `tolerance` are never rounding alone."""
        self._records, self._partner, self._rounding, self._tolerance = (a, b), partner, rounding, tolerance
        self._addresses = (a.addresses(), b.addresses())
        self._ops = (_own_ops(a), _own_ops(b))
        self._gaps: dict[Boundary, float] = {}  # in forward order
        for boundary in boundaries(a):
            if boundary.call in partner and (pair := self._pair(boundary.call)):
                ours, theirs = (side.outputs if boundary.leaving else side.inputs for side in pair)
                if gaps := _gaps(ours, theirs):
                    self._gaps[boundary] = max(gaps.values())
        self.is_known = bool(self._gaps)
        self.largest = max(self._gaps.values(), default=0.0)

    def _pair(self, call: int) -> tuple[ForwardRecord, ForwardRecord] | None:
        ours, theirs = self._records[0].calls[call].forward, self._records[1].calls[self._partner[call]].forward
        return (ours, theirs) if ours and theirs else None

    def at_output(self, call: int) -> float | None:
        return self._gaps.get(Boundary(call, leaving=True))

    def _jump(self) -> Boundary | None:
        so_far, doubtful = 0.0, None
        for boundary, gap in self._gaps.items():
            if gap > self._rounding and gap > _JUMP * so_far:
                if gap > self._tolerance or gap > _CLEAR_JUMP * so_far:
                    return boundary
                doubtful = doubtful or boundary
            so_far = max(so_far, gap)
        return doubtful

    def parting(self) -> Parting | None:
        jump = self._jump()
        if jump is None:
            return None
        address, is_tap = self._addresses[0][jump.call], self._records[0].calls[jump.call].kind == "tap"
        if lone := self._lone_call_before(jump):
            return lone
        if jump.leaving:
            return Parting(address, f"Its output is the first value that differs. {self._cause(jump.call)}", is_tap)
        parent = self._records[0].calls[jump.call].parent
        while parent is not None and parent not in self._partner:
            parent = self._records[0].calls[parent].parent
        if parent is not None:
            why = f"Its own code, before it calls {address!r}, gives the first value that differs."
            return Parting(self._addresses[0][parent], f"{why} {self._cause(parent)}")
        why = "Its input differs already, so the cause is the batch, the seed, or code before it that was not traced."
        return Parting(address, why, is_tap)

    def _lone_call_before(self, jump: Boundary) -> Parting | None:
        """A call that only one side has, which changes its input, and ran since the last value that agreed."""
        agreed = list(self._gaps)[: list(self._gaps).index(jump)]
        for side, record in enumerate(self._records):
            own = {ours: (ours, theirs)[side] for ours, theirs in self._partner.items()}
            order, paired = list(boundaries(record)), set(own.values())
            start, end = (order.index(Boundary(own[at.call], at.leaving)) for at in ((agreed or [jump])[-1], jump))
            for call, _ in order[start if agreed else 0 : end]:
                forward = record.calls[call].forward
                if call not in paired and forward and not record.calls[call].passthrough:
                    why = f"Only {'AB'[side]} has this call, and the values first differ after it."
                    return Parting(self._addresses[side][call], why, record.calls[call].kind == "tap")
        return None

    def other_ops(self, call: int) -> str:
        ours, theirs = self._ops[0][call], self._ops[1][self._partner[call]]
        if ours == theirs:
            return ""
        only = [", ".join(sorted(extra)) or "nothing" for extra in (ours - theirs, theirs - ours)]
        return f"It runs other ops: {only[0]} against {only[1]}."

    def _cause(self, call: int) -> str:
        """What is known to differ in the call itself."""
        causes = []
        ours, theirs = self._records[0].calls[call], self._records[1].calls[self._partner[call]]
        if ours.type != theirs.type:
            causes.append(f"It is {ours.type} in A and {theirs.type} in B.")
        elif pair := self._pair(call):
            for name in sorted(pair[0].settings.keys() & pair[1].settings.keys()):
                if pair[0].settings[name] != pair[1].settings[name]:
                    causes.append(f"Its {name} is {pair[0].settings[name]} in A and {pair[1].settings[name]} in B.")
            gaps = _gaps(pair[0].state, pair[1].state)
            if changed := [name for name, gap in gaps.items() if gap > self._rounding]:
                causes.append(f"It has other values in {listed(changed, quote=False)}.")
        causes.append(self.other_ops(call))
        if any(causes):
            return " ".join(causes).strip()
        if self._ops[0][call].keys() & _RANDOM:
            return "It draws random numbers: give both sides the same seed."
        return "It runs the same ops, so look at its constants, and at the weights and random numbers that it uses."
