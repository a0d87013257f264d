"""Each rank's own curves: one for every quantity in which a finding can say that the ranks differ."""

from collections import defaultdict
from collections.abc import Iterator

from gradtap._analysis.ranks import View
from gradtap._output.page.thinning import CurvePoint, Thinner, stretches
from gradtap._records import FindingRecord
from gradtap._store.reader import Key, SampledRows

_MOST_RANKS = 16
_MOST_POINTS = 150
_MOST_WEIGHINGS = 40  # each is read from disk for every rank
Curves = dict[str, list[CurvePoint]]  # by quantity


def shown_ranks(view: View, findings: list[FindingRecord], notes: list[str]) -> dict[int, View]:
    named = {finding.rank for finding in findings}
    ranks = sorted(view.store.ranks, key=lambda rank: (rank not in named, rank))
    if len(ranks) <= 1:
        return {}
    if len(ranks) > _MOST_RANKS:
        notes.append(f"Thinned: {_MOST_RANKS} of {len(ranks)} ranks are shown by themselves; all are in the totals.")
    return {rank: View(view.store, rank) for rank in sorted(ranks[:_MOST_RANKS])}


def rank_curves(ranks: dict[int, View], optimizer: int | None, thin: Thinner) -> dict[int, Curves]:
    group = _telling_group(ranks, optimizer)
    curves: dict[int, Curves] = {rank: defaultdict(list) for rank in ranks}
    for rank, view in ranks.items():
        for quantity, step, value in _quantities(view, optimizer, group):
            if value is not None:
                curves[rank][quantity].append(CurvePoint(step, value))
    for key in _steps_to_weigh(ranks, optimizer, thin):
        for rank, gap in _weights_apart(ranks, key):
            curves[rank]["weights"].append(CurvePoint(key[0], gap))
    return {rank: {name: thin(points, _MOST_POINTS) for name, points in own.items()} for rank, own in curves.items()}


def _telling_group(ranks: dict[int, View], optimizer: int | None) -> int:
    """The first group of parameters whose rate differs between ranks, or else the first."""
    rates: dict[tuple[int, int], float | None] = {}
    for view in ranks.values():
        for key, step in view.steps.items():
            for group, rate in enumerate(step.rates if key[1] == optimizer else ()):
                if rates.setdefault((key[0], group), rate) != rate:
                    return group
    return 0


def _quantities(view: View, optimizer: int | None, group: int) -> Iterator[tuple[str, int, float | None]]:
    for (number, by), step in view.steps.items():
        if by == optimizer:
            yield "loss", number, step.loss
            yield "norm", number, step.norm
            yield "lr", number, step.rates[group] if group < len(step.rates) else None
    for number, by in view.sampled:
        if by == optimizer:
            rows = view.norms((number, by))
            yield "input", number, rows.inputs[0].rms if rows.inputs else None
            yield "activation", number, _largest(rows, "activation")
            yield "grad_output", number, _largest(rows, "grad_output")


def _largest(rows: SampledRows, kind: str) -> float | None:
    norms = rows.columns["norm"][[series[1] == kind for series in rows.layout.series]]
    return float(norms.max()) if len(norms) else None


def _steps_to_weigh(ranks: dict[int, View], optimizer: int | None, thin: Thinner) -> list[Key]:
    keys = sorted({key for view in ranks.values() for key in view.sampled if key[1] == optimizer})
    spread = {stretch[0] for stretch in stretches(keys, _MOST_WEIGHINGS)} | set(keys[-1:])
    return [key for key in keys if key in spread or key[0] in thin.marked]


def _weights_apart(ranks: dict[int, View], key: Key) -> Iterator[tuple[int, float]]:
    """For each rank, the widest gap between a weight's norm there and on the first rank that holds all of it."""
    first_norms: dict[tuple[int, str], float] = {}
    for rank, view in ranks.items():
        if key not in view.steps or key not in view.store.ranks[rank].samples:
            continue
        rows, (header, _) = view.complete(key), view.store.ranks[rank].steps[key]
        gaps = []
        weights = zip(rows.layout.series, rows.layout.shards, rows.columns["weight_norm"].tolist(), strict=True)
        for (name, _, _), shard, norm in weights:
            if norm > 0 and not shard:
                first = first_norms.setdefault((header.stage, name), norm)
                gaps.append(abs(norm - first) / first)
        if gaps:
            yield rank, max(gaps)
