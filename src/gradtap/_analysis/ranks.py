"""A run as one rank saw it, or merged into the statistics of the whole batch and the whole parameter."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from gradtap._analysis import run_split
from gradtap._store import reader
from gradtap._store.lines import DeadUnits, Header, Part, StepLine, restored
from gradtap._store.reader import Floats, Indices, Key, Mask, RankLog, RowLayout, SampledRows, Store

OF_PARAMETERS = ("param_grad", "update")


@dataclass(slots=True)
class Step:
    loss: float | None
    norm: float | None
    numel: int
    nonfinite: int
    loss_scale: float
    skipped: bool
    applied: float | None = None
    rates: Sequence[float | None] = ()

    @staticmethod
    def of(line: StepLine) -> "Step":
        loss = norm = None
        if line.has_loss:
            loss = restored(line.loss, "loss", line.infinite)
        if line.numel:
            norm = restored(line.grad_norm, "grad_norm", line.infinite)
        applied = restored(line.applied_norm, "applied_norm", line.infinite) if line.has_applied else None
        return Step(loss, norm, line.numel, line.nonfinite, line.loss_scale, line.skipped, applied, line.lr)


@dataclass
class _Plan:
    """How the rows of some ranks, laid end to end, make the merged rows. The arrays go by the ranks' rows."""

    layout: RowLayout  # of the merged rows
    target: Indices  # the merged row that it goes into
    keep: Mask  # false for another rank's copy of a parameter
    factor: Floats
    is_sharded_update: Mask
    series: list[reader.Series]  # as they are merged
    peers: Indices  # pairs of rows from ranks that see the same data, which are either replicas or shards


class _Written(NamedTuple):
    """One rank's record of a step."""

    header: Header
    line: StepLine
    log: RankLog


def _optimizer_order(optimizer: int | None) -> int:
    return -1 if optimizer is None else optimizer


class View:
    """The steps of one rank, or with `rank=None` those that all ranks have written, merged."""

    def __init__(self, store: Store, rank: int | None = None) -> None:
        self.store = store
        self.steps: dict[Key, Step] = {}
        self.sampled: list[Key] = []
        self._plans: dict[object, _Plan] = {}
        self._ranks: dict[Key, list[tuple[Header, reader.Stored]]] = {}
        logs = [log for own, log in sorted(store.ranks.items()) if rank in (None, own)]
        writers = {(header.world_size, header.rank) for header in store.headers if rank in (None, header.rank)}
        ranks_by_world_size = Counter(world_size for world_size, _ in writers)
        keys = {key for log in logs for key in log.steps}
        for key in sorted(keys, key=lambda key: (key[0], _optimizer_order(key[1]))):
            found = [_Written(*log.steps[key], log) for log in logs if key in log.steps]
            # A run that was resumed on another number of ranks may have taken the step twice. The later one counts.
            world_size = max(found, key=lambda written: written.line.time).header.world_size
            found = [written for written in found if written.header.world_size == world_size]
            if len(found) < ranks_by_world_size[world_size]:
                continue  # some rank has not written it yet, or died first
            self.steps[key] = _merged_step(found, is_whole=rank is None or world_size == 1)
            if all(key in written.log.samples for written in found):
                self.sampled.append(key)
                self._ranks[key] = [(written.header, written.log.samples[key]) for written in found]

    @functools.cached_property
    def splits(self) -> dict[Key, run_split.StepSplit]:
        return run_split.over_time(self._ranks)

    def optimizers(self) -> list[int | None]:
        return sorted({optimizer for _, optimizer in self.steps}, key=_optimizer_order)

    def teams(self) -> list[list[int | None]]:
        """The optimizers, in groups that take each step from the same backward, as Muon and AdamW do."""
        losses: dict[int | None, dict[int, float]] = defaultdict(dict)
        for (number, optimizer), step in self.steps.items():
            if step.loss is not None and math.isfinite(step.loss):
                losses[optimizer][number] = step.loss
        teams: list[list[int | None]] = []
        for optimizer in self.optimizers():
            own = losses[optimizer].items()
            team = next((team for team in teams if own and own <= losses[team[0]].items()), None)
            if team is None:
                teams.append([optimizer])
            else:
                team.append(optimizer)
        return teams

    def sampled_by(self, team: list[int | None]) -> dict[int, list[Key]]:
        """By step, the keys of a team's sampled rows. A live run's last step is left out while it lacks some."""
        found = defaultdict(list)
        for step, optimizer in self.sampled:
            if optimizer in team:
                found[step].append((step, optimizer))
        sizes = [len(keys) for keys in found.values()]
        if len(sizes) > 1 and sizes[-1] < min(sizes[:-1]):
            found.popitem()
        return dict(found)

    def joined_norms(self, keys: list[Key]) -> SampledRows:
        return joined([self.norms(key) for key in keys])

    def norms(self, key: Key) -> SampledRows:
        """A sampled step's rows with only the column `norm`, which is in memory. A sharded update's is NaN."""
        return self._merged([(header, stored.brief) for header, stored in self._ranks[key]])

    def complete(self, key: Key, *, histograms: bool = False) -> SampledRows:
        """A sampled step's rows with all their columns, read from disk."""
        parts = [(header, reader.complete(stored, histograms=histograms)) for header, stored in self._ranks[key]]
        return self._merged(parts)

    def _merged(self, parts: list[tuple[Header, SampledRows]]) -> SampledRows:
        by_rank = [sampled for _, sampled in parts]
        if len(by_rank) == 1:
            return by_rank[0]
        parts = sorted(parts, key=lambda part: part[0].stage)
        identity = tuple((header.batch, header.batches, header.stage, sampled.layout) for header, sampled in parts)
        if identity not in self._plans:
            self._plans[identity] = _plan(parts)
        with numpy.errstate(all="ignore"):
            return _merge(self._plans[identity], parts)


def joined(parts: list[SampledRows]) -> SampledRows:
    """The rows that several optimizers have of one step."""
    if len(parts) == 1:
        return parts[0]
    columns = {name: numpy.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
    relus, estimated = [relu for part in parts for relu in part.relus], [part.estimated for part in parts]
    layout = _joined_layout(*(part.layout for part in parts))
    return SampledRows(layout, columns, relus, estimated=frozenset().union(*estimated))


@functools.lru_cache(maxsize=64)
def _joined_layout(*layouts: RowLayout) -> RowLayout:
    return RowLayout(
        [series for layout in layouts for series in layout.series],
        [dtype for layout in layouts for dtype in layout.dtypes],
        [shard for layout in layouts for shard in layout.shards],
    )


def _merged_step(found: list[_Written], *, is_whole: bool) -> Step:
    steps = [Step.of(written.line) for written in found]
    step = steps[0]
    if len(steps) > 1:
        # Of a pipeline, only the last stage has the loss.
        with_loss = {written.header.stage for written in found if written.line.has_loss}
        by_batch = {w.header.batch: s.loss for w, s in zip(found, steps, strict=True) if w.header.stage in with_loss}
        losses = [loss for loss in by_batch.values() if loss is not None]
        step.loss = sum(losses) / len(losses) if losses and len(losses) == len(by_batch) else None
        step.norm, step.applied, step.numel = _merged_norms(found, steps)
        step.nonfinite, step.skipped = max(each.nonfinite for each in steps), any(each.skipped for each in steps)
    if (clip := found[0].line.clip) and step.applied is not None:  # DeepSpeed's, which goes by the whole norm
        is_known = is_whole or not found[0].line.parts
        step.applied = step.applied * min(1.0, clip / (step.applied + 1e-6)) if is_known else None
    if step.skipped:
        step.applied = None
    return step


def _merged_norms(found: list[_Written], steps: list[Step]) -> tuple[float | None, float | None, int]:
    """The whole gradient's norm, before and after clipping, and its size.

    Each shard of each stage counts once, and a copy that is not finite wins.
    """
    shards: dict[tuple[int, str], tuple[float, float, int]] = {}
    for (header, line, _), step in zip(found, steps, strict=True):
        for part in line.parts or [Part("", step.norm, step.numel, step.applied)]:
            # Null in the file: the step's own number says whether it was NaN or inf.
            norm, applied = _first_known(part.norm, step.norm), _first_known(part.applied, step.applied)
            if part.numel and ((header.stage, part.shard) not in shards or not math.isfinite(norm)):
                shards[header.stage, part.shard] = (norm, applied, part.numel)
    if not shards:
        return None, steps[0].applied, 0
    norms, applied_norms, numels = zip(*shards.values(), strict=True)
    is_applied = all(step.applied is not None for step in steps)
    return joint(norms), joint(applied_norms) if is_applied else None, sum(numels)


def _first_known(*values: float | None) -> float:
    return next((value for value in values if value is not None), math.nan)


def joint(norms: Sequence[float]) -> float:
    return math.nan if math.isnan(sum(norms)) else math.hypot(*norms)


def stage_prefixes(names: Iterable[tuple[int, str]]) -> dict[int, str]:
    """What goes before each stage's names, given its parameters': nothing, unless two stages use one name."""
    names = set(names)
    is_ambiguous = len({name for _, name in names}) < len(names)
    return defaultdict(str, {stage: f"stage{stage}." for stage, _ in names if is_ambiguous})


def _across_stages(parts: list[tuple[Header, SampledRows]]) -> list[tuple[reader.Series, bool]]:
    """Each rank's rows as they are called in the whole model, and whether they count.

    A container that is cut into stages has the input of the first, and the output of the last.
    """
    rows = [(header.stage, series) for header, sampled in parts for series in sampled.layout.series]
    prefixes = stage_prefixes((stage, name) for stage, (name, kind, _) in rows if kind in OF_PARAMETERS)
    rows = [(stage, (f"{prefixes[stage]}{name}".rstrip("."), kind, key)) for stage, (name, kind, key) in rows]
    stages = defaultdict(set)
    for stage, (name, _, _) in rows:
        stages[name].add(stage)
    return [(series, stage == (min if series[1] == "grad_input" else max)(stages[series[0]])) for stage, series in rows]


def _plan(parts: list[tuple[Header, SampledRows]]) -> _Plan:
    places: dict[reader.Series, int] = {}
    target: list[int] = []
    dtypes, keep, factor, is_sharded_update, peers = [], [], [], [], []
    first_rows: dict[object, int] = {}
    sources = [(header, *row) for header, s in parts for row in zip(s.layout.dtypes, s.layout.shards, strict=True)]
    named = _across_stages(parts)
    for row, ((series, counts), (header, dtype, shard)) in enumerate(zip(named, sources, strict=True)):
        if counts and series not in places:
            places[series] = len(places)
            dtypes.append(dtype)
        _, kind, _ = series
        target.append(places.get(series, 0))
        is_sharded_update.append(kind == "update" and bool(shard))
        if kind in OF_PARAMETERS or not counts:
            keep.append(counts and first_rows.setdefault((series, shard), row) == row)
            factor.append(1.0)
        else:
            first = first_rows.setdefault((series, header.batch), row)
            if first != row:
                peers.append((first, row))
            keep.append(True)
            # Each rank's loss is a mean over its own batch, so its gradients are `batches` times too large.
            factor.append(1.0 if kind == "activation" else 1 / header.batches)
    return _Plan(
        RowLayout(list(places), dtypes, [""] * len(places)),
        numpy.array(target, int),
        numpy.array(keep, bool),
        numpy.array(factor),
        numpy.array(is_sharded_update, bool),
        [series for series, _ in named],
        numpy.array(peers, int),
    )


def _merge(plan: _Plan, parts: list[tuple[Header, SampledRows]]) -> SampledRows:
    by_rank = [sampled for _, sampled in parts]
    columns = {name: numpy.concatenate([sampled.columns[name] for sampled in by_rank]) for name in by_rank[0].columns}
    keep, factor, size = plan.keep.copy(), plan.factor.copy(), len(plan.layout.series)
    if len(plan.peers):  # peers with equal norms are replicas, which count once
        first, other = plan.peers.T
        norms = columns["norm"]
        keep[other] &= ~numpy.isclose(norms[first], norms[other], rtol=1e-7, atol=0, equal_nan=True)
    target = plan.target[keep]

    def total(values: Floats) -> Floats:
        return numpy.bincount(target, values[keep], size).astype(numpy.float64, copy=False)

    merged = {}
    if "weight_norm" in columns:
        weights = columns["weight_norm"]
        whole = merged["weight_norm"] = numpy.sqrt(total(weights * weights))
        # A shard's update was divided by the shard's norm, and must be divided by the whole weight's.
        change = numpy.where(weights > 0, weights, 1) / numpy.where(whole > 0, whole, 1)[plan.target]
        factor[plan.is_sharded_update] = change[plan.is_sharded_update]
    else:
        factor[plan.is_sharded_update] = numpy.nan
    merged["norm"] = numpy.sqrt(total((columns["norm"] * factor) ** 2))
    if "mean" in columns:
        numel, means = columns["numel"], columns["mean"] * factor
        merged |= {name: total(columns[name]) for name in ("numel", "zeros", "nonfinite")}
        mean = merged["mean"] = total(means * numel) / merged["numel"]
        squares = numpy.where(numel > 1, columns["var"] * (numel - 1), 0) * factor**2
        merged["var"] = total(squares + numel * (means - mean[plan.target]) ** 2) / (merged["numel"] - 1)
        merged["absmax"] = numpy.zeros(size)
        numpy.maximum.at(merged["absmax"], target, (columns["absmax"] * factor)[keep])
    histograms = None
    if by_rank[0].histograms is not None:
        histograms = _merged_histograms(plan, by_rank, keep, factor)
    stages = dict.fromkeys(header.stage for header, _ in parts)
    relus = [relu for stage in stages for relu in _dead_on_every_rank([s for h, s in parts if h.stage == stage])]
    are_estimates = [series in sampled.estimated for sampled in by_rank for series in sampled.layout.series]
    estimated = frozenset(itertools.compress(plan.series, are_estimates))
    return SampledRows(plan.layout, merged, relus, histograms, estimated=estimated)


def _dead_on_every_rank(by_rank: list[SampledRows]) -> list[DeadUnits]:
    """The ReLUs that all ranks list, each as the rank with the fewest dead units saw it."""
    listed = [{(relu.name, relu.line): relu for relu in sampled.relus} for sampled in by_rank]
    common = [key for key in listed[0] if all(key in relus for relus in listed)]
    return [min((relus[key] for relus in listed), key=lambda relu: relu.dead) for key in common]


def _merged_histograms(plan: _Plan, by_rank: list[SampledRows], keep: Mask, factor: Floats) -> list[list[int]]:
    histograms = [histogram for sampled in by_rank for histogram in sampled.histograms or ()]
    counts: list[dict[int, float]] = [defaultdict(float) for _ in plan.layout.series]
    for row in numpy.flatnonzero(keep & (factor > 0) & numpy.isfinite(factor)).tolist():
        _add_shifted(counts[plan.target[row]], histograms[row], math.log10(factor[row]))
    return [_as_stored(by_power) for by_power in counts]


def _as_stored(counts: dict[int, float]) -> list[int]:
    """The lowest power of ten, then a count for it and each next one."""
    if not counts:
        return []
    low, high = min(counts), max(counts)
    return [low, *(round(counts[power]) for power in range(low, high + 1))]


def _add_shifted(counts: dict[int, float], histogram: list[int], shift: float) -> None:
    """A factor that is not a power of ten moves part of each bin into the next."""
    whole, part = math.floor(shift), shift - math.floor(shift)
    for power, count in reader.decades(histogram):
        counts[power + whole] += count * (1 - part)
        if part:
            counts[power + whole + 1] += count * part
