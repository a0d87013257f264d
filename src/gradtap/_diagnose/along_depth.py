"""`vanishing`, `exploding` and `dead`: the checks on the gradient's size along the depth, in a trace or a run."""

import math
from collections.abc import Iterable

import numpy

from gradtap._analysis.depth import EXPLODING, VANISHING, Account, Depth, Depths, Firing, Trend
from gradtap._analysis.op_depth import WEIGHTED, OpDepth, PassDepths, Point
from gradtap._diagnose.evidence import Earlier
from gradtap._errors import listed
from gradtap._ops import kinds
from gradtap._records import FindingRecord, Severity, joint_norm
from gradtap._words import count, number, share, title

DEAD = 0.9  # of a layer's units
_ENOUGH_SAMPLES = 16
# The smallest typical entry that still has a few bits, and the largest that leaves room for a sum.
RANGES = {"float16": (1e-6, 8e3), "bfloat16": (1e-36, 1e36), "float32": (1e-36, 1e36), "float64": (1e-300, 1e300)}
MENDS = {
    "vanishing": "Use ReLU or GELU, scale the initial weights (Kaiming), or add normalisation or skip connections.",
    "exploding": "Scale the initial weights down, add normalisation, or lower the learning rate. Clipping hides it.",
    "dead": "Lower the learning rate, check the biases and the scale of the inputs, or use LeakyReLU or GELU.",
}
_THROUGH_TIME = {
    "vanishing": "If early steps matter, use an LSTM or GRU and start its forget or update gate's bias near 3, or "
    "shorten the sequence.",
    "exploding": "Initialise the recurrent weights as orthogonal, use an LSTM or GRU, or shorten the sequence.",
}
_USUAL_EPS = 1e-5


def _mend(trend: Trend, account: Account) -> str:
    if account.eps > _USUAL_EPS:
        return "Lower the normalisation's eps to about 1e-5. BatchNorm's second argument is eps, not momentum."
    if account.eps:
        return "Scale up the weights before the normalisation (Kaiming), so that its input's variance exceeds eps."
    return (_THROUGH_TIME if account.is_through_time else MENDS)[trend]


def vanishing(depths: Depths, earlier: Earlier) -> Iterable[FindingRecord]:
    if earlier.problems("dead"):
        return []
    return depths.each(lambda depth: _trend("vanishing", depth) or _through_time("vanishing", depth))


def exploding(depths: Depths) -> Iterable[FindingRecord]:
    return depths.each(lambda depth: _trend("exploding", depth) or _through_time("exploding", depth))


def _through_time(trend: Trend, depth: Depth) -> FindingRecord | None:
    """The depth doesn't show this where a large gradient waits beside the time steps, as an embedding's does."""
    if not isinstance(depth, OpDepth):
        return None
    for point, norms in depth.along_time():
        if not any(norms):
            continue
        largest, last = norms.index(max(norms)), max(at for at, norm in enumerate(norms) if norm)
        start, end = (largest, 0) if trend == "vanishing" else (last, largest)
        if trend == "vanishing" and point.op.facts.get("both_ways"):
            start, end = _deepest_valley(norms)
        gain = norms[end] / norms[start]
        # A last step may be small just because the loss hardly counts it.
        has_grown = gain > EXPLODING and norms[end] > EXPLODING * joint_norm(depth.received(point))
        if not (gain < VANISHING if trend == "vanishing" else has_grown):
            continue
        name = point.op.name if point.op.kind in kinds.RECURRENT else "this recurrent layer"  # an opened one
        cause = (
            f"In {name}, the gradient's norm goes from {number(norms[start])} at time step {start:,} "
            f"to {number(norms[end])} at step {end:,}."
        )
        if point.op.facts.get("timed_without_dropout"):
            cause += " That is with its dropout off."
        if trend == "vanishing":
            others = "other" if point.op.facts.get("both_ways") else "later"
            cause += f" The same parameters get a gradient from {others} time steps."
        severity: Severity = "note" if trend == "vanishing" else "warning"
        is_valley = trend == "vanishing" and end > 0
        affects = f"what it learns from the {'middle' if is_valley else 'early'} time steps."
        return FindingRecord(
            trend, severity, depth.where(point.op), point.op.site, cause, affects, _THROUGH_TIME[trend]
        )
    return None


def _deepest_valley(norms: list[float]) -> tuple[int, int]:
    """Of a bidirectional layer, whose loss may read both ends: the last large step, and the smallest before it."""
    large = 0.01 * max(norms)
    start = max(at for at, norm in enumerate(norms) if norm >= large)
    return start, min(range(start + 1), key=norms.__getitem__)


def _trend(trend: Trend, depth: Depth) -> FindingRecord | None:
    if not depth.top:
        return None
    is_beyond = depth.sizes < VANISHING * depth.top if trend == "vanishing" else depth.sizes > EXPLODING * depth.top
    account = depth.account(trend, numpy.flatnonzero(is_beyond).tolist()) if is_beyond.any() else None
    if account is None:
        return None
    (last_layer, start), (first_layer, end) = account.start, account.end
    cause = (
        f"The gradient's norm goes from {number(start)} to {number(end)} from {title(last_layer)} back to "
        f"{title(first_layer)}, a gain of {number(end / (start or depth.top))}. {account.reasons} {account.excuse}"
    )
    severity: Severity = "note" if account.excuse else "warning"
    mend = _mend(trend, account)
    return FindingRecord(trend, severity, account.where, account.site, cause.strip(), account.affects, mend)


def dead_units(depths: Depths) -> Iterable[FindingRecord]:
    return depths.each(_dead_units)


def _is_dead(relu: Firing) -> bool:
    """Most units never fire. A trained layer that is merely sparse differs: its live units fire rarely too."""
    if relu.dead < DEAD * relu.units:
        return False
    chances = (relu.units - relu.dead) * relu.samples
    return not chances or (relu.samples >= _ENOUGH_SAMPLES and relu.fired > 0.25 * chances)


def _dead_units(depth: Depth) -> FindingRecord | None:
    dead = [relu for relu in depth.relus() if _is_dead(relu)]
    if not dead:
        return None
    relu = dead[0]  # the earliest in the forward: it starves the later ones
    cause = (
        f"{share(relu.dead, relu.units, 'units')} of this {relu.name} fired for none of {relu.samples:,} inputs, "
        "so they pass no gradient."
    )
    if others := list(dict.fromkeys(title(other.where) for other in dead if other.where != relu.where)):
        cause += f" The same holds in {listed(others, 4, quote=False)}."
    affects = "the weights that feed those units"
    affects += ", and all layers before them." if any(other.on_trunk for other in dead) else "."
    may_block_all = any(other.on_trunk is not False for other in dead)
    is_sure = relu.samples >= _ENOUGH_SAMPLES or (may_block_all and relu.samples * relu.units >= 8)
    return FindingRecord("dead", "warning" if is_sure else "note", relu.where, relu.site, cause, affects, MENDS["dead"])


def zero_factors(depths: PassDepths) -> Iterable[FindingRecord]:
    return depths.each(_zero_factors)


def _multiplies_by_zero(depth: OpDepth, point: Point) -> bool:
    if point.op.kind not in WEIGHTED or not (point.params or point.op.kind == "mul"):
        return False
    onward = [sent.stats.norm for sent in point.step.sent if not depth.index.parameter(sent.value)]
    is_learning = any(sent.stats.norm for sent in point.step.sent)
    return is_learning and not all(onward)


def _zero_factors(depth: OpDepth) -> FindingRecord | None:
    still = [name for name, stats in depth.index.backward.params.items() if stats.norm == 0]
    ops = [point.op for point in depth.all_points if _multiplies_by_zero(depth, point)] if still else []
    if not ops:
        return None
    others = f", as do {len(ops) - 1} more ops" if len(ops) > 1 else ""
    cause = (
        f"{ops[0].name} multiplies by zeros{others}, so what comes before it gets a zero gradient in this step. "
        "That is how a zero-initialised gate or layer starts: it opens as it learns."
    )
    affects = f"{count(len(still), 'parameter')}: {listed(still, 4, quote=False)}."
    return FindingRecord("dead", "note", depth.where(ops[0]), ops[0].site, cause, affects)


def out_of_range(depths: PassDepths, earlier: Earlier) -> Iterable[FindingRecord]:
    has_trend = any(finding.kind in ("vanishing", "exploding") for finding in earlier)
    return [] if has_trend else depths.each(_out_of_range)


def _out_of_range(depth: OpDepth) -> FindingRecord | None:
    """The largest gradient under way is near the end of what its dtype holds."""
    scale = depth.index.backward.loss_scale
    for point in depth.points if depth.top else ():
        for stats in depth.received(point):
            if not point.params or stats.norm != point.before:
                continue
            low, high = RANGES.get(stats.dtype, (0.0, math.inf))
            typical = stats.norm / math.sqrt(max(1, stats.numel - stats.zeros)) * scale
            if 0 < typical < low:
                kind, edge = "vanishing", "underflows"
            elif stats.absmax > high and scale == 1:
                kind, edge = "exploding", "overflows"
            else:
                continue
            cause = (
                f"The gradient that reaches {point.op.name} has typical entries of {number(typical)} and a "
                f"largest of {number(stats.absmax * scale)}, near where {stats.dtype} {edge}."
            )
            mend = "Use bfloat16, or a GradScaler with float16." if stats.dtype == "float16" else "Rescale the loss."
            affects = "the gradients of this layer and all before it."
            return FindingRecord(kind, "warning", depth.where(point.op), point.op.site, cause, affects, mend)
    return None
