"""A run as plain rows."""

import math
from typing import Any

import numpy

from gradtap._analysis import run_split
from gradtap._analysis.ranks import View
from gradtap._store import reader
from gradtap._store.reader import SampledRows


def rows(view: View) -> list[dict[str, Any]]:
    found = []
    sampled = set(view.sampled)
    for key, step in view.steps.items():
        place = {"step": key[0], "optimizer": key[1]}
        if step.loss is not None:
            found.append(place | _number_row("loss", "", step.loss))
        if step.norm is not None:
            found.append(place | _norm_row("total_grad", step.norm, step.numel, step.nonfinite))
        if step.applied is not None:
            nonfinite = 0 if math.isfinite(step.applied) else max(step.nonfinite, 1)
            found.append(place | _norm_row("applied_grad", step.applied, step.numel, nonfinite))
        for group, rate in enumerate(step.rates):
            if rate is not None:
                found.append(place | _number_row("lr", str(group), rate))
        if key in sampled:
            found += _sampled_rows(place, view.complete(key, histograms=True))
        if (split := view.splits.get(key)) is not None:
            for kind, name, other, value in run_split.numbers(split):
                nonfinite = int(not math.isfinite(value))
                row = (
                    _norm_row(kind, value, split.numel, nonfinite)
                    if kind == "term"
                    else _number_row(kind, other, value)
                )
                found.append(place | row | {"name": name})
    return found


def _number_row(kind: str, key: str, value: float) -> dict[str, Any]:
    numbers = {"numel": 1, "mean": value, "var": math.nan, "norm": abs(value), "absmax": abs(value)}
    counts = {"zeros": int(not value), "nonfinite": int(not math.isfinite(value))}
    return {"name": "", "kind": kind, "key": key, **numbers, **counts, "histogram": None, "weight_norm": None}


def _norm_row(kind: str, norm: float, numel: int, nonfinite: int) -> dict[str, Any]:
    """An unsampled step measures only the norm."""
    known = {"numel": numel, "mean": None, "var": None, "norm": norm, "absmax": None, "zeros": None}
    return {
        "name": "",
        "kind": kind,
        "key": "",
        **known,
        "nonfinite": nonfinite,
        "histogram": None,
        "weight_norm": None,
    }


def _as_list(sampled: SampledRows, name: str) -> list[float]:
    column = sampled.columns[name]
    if name in ("numel", "zeros", "nonfinite"):
        return column.astype(numpy.int64).tolist()
    # Always the same NaN object, so that equal rows compare equal.
    return [value if value == value else math.nan for value in column.tolist()]


def _sampled_rows(place: dict[str, int | None], sampled: SampledRows) -> list[dict[str, Any]]:
    names = ("numel", "mean", "var", "norm", "absmax", "zeros", "nonfinite")
    columns = [_as_list(sampled, name) for name in names]
    weights = sampled.columns["weight_norm"].tolist()
    return [
        {
            **place,
            "name": name,
            "kind": kind,
            "key": key,
            **dict(zip(names, values, strict=True)),
            "histogram": [list(pair) for pair in reader.decades(histogram)],
            "weight_norm": weight if kind == "update" else None,
        }
        for (name, kind, key), histogram, weight, *values in zip(
            sampled.layout.series, sampled.histograms or (), weights, *columns, strict=True
        )
    ]
