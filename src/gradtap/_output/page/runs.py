"""A run's records as the page needs them. Where steps must share a column, it shows their peak."""

from collections import defaultdict

import numpy

from gradtap._analysis.compare import Difference
from gradtap._analysis.layer_depth import layers
from gradtap._analysis.ranks import View
from gradtap._analysis.sourceless import Aliases
from gradtap._errors import listed
from gradtap._output.page.data import Data, SideData
from gradtap._output.page.run_evidence import evidence
from gradtap._output.page.run_ranks import rank_curves, shown_ranks
from gradtap._output.page.run_split import split_data
from gradtap._output.page.thinning import MISSING, CurvePoint, Thinner, height, packed, span, stretches
from gradtap._output.run import describe
from gradtap._records import FindingRecord
from gradtap._store.reader import Floats, Indices, Key, RowLayout, SampledRows, Series, Store
from gradtap._words import plain

# For a whole page, so that it stays small and quick.
_MOST_CELLS = 240_000
_MOST_COLUMNS = 400
_MOST_POINTS = 1_000
_MOST_RATES = 6
_MOST_HISTOGRAMS = 24_000
_MOST_HISTOGRAM_STEPS = 80
_MOST_MARKED = 200  # steps with a finding, which thinning keeps
_STATISTICS = ("norm", "rms", "absmax", "zeros", "nonfinite")


def run_data(
    view: View, findings: list[FindingRecord], difference: Difference | None, share: float, aliases: Aliases
) -> SideData:
    """`share` is the part of the page's limits that this run may use."""
    notes = _notes(view.store)
    marked = [finding.step for finding in findings[:_MOST_MARKED]] + [difference.step if difference else None]
    thin = Thinner({step for step in marked if step is not None}, notes)
    ranks = shown_ranks(view, findings, notes)
    optimizers = view.optimizers()
    tracks = {optimizer: _Track(view, optimizer, share / len(optimizers), thin, notes) for optimizer in optimizers}
    data = {
        "summary": describe(view),
        "restarts": sorted(view.store.restarts),
        "tracks": [track.data(ranks, aliases) for track in tracks.values()],
        "notes": list(dict.fromkeys(notes)),
    }
    series = {optimizer: track.series(aliases) for optimizer, track in tracks.items()}
    return SideData(data, [evidence(view, series, finding) for finding in findings])


def _notes(store: Store) -> list[str]:
    notes = [plain(f"From step {step:,}: {why}") for why, step in store.left_out.items()]
    if store.is_mixed:
        notes.append("Two jobs wrote to this folder at one time, so these numbers mix theirs.")
    if store.damaged:
        notes.append(f"{store.damaged:,} damaged lines were left out.")
    return notes


class _Track:
    """One optimizer's steps."""

    def __init__(self, view: View, optimizer: int | None, share: float, thin: Thinner, notes: list[str]) -> None:
        self._view, self._optimizer, self._share, self._thin, self._notes = view, optimizer, share, thin, notes
        self._steps = {number: step for (number, by), step in view.steps.items() if by == optimizer}
        self._keys = [key for key in view.sampled if key[1] == optimizer]
        self._layouts = list(dict.fromkeys(view.norms(key).layout for key in self._keys))
        self._dtypes: dict[Series, str] = {}
        for layout in self._layouts:
            self._dtypes.update(zip(layout.series, layout.dtypes, strict=True))
        self._places = {series: place for place, series in enumerate(self._dtypes)}
        self._rows: dict[RowLayout, Indices] = {}
        self._columns = stretches(self._keys, self._most_columns())
        if len(self._columns) < len(self._keys):
            notes.append(
                f"Thinned: {len(self._keys):,} sampled steps share {len(self._columns)} columns. Each shows the peak "
                "of its steps, so no spike, NaN or inf is lost."
            )

    def series(self, aliases: Aliases) -> list[Series]:
        return [(aliases.get(name, name), kind, key) for name, kind, key in self._dtypes]

    def data(self, ranks: dict[int, View], aliases: Aliases) -> Data:
        learning = {layout.series[row] for layout in self._layouts for row in layers(layout)}
        curves = rank_curves(ranks, self._optimizer, self._thin)
        return {
            "optimizer": self._optimizer,
            "steps": [min(self._steps), max(self._steps)],
            "loss": self._curve("loss"),
            "norm": self._curve("norm"),
            "applied": self._curve("applied"),
            "rates": self._rates(),
            "split": split_data(self._view, self._optimizer, self._thin, aliases),
            "series": [
                [*map(plain, shown), plain(dtype), series in learning]
                for shown, (series, dtype) in zip(self.series(aliases), self._dtypes.items(), strict=True)
            ],
            "columns": [span(keys) for keys in self._columns],
            "cells": dict(zip(_STATISTICS, map(packed, self._cells()), strict=True)),
            "histograms": self._histograms(),
            "ranks": [{"rank": rank, "curves": curves[rank], **self._norms(ranks[rank], len(ranks))} for rank in ranks],
        }

    def _curve(self, column: str) -> list[CurvePoint]:
        values = {number: getattr(step, column) for number, step in self._steps.items()}
        return self._thin(
            [CurvePoint(number, value) for number, value in values.items() if value is not None], _MOST_POINTS
        )

    def _rates(self) -> list[Data]:
        """Groups of parameters that have the same rate throughout share a curve."""
        by_group: dict[int, list[CurvePoint]] = defaultdict(list)
        for number, step in self._steps.items():
            for group, rate in enumerate(step.rates):
                if rate is not None:
                    by_group[group].append(CurvePoint(number, rate))
        alike: dict[tuple[CurvePoint, ...], list[str]] = defaultdict(list)
        for group, points in by_group.items():
            alike[tuple(points)].append(str(group))
        if len(alike) > _MOST_RATES:
            self._notes.append(f"Thinned: {_MOST_RATES} of {len(alike)} learning rates are shown.")
        return [
            {"groups": listed(groups, 4, quote=False), "points": self._thin(list(points), _MOST_POINTS // 4)}
            for points, groups in list(alike.items())[:_MOST_RATES]
        ]

    def _rows_of(self, sampled: SampledRows) -> Indices:
        layout = sampled.layout
        if layout not in self._rows:
            self._rows[layout] = numpy.array([self._places.get(series, -1) for series in layout.series], int)
        return self._rows[layout]

    def _cells(self) -> Floats:
        table = numpy.full((len(_STATISTICS), len(self._places), len(self._columns)), MISSING)
        for column, keys in enumerate(self._columns):
            for key in keys:
                sampled = self._view.complete(key)
                stats, rows = sampled.columns, self._rows_of(sampled)
                rms, zeros = stats["norm"] / numpy.sqrt(stats["numel"]), stats["zeros"] / stats["numel"]
                values = [stats["norm"], rms, stats["absmax"], zeros, stats["nonfinite"]]
                table[:, rows, column] = numpy.maximum(table[:, rows, column], values)
        return table

    def _norms(self, view: View, ranks: int) -> Data:
        """One rank's own norms."""
        own = set(view.sampled)
        columns = stretches(self._keys, max(2, min(len(self._columns), 2 * self._most_columns() // ranks)))
        table = numpy.full((len(self._places) + 1, len(columns)), MISSING)  # the last row takes what isn't merged
        for column, keys in enumerate(columns):
            for sampled in (view.norms(key) for key in keys if key in own):
                rows = self._rows_of(sampled)
                table[rows, column] = numpy.maximum(table[rows, column], sampled.columns["norm"])
        return {"columns": [span(keys) for keys in columns], "norm": packed(table[:-1])}

    def _most_columns(self) -> int:
        return min(_MOST_COLUMNS, max(2, int(_MOST_CELLS * self._share) // max(1, len(self._places))))

    def _histograms(self) -> list[Data]:
        """Of each stretch, the sampled step with the largest gradient."""
        found = []
        most = int(_MOST_HISTOGRAMS * self._share) // max(1, len(self._places))
        for keys in stretches(self._keys, min(_MOST_HISTOGRAM_STEPS, max(2, most))):
            key: Key = max(keys, key=lambda key: height(self._view.steps[key].norm))
            sampled = self._view.complete(key, histograms=True)
            counts: list[list[int]] = [[] for _ in self._places]
            for row, histogram in zip(self._rows_of(sampled).tolist(), sampled.histograms or (), strict=True):
                counts[row] = histogram
            found.append({"steps": span(keys), "scale": self._view.steps[key].loss_scale, "counts": counts})
        return found
