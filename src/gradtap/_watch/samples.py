"""Turns a sampled step's readings into a line of the store, and into numbers for `log`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy

from gradtap._measure.changes import Change
from gradtap._measure.meter import Reading
from gradtap._records import Site, Stats, concatenate
from gradtap._store import lines
from gradtap._store.lines import DeadUnits, Number, SampleLine, StepLine
from gradtap._store.reader import Mask
from gradtap._watch.parts import Summary
from gradtap._watch.pending import Relu, Rows
from gradtap._watch.tracks import Track

_SIDES = {"input": -1, "activation": 0, "grad_output": 1, "grad_input": 2, "tap": 3}
_ROWS_AT_ONCE = 128  # so that the arrays stay in the cache


@dataclass(slots=True)
class Row:
    name: str
    kind: str
    key: str
    readings: list[Reading]
    factor: float = 1.0
    shard: str = ""
    change: Change | None = None  # of an update

    def stats(self) -> Stats:
        if len(self.readings) == 1:
            return self.readings[0].stats().times(self.factor)
        return concatenate([reading.stats() for reading in self.readings]).times(self.factor)

    def weight_norm(self) -> float | None:
        if self.change is None:
            return None
        return float(self.change.weight_norms.values[self.change.place])


@dataclass
class SampledStep:
    step: StepLine
    rows: list[Row] = field(default_factory=list)
    relus: list[Relu] = field(default_factory=list)
    inputs: list[Row] = field(default_factory=list)
    split: Summary | None = None
    track: Track | None = None  # if it is an ordinary step of one

    @staticmethod
    def of(step: StepLine, rows: Rows, order: dict[str, int], unit: float) -> "SampledStep":
        """With the modules' rows, in the `order` in which they ran. `unit` brings gradients to true units."""
        sample, last = SampledStep(step, relus=rows.relus), len(order)
        for name, kind, key in sorted(rows.readings, key=lambda row: (order.get(row[0], last), _SIDES[row[1]])):
            readings = [reading for reading in rows.readings[name, kind, key] if reading is not None]
            if kind in ("activation", "input"):
                if readings:
                    (sample.inputs if kind == "input" else sample.rows).append(Row(name, kind, key, readings))
            elif len(readings) == len(rows.readings[name, kind, key]):
                sample.rows.append(Row(name, kind, key, readings, unit))
        return sample

    def activations(self) -> dict[str, float]:
        """The typical entry of each module's first output, in the order in which the calls ended."""
        found: dict[str, float] = {}
        for row in self.rows:
            if row.kind == "activation":
                found.setdefault(row.name, row.stats().rms)
        ends: list[str] = []
        for name in reversed(found):  # they stand as they began, so each goes after those inside it
            ends.insert(sum(not name or other.startswith(f"{name}.") for other in ends), name)
        return {name: found[name] for name in ends}

    def line(self) -> SampleLine:
        rows = self.rows
        weights = [row.weight_norm() for row in rows]
        for row, weight in zip(rows, weights, strict=True):
            if weight:
                row.factor = 1 / weight
        stats = [row.stats() for row in rows]
        numbers = {name: [getattr(row, name) for row in stats] for name in ("mean", "var", "norm", "absmax")}
        numbers["weight_norm"] = weights
        is_float64 = numpy.array([row.dtype == "float64" for row in stats], bool)
        floats: dict[str, Any] = {name: _shortened(column, is_float64) for name, column in numbers.items()}
        return SampleLine(
            self.step.step,
            self.step.optimizer,
            name=[row.name for row in rows],
            kind=[row.kind for row in rows],
            key=[row.key for row in rows],
            dtype=[row.dtype for row in stats],
            numel=[row.numel for row in stats],
            zeros=[row.zeros for row in stats],
            nonfinite=[row.nonfinite for row in stats],
            histogram=_histograms(rows),
            shard=[row.shard for row in rows] if any(row.shard for row in rows) else [],
            relus=_dead_units(self.relus),
            inputs=[lines.Input(row.name, row.key, row.stats().rms) for row in self.inputs],
            estimated=[place for place, row in enumerate(rows) if row.change and row.change.is_estimate],
            split=self.split.line if self.split else None,
            folded=self.split.folded if self.split else [],
            infinite=_infinities(stats, numbers),
            **floats,
        )


def _infinities(stats: list[Stats], numbers: dict[str, list[Number]]) -> list[str]:
    found = []
    for index, row in enumerate(stats):
        if not math.isfinite(row.norm * row.norm):  # otherwise all of the row's numbers are finite
            for name, column in numbers.items():
                found += lines.infinite(f"{name}.{index}", column[index])
    return found


def _shortened(column: list[Number], is_float64: Mask) -> list[Number]:
    """Rounded to nine digits, which hold a float32 exactly. The rows of float64 tensors stay as they are."""
    values = numpy.array(column, float)
    with numpy.errstate(all="ignore"):
        unit = 10 ** (8 - numpy.floor(numpy.log10(numpy.abs(values))))
        short = (values * unit).round() / unit
    return numpy.where(is_float64 | ~numpy.isfinite(short), values, short).tolist()


def _histograms(rows: list[Row]) -> list[list[int]]:
    """Estimated counts of entries by the power of ten of their magnitude, for many rows at once."""
    if len(rows) > _ROWS_AT_ONCE:
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return [counts for start in starts for counts in _histograms(rows[start : start + _ROWS_AT_ONCE])]
    owners, readings = [], []  # a row has a reading for each call and micro-batch
    for index, row in enumerate(rows):
        for reading in row.readings:
            if len(reading.picked):
                owners.append(index)
                readings.append(reading)
    if not readings:
        return [[] for _ in rows]
    lengths = numpy.array([len(reading.picked) for reading in readings])
    powers = numpy.concatenate([reading.picked for reading in readings])
    with numpy.errstate(all="ignore"):
        # `log` is several times as quick as `log10`. The nudge keeps a power of ten in its own bin.
        numpy.log(numpy.abs(powers, out=powers), out=powers)
        powers *= math.log10(math.e)
        powers += (numpy.log10([rows[index].factor for index in owners]) + 1e-5).astype(powers.dtype).repeat(lengths)
    unknown = ~numpy.isfinite(numpy.floor(powers, out=powers))
    powers[unknown] = 0
    low, high = int(powers.min()), int(powers.max())
    powers[unknown] = high + 1  # a bin that is dropped
    width = high - low + 1
    # One `bincount` serves all readings: each has its own bins.
    bins = powers.astype(numpy.int64)
    bins += (numpy.arange(len(readings)) * (width + 1) - low).repeat(lengths)
    by_reading = numpy.bincount(bins, minlength=len(readings) * (width + 1)).reshape(-1, width + 1)[:, :width]
    weights = numpy.array([reading.stands_for for reading in readings]) / lengths
    table = numpy.zeros((len(rows), width))
    numpy.add.at(table, owners, by_reading * weights[:, None])
    table = table.round()
    starts, ends = (table > 0).argmax(1).tolist(), (width - (table[:, ::-1] > 0).argmax(1)).tolist()
    counts = table.astype(numpy.int64).tolist()
    return [
        [low + start, *row[start:end]] if row[start] else []
        for row, start, end in zip(counts, starts, ends, strict=True)
    ]


def _dead_units(relus: list[Relu]) -> list[DeadUnits]:
    """Those ReLUs of which half the units or more were silent, in the micro-batch where the fewest were."""
    found: dict[object, DeadUnits] = {}
    for relu in relus:
        dead, fired = map(int, relu.counts.values)
        site = relu.site or Site("", 0, "")
        key = (relu.name, relu.site, relu.units)
        if key not in found or dead < found[key].dead:
            found[key] = DeadUnits(relu.name, relu.units, dead, relu.samples, fired, site.file, site.line, site.source)
    return [units for units in found.values() if 2 * units.dead >= units.units]
