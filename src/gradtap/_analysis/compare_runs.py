"""At which step, and in which layer, two runs first part."""

import math
from typing import Any

import numpy

from gradtap._analysis.compare import TOLERANCES, Difference, Pair
from gradtap._analysis.ranks import View
from gradtap._records import Side
from gradtap._store.reader import Key, Series
from gradtap._words import number

_NOISE = 1e-5  # of the largest parameter gradient: one that cancels to rounding, and its update, tell nothing


def _apart(a: Any, b: Any) -> Any:
    """The relative difference. Two NaNs, or two infinities, agree."""
    with numpy.errstate(all="ignore"):
        difference = numpy.abs(a - b) / numpy.maximum(numpy.abs(a), numpy.abs(b))
    same = (a == b) | (~numpy.isfinite(a) & ~numpy.isfinite(b))
    return numpy.where(same, 0.0, numpy.nan_to_num(difference, nan=1.0))


class _Comparison:
    def __init__(self, a: View, b: View) -> None:
        self._views = (a, b)
        self._sampled = sorted(set(a.sampled) & set(b.sampled), key=lambda key: (key[0], key[1] or 0))
        self._pairings: dict[Any, tuple[list[Series], Any, Any]] = {}
        layouts = [view.norms(view.sampled[0]).layout for view in self._views if view.sampled]
        tolerance = max((TOLERANCES.get(d, 0.3) for layout in layouts for d in layout.dtypes), default=1e-3)
        self.result = Difference(tolerance=tolerance)
        if len(layouts) == 2:
            ours, theirs = ([name for name, kind, _ in layout.series if kind == "activation"] for layout in layouts)
            self.result.only = (sorted({*ours} - {*theirs}), sorted({*theirs} - {*ours}))

    def _differences(self, key: Key, *, complete: bool = False) -> tuple[list[Series], Any, Any, Any]:
        a, b = (view.sample(key) if complete else view.norms(key) for view in self._views)
        if (a.layout, b.layout) not in self._pairings:
            theirs = {series: row for row, series in enumerate(b.layout.series)}
            common = [(series, row, theirs[series]) for row, series in enumerate(a.layout.series) if series in theirs]
            rows = (numpy.array([item[side] for item in common], int) for side in (1, 2))
            self._pairings[a.layout, b.layout] = ([item[0] for item in common], *rows)  # type: ignore[assignment]
        series, ours, theirs = self._pairings[a.layout, b.layout]
        x, y = a.columns["norm"][ours], b.columns["norm"][theirs]
        apart = _apart(x, y) if complete else numpy.where(numpy.isnan(x) | numpy.isnan(y), 0, _apart(x, y))
        if apart.max(initial=0) > self.result.tolerance:
            grads = {s[0]: max(p, q) for s, p, q in zip(series, x, y, strict=True) if s[1] == "param_grad"}
            floor = _NOISE * max(grads.values(), default=0)
            apart[[grads.get(s[0], math.inf) < floor and s[1] in ("param_grad", "update") for s in series]] = 0
        return series, x, y, apart

    def _step_differs(self, key: Key) -> str:
        a, b = (view.steps[key] for view in self._views)
        for what, x, y in (("loss", a.loss, b.loss), ("gradient's norm", a.norm, b.norm)):
            if x is not None and y is not None and x != y and _apart(x, y) > self.result.tolerance:
                return f"The {what} is {number(x)} in A and {number(y)} in B."
        return ""

    def run(self) -> Difference:
        result, sampled = self.result, set(self._sampled)
        for key in (key for key in self._views[0].steps if key in self._views[1].steps):
            why = self._step_differs(key)
            if why or (key in sampled and self._differences(key)[3].max(initial=0) > result.tolerance):
                result.step, result.why, result.first = key[0], why, ""
                later = next((k for k in self._sampled if k[1] == key[1] and k[0] >= key[0]), None)
                if later is None:
                    result.why += " No sampled step follows, so the layer is not known."
                else:
                    self._name_layer(later, exact=later == key)
                return result
        if self._sampled:
            self._tabulate(*self._differences(self._sampled[-1], complete=True))
        return result

    def _name_layer(self, key: Key, *, exact: bool) -> None:
        result = self.result
        series, x, y, apart = self._differences(key, complete=True)
        self._tabulate(series, x, y, apart)
        differing = [s for s, value in zip(series, apart, strict=True) if value > result.tolerance]
        if not differing:
            result.why += f" At the next sample, step {key[0]:,}, no layer differs."
        elif not exact:
            name, kind, _ = series[int(apart.argmax())]
            result.first = _module_of(name, kind)
            result.why += f" That step was not sampled; this layer differs most at the next sample, step {key[0]:,}."
        else:
            result.first, why = _cause(differing)
            result.why += f" {why}"

    def _tabulate(self, series: list[Series], x: Any, y: Any, apart: Any) -> None:
        pairs: dict[str, Pair] = {}
        for (name, kind, _), p, q, value in reversed(list(zip(series, x.tolist(), y.tolist(), apart, strict=True))):
            if kind == "grad_output":
                pairs.setdefault(name, Pair(name, 0, (p, q), {})).differences["grad_output"] = float(value)
        for (name, kind, _), value in zip(series, apart.tolist(), strict=True):
            side: Side = "grad_input" if kind == "grad_input" else "grad_params"
            if kind in ("grad_input", "param_grad") and (pair := pairs.get(_module_of(name, kind))):
                pair.differences[side] = max(value, pair.differences.get(side, 0.0))
        self.result.pairs = list(pairs.values())


def _module_of(name: str, kind: str) -> str:
    return name.rpartition(".")[0] if kind in ("param_grad", "update") else name


def _cause(differing: list[Series]) -> tuple[str, str]:
    """The first output that differs; else the first backward; else an update. Rows are in order of entry."""

    def innermost(kinds: tuple[str, ...]) -> list[str]:
        names = list(dict.fromkeys(_module_of(name, kind) for name, kind, _ in differing if kind in kinds))
        return [n for n in names if not any(o != n and (not n or o.startswith(f"{n}.")) for o in names)]

    if outputs := innermost(("activation",)):
        return outputs[0], "Its output is the first that differs, so its weights, its input or its code do."
    if sent := innermost(("grad_input",)) or innermost(("grad_output", "tap")) or innermost(("param_grad",)):
        return sent[-1], "The forward agrees, and this is the first layer whose backward does not."
    return innermost(("update",))[0], "The gradients agree, but its update does not, so the optimizers differ."


def compare_runs(a: View, b: View) -> Difference:
    return _Comparison(a, b).run()
