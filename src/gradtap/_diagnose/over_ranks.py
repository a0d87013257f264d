"""`rank`: what a run shows only when its ranks are set side by side. Only those of one pipeline stage are alike."""

import bisect
import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from gradtap._analysis.ranks import Step, View
from gradtap._diagnose.evidence import Earlier
from gradtap._errors import listed
from gradtap._records import FindingRecord
from gradtap._store import reader
from gradtap._store.reader import Key, RankLog, RowLayout, SampledRows
from gradtap._words import number, percent

_STANDS_OUT, _FAR_OUT = 5, 100  # times the other ranks' size: as a rule, or in one step
_STRETCH = 3  # sampled steps at the end, over which a rank must stand out that did not before
_APART = 1e-5  # of a weight's norm. Replicas agree bit for bit.
_SIZES = {
    "input": "inputs are",
    "activation": "activations are",
    "grad_output": "gradients, before they are reduced, are",
}


class _Ratio(NamedTuple):
    """A rank's size over the median of the others'."""

    factor: float
    key: Key
    others: list[int]


def _peers(view: View, key: Key) -> list[dict[int, RankLog]]:
    """The ranks that wrote this step, by stage, where a stage has several."""
    stages: dict[object, dict[int, RankLog]] = defaultdict(dict)
    for rank, log in sorted(view.store.ranks.items()) if len(view.store.ranks) > 1 else ():
        if key in log.steps:
            header, _ = log.steps[key]
            stages[header.world_size, header.stage][rank] = log
    return [logs for logs in stages.values() if len(logs) > 1]


def _of_rank(rank: int, quantity: str, key: Key, cause: str, mend: str) -> FindingRecord:
    found = FindingRecord("rank", "warning", f"rank {rank}", None, cause, mend=mend, rank=rank, quantity=quantity)
    found.step, found.optimizer = key
    return found


def missing_ranks(view: View) -> Iterator[FindingRecord]:
    store = view.store
    if not any(log.steps for log in store.ranks.values()):  # the job is still starting
        return
    world = max((header.world_size for header in store.headers), default=1)
    if missing := [str(rank) for rank in range(min(world, 1 << 16)) if rank not in store.ranks]:
        cause = f"There is no record from rank {listed(missing, 8, quote=False)}, so merged rows cover only the others."
        yield FindingRecord("rank", "note", "", None, cause, mend="Call gradtap.watch on every rank.")


def outlying_ranks(view: View) -> Iterator[FindingRecord]:
    named: set[int] = set()
    for (kind, rank), ratios in sorted(_ratios_to_other_ranks(view).items(), key=lambda item: item[0][0] != "input"):
        ratio = _first_outlying(ratios)
        if ratio is None or rank in named:
            continue
        is_pair = len(ratio.others) == 1
        named.update([rank, *ratio.others] if is_pair else [rank])
        cause = f"On rank {rank} the {_SIZES[kind]} {number(ratio.factor)} times as large as on "
        if is_pair:
            cause += f"rank {ratio.others[0]}. Of two ranks, either may be the odd one."
            mend = "Check both ranks' data and devices. run.rows(rank=...) has each one's own numbers."
        else:
            cause += "the others."
            mend = f"Check that rank's data and device. run.rows(rank={rank}) has its own numbers."
        yield _of_rank(rank, kind, ratio.key, cause, mend)


def _first_outlying(ratios: list[_Ratio]) -> _Ratio | None:
    def stands_out(ratio: _Ratio) -> bool:
        # Of two ranks, the larger is named.
        return ratio.factor > _STANDS_OUT or (ratio.factor < 1 / _STANDS_OUT and len(ratio.others) > 1)

    if stands_out(ratios[0]._replace(factor=statistics.median(ratio.factor for ratio in ratios))):
        return next(filter(stands_out, ratios))
    last = list(itertools.takewhile(stands_out, reversed(ratios)))
    if len(last) >= _STRETCH and len({ratio.factor > 1 for ratio in last}) == 1:
        return last[-1]
    return next((ratio for ratio in ratios if ratio.factor > _FAR_OUT), None)


def _ratios_to_other_ranks(view: View) -> dict[tuple[str, int], list[_Ratio]]:
    """By kind of row and rank, for each sampled step."""
    ratios = defaultdict(list)
    for key in view.sampled:
        for logs, kind in itertools.product(_peers(view, key), _SIZES):
            sizes = {rank: _size(log.samples[key].brief, kind) for rank, log in logs.items() if key in log.samples}
            ordered = sorted(sizes.values())
            if len(ordered) < 2 or not all(map(math.isfinite, ordered)):
                continue
            middle, few = (len(ordered) - 1) // 2, list(sizes)[:3]
            for rank, size in sizes.items():
                median_of_others = ordered[middle + 1 if size <= ordered[middle] else middle]
                if median_of_others:
                    others = [other for other in few if other != rank]
                    ratios[kind, rank].append(_Ratio(size / median_of_others, key, others))
    return ratios


def _size(rows: SampledRows, kind: str) -> float:
    if kind == "input":  # the first is the data. Later ones, such as a noise level, may be drawn anew on each rank.
        return (rows.inputs[0].rms or 0.0) if rows.inputs else 0.0
    return float(rows.columns["norm"][_rows_of(rows.layout, kind)].max(initial=0))


@functools.lru_cache(maxsize=256)
def _rows_of(layout: RowLayout, kind: str) -> numpy.ndarray:
    return numpy.array([row for row, series in enumerate(layout.series) if series[1] == kind], int)


def unreduced(view: View) -> Iterator[FindingRecord]:
    for key in view.steps:
        for logs in _peers(view, key):
            lines = {rank: log.steps[key][1] for rank, log in logs.items()}
            norms = {rank: norm for rank, line in lines.items() if not line.parts and (norm := Step.of(line).norm)}
            first_rank, first = next(iter(norms.items()), (0, 0.0))
            for rank in (rank for rank, norm in norms.items() if abs(norm - first) > 1e-3 * first):
                cause = (
                    f"After the backward, the gradient's norm is {number(norms[rank])} on rank {rank} and "
                    f"{number(first)} on rank {first_rank}, so it was not reduced by then. Merged parameter rows are "
                    "the first rank's."
                )
                mend = "If DDP should reduce it, call the wrapper and not its .module. Else read run.rows(rank=...)."
                found = _of_rank(rank, "norm", key, cause, mend)
                if view.sampled and view.sampled[-1][0] > key[0] and _weights_agree(view, view.sampled[-1]):
                    found.severity, found.mend = "note", "The ranks' weights agree, so the loop reduces it afterwards."
                yield found
                return


def drifting(view: View, earlier: Earlier) -> Iterator[FindingRecord]:
    """Replicas get the same gradients, and yet their weights part."""
    is_known = any(found.kind == "rank" and found.severity == "error" for found in earlier)
    if is_known or any(found.severity != "note" for found in unreduced(view)):
        return
    for key in view.steps:
        for logs in _peers(view, key):
            (first_rank, first), *others = ((rank, log.steps[key][1].lr) for rank, log in logs.items())
            for rank, rates in (other for other in others if len(other[1]) == len(first)):
                for ours, theirs in ((a, b) for a, b in zip(rates, first, strict=True) if a != b):
                    cause = (
                        f"The learning rate is {number(ours or 0)} on rank {rank} and {number(theirs or 0)} on rank "
                        f"{first_rank}, so their weights drift apart."
                    )
                    mend = "Step the scheduler on every rank, with the same numbers."
                    yield _of_rank(rank, "lr", key, cause, mend)
                    return
    if view.sampled and _weights_apart(view, view.sampled[-1]):
        began = bisect.bisect_left(view.sampled, True, key=lambda key: bool(_weights_apart(view, key)))
        key = view.sampled[began]
        for rank, first_rank, name, gap in _weights_apart(view, key)[:1]:
            cause = f"By this step the norm of {name} differs by {percent(gap)} between ranks {first_rank} and {rank}."
            mend = "Replicas should agree. Look for code that changes weights or the optimizer on one rank only."
            yield _of_rank(rank, "weights", key, cause, mend)


def _weights_agree(view: View, key: Key) -> bool:
    return any(kind == "update" for _, kind, _ in view.norms(key).layout.series) and not _weights_apart(view, key)


def _weights_apart(view: View, key: Key) -> list[tuple[int, int, str, float]]:
    """A rank, the first of its stage, a weight that both hold whole and the gap in its norm; the widest first."""
    found = []
    for logs in _peers(view, key):
        norms: dict[str, tuple[int, float]] = {}
        for rank, log in ((rank, log) for rank, log in logs.items() if key in log.samples):
            rows = reader.complete(log.samples[key], histograms=False)
            own = zip(rows.layout.series, rows.layout.shards, rows.columns["weight_norm"].tolist(), strict=True)
            for name, norm in ((series[0], norm) for series, shard, norm in own if norm > 0 and not shard):
                first_rank, first = norms.setdefault(name, (rank, norm))
                if (gap := abs(norm - first) / first) > _APART:
                    found.append((rank, first_rank, name, gap))
    return sorted(found, key=lambda each: -each[3])


def same_data(view: View) -> Iterator[FindingRecord]:
    """Ranks that should each see their own part of the data have the very same loss, step after step."""
    logs = [log for _, log in sorted(view.store.ranks.items())[:2]]
    if len(logs) < 2:
        return
    pairs = [(logs[0].steps[key], logs[1].steps[key]) for key in view.steps if all(key in log.steps for log in logs)]
    losses = [(ours.loss, theirs.loss) for (a, ours), (b, theirs) in pairs if a.batch != b.batch]
    if len({ours for ours, _ in losses}) >= 3 and all(ours == theirs for ours, theirs in losses):
        cause = (
            f"The first two ranks have exactly the same loss in all {len(losses):,} steps, so they see the same data."
        )
        mend = "Give the DataLoader a DistributedSampler, or add the rank to the seed that the data is drawn with."
        yield FindingRecord(
            "rank", "warning", "", None, cause, mend=mend, step=next(iter(view.steps))[0], quantity="loss"
        )
