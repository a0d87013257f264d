"""At which step, and in which layer, two runs first part."""

import math
from typing import NamedTuple

import numpy

from gradtap._analysis.compare import TOLERANCES, Difference, Pair, tolerance_of
from gradtap._analysis.ranks import OF_PARAMETERS, View
from gradtap._records import Side
from gradtap._store.reader import Floats, Indices, Key, RowLayout, Series
from gradtap._words import count, number

# A parameter's gradient below this share of the largest is rounding noise, so it and its update are not compared.
_NOISE = 1e-5


def _apart(a: Floats | float, b: Floats | float) -> Floats:
    """The relative difference. Two NaNs, or two infinities, agree."""
    with numpy.errstate(all="ignore"):
        difference = numpy.abs(a - b) / numpy.maximum(numpy.abs(a), numpy.abs(b))
    same = (a == b) | (~numpy.isfinite(a) & ~numpy.isfinite(b))
    return numpy.where(same, 0.0, numpy.nan_to_num(difference, nan=1.0))


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Two different numbers, with as many digits as it takes to see that."""
    texts, digits = (number(a), number(b)), 4
    while texts[0] == texts[1] and digits <= 17:
        texts, digits = (f"{a:,.{digits}g}", f"{b:,.{digits}g}"), digits + 1
    return texts


class _Pairing(NamedTuple):
    """The series that two layouts share, and their rows in each."""

    series: list[Series]
    rows_a: Indices
    rows_b: Indices


def _pairing(a: RowLayout, b: RowLayout) -> _Pairing:
    row_in_b = {series: row for row, series in enumerate(b.series)}
    rows_a = [row for row, series in enumerate(a.series) if series in row_in_b]
    common = [a.series[row] for row in rows_a]
    return _Pairing(common, numpy.array(rows_a, int), numpy.array([row_in_b[series] for series in common], int))


class _Norms(NamedTuple):
    """One sampled step in both runs: the shared series, their norms, and the relative differences of those."""

    series: list[Series]
    a: Floats
    b: Floats
    apart: Floats

    def ignore_noise(self) -> None:
        grads = {}
        for (name, kind, _), in_a, in_b in zip(self.series, self.a, self.b, strict=True):
            if kind == "param_grad":
                grads[name] = max(in_a, in_b)
        floor = _NOISE * max(grads.values(), default=0)
        self.apart[[kind in OF_PARAMETERS and grads.get(name, math.inf) < floor for name, kind, _ in self.series]] = 0


class _Comparison:
    def __init__(self, a: View, b: View) -> None:
        self._views = (a, b)
        self._sampled = sorted(set(a.sampled) & set(b.sampled), key=lambda key: (key[0], key[1] or 0))
        self._pairings: dict[tuple[RowLayout, RowLayout], _Pairing] = {}
        layouts = [view.norms(view.sampled[0]).layout for view in self._views if view.sampled]
        dtypes = [dtype for layout in layouts for dtype in layout.dtypes]
        self.result = Difference(tolerance=max(map(tolerance_of, dtypes), default=TOLERANCES["float32"]))
        if len(layouts) == 2:
            ours, theirs = ({name for name, kind, _ in layout.series if kind == "activation"} for layout in layouts)
            self.result.only = (sorted(ours - theirs), sorted(theirs - ours))

    def _norms(self, key: Key, *, complete: bool = False) -> _Norms:
        a, b = (view.complete(key) if complete else view.norms(key) for view in self._views)
        if (a.layout, b.layout) not in self._pairings:
            self._pairings[a.layout, b.layout] = _pairing(a.layout, b.layout)
        pairing = self._pairings[a.layout, b.layout]
        in_a, in_b = a.columns["norm"][pairing.rows_a], b.columns["norm"][pairing.rows_b]
        norms = _Norms(pairing.series, in_a, in_b, _apart(in_a, in_b))
        if not complete:  # a NaN may then only mean that the norm is not known
            norms.apart[numpy.isnan(in_a) | numpy.isnan(in_b)] = 0
        if norms.apart.max(initial=0) > self.result.tolerance:
            norms.ignore_noise()
        return norms

    def _step_differs(self, key: Key) -> str:
        a, b = (view.steps[key] for view in self._views)
        for what, in_a, in_b in (("loss", a.loss, b.loss), ("gradient's norm", a.norm, b.norm)):
            if in_a is not None and in_b is not None and in_a != in_b and _apart(in_a, in_b) > self.result.tolerance:
                text_a, text_b = _told_apart(in_a, in_b)
                return f"The {what} is {text_a} in A and {text_b} in B."
        return ""

    def run(self) -> Difference:
        result, sampled = self.result, set(self._sampled)
        for key in (key for key in self._views[0].steps if key in self._views[1].steps):
            why = self._step_differs(key)
            if why or (key in sampled and self._norms(key).apart.max(initial=0) > result.tolerance):
                step, optimizer = key
                result.step, result.optimizer, result.why, result.first = step, optimizer, why, ""
                later = next(((at, by) for at, by in self._sampled if by == optimizer and at >= step), None)
                if later is None:
                    result.why += " No sampled step follows, so the layer is not known."
                else:
                    self._name_layer(later, exact=later == key)
                return result
        if self._sampled:
            self._tabulate(self._norms(self._sampled[-1], complete=True))
        return result

    def _name_layer(self, key: Key, *, exact: bool) -> None:
        result = self.result
        norms = self._norms(key, complete=True)
        self._tabulate(norms)
        differing = [
            series for series, apart in zip(norms.series, norms.apart, strict=True) if apart > result.tolerance
        ]
        if not differing:
            result.why += f" At the next sample, step {key[0]:,}, no layer differs."
        elif not exact:
            name, kind, _ = norms.series[int(norms.apart.argmax())]
            result.first, result.first_kind = _module_of(name, kind), kind
            result.why += f" That step was not sampled; this layer differs most at the next sample, step {key[0]:,}."
        else:
            result.first, result.first_kind, why = _cause(differing)
            result.why += f" {why}"

    def _tabulate(self, norms: _Norms) -> None:
        rows = list(zip(norms.series, norms.a.tolist(), norms.b.tolist(), norms.apart.tolist(), strict=True))
        pairs: dict[str, Pair] = {}
        for (name, kind, _), in_a, in_b, apart in reversed(rows):
            if kind == "grad_output":
                pairs.setdefault(name, Pair(name, 0, (in_a, in_b), {})).differences["grad_output"] = apart
        sides: dict[str, Side] = {"grad_input": "grad_input", "param_grad": "grad_params"}
        for (name, kind, _), _, _, apart in rows:
            if kind in sides and (pair := pairs.get(_module_of(name, kind))):
                pair.differences[sides[kind]] = max(apart, pair.differences.get(sides[kind], 0.0))
        self.result.pairs = list(pairs.values())


def _module_of(name: str, kind: str) -> str:
    if kind in OF_PARAMETERS:
        return name.rpartition(".")[0]
    return name


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _cause(differing: list[Series]) -> tuple[str, str, str]:
    """A module, its kind of row, and why: the first output that differs; else the first backward; else an update.

    Rows are in order of entry.
    """

    def innermost(kinds: tuple[str, ...]) -> list[str]:
        names = list(dict.fromkeys(_module_of(name, kind) for name, kind, _ in differing if kind in kinds))
        return [name for name in names if not any(_is_inside(other, name) for other in names)]

    if outputs := innermost(("activation",)):
        return (
            outputs[0],
            "activation",
            "Its output is the first that differs, so its weights, its input or its code do.",
        )
    for kinds in (("grad_input",), ("grad_output", "tap"), ("param_grad",)):
        if sent := innermost(kinds):
            kind = next(kind for name, kind, _ in differing if kind in kinds and _module_of(name, kind) == sent[-1])
            return sent[-1], kind, "The forward agrees, and this is the first layer whose backward does not."
    return (
        innermost(("update",))[0],
        "update",
        "The gradients agree, but its update does not, so the optimizers differ.",
    )


def _trouble_in_further_steps(side: str, view: View, other: View) -> str:
    for key, step in view.steps.items():
        if key not in other.steps and not step.skipped:
            for what, value in (("loss", step.loss), ("gradient", step.norm)):
                if value is not None and not math.isfinite(value):
                    return f"At step {key[0]:,}, which only {side} has, the {what} is {number(value)}."
    return ""


def compare_runs(a: View, b: View) -> Difference:
    result = _Comparison(a, b).run()
    result.is_partial = any(result.only) or a.steps.keys() != b.steps.keys()
    result.beyond = _trouble_in_further_steps("B", b, a) or _trouble_in_further_steps("A", a, b)
    steps = [{step for step, _ in view.steps} for view in (a, b)]
    sampled = {step for step, _ in set(a.sampled) & set(b.sampled)}
    if result.first is not None:  # it stops at the first difference
        return result
    result.coverage = (
        f"Compared the loss and the gradient's norm in {len(steps[0] & steps[1]):,} of "
        f"{count(len(steps[0] | steps[1]), 'step')}, and the norms of {count(len(result.pairs), 'layer')} in "
        f"{len(sampled):,} of those."
    )
    return result
