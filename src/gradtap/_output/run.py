"""A run as text: what it covers, its curves, and each layer's gradient over time."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy

from gradtap._analysis.layer_depth import layers
from gradtap._analysis.ranks import Step, View, joined, joint
from gradtap._errors import listed
from gradtap._output import run_split
from gradtap._output.terminal import Lines, Part, fit, number_cell, spread_evenly
from gradtap._store.reader import Floats, Indices, Key, RowLayout, SampledRows
from gradtap._words import count, number, title

T = TypeVar("T")
_LEVELS = "▁▂▃▄▅▆▇█"
_WIDTH = 18  # of a curve
_NUMBERS_WIDTH = 37  # of a row without its name and its curve
_MOST_LAYERS = 40
_MOST_TABLES = 4
_FEW = 3  # names in a sentence
_MISSING = -1.0  # in place of a norm
_NUMBERED = re.compile(r"((?:.*?\.)??(?:[^.]*\D)?\d+)(\..*)?")  # up to a block's number, and the part of that block


def _spark(values: Sequence[float] | Floats) -> Part:
    """On a log scale where it can be. Each character shows the largest value of its stretch, and ! a NaN or inf."""
    peaks = numpy.array([part.max() for part in numpy.array_split(numpy.asarray(values), min(_WIDTH, len(values)))])
    finite = peaks[numpy.isfinite(peaks)]
    if len(finite) and finite.min() >= 0 and finite.max() > 0:
        peaks = numpy.log10(numpy.maximum(peaks, finite[finite > 0].min()))
        low = peaks[numpy.isfinite(peaks)].min()
        span = max(1.0, peaks[numpy.isfinite(peaks)].max() - low)  # so that noise doesn't look like a trend
    else:
        low, span = finite.min(initial=0), (finite.max(initial=0) - finite.min(initial=0)) or 1.0
    top = len(_LEVELS) - 1
    marks = (_LEVELS[round(top * (peak - low) / span)] if math.isfinite(peak) else "!" for peak in peaks)
    return "".join(marks).ljust(_WIDTH), "blue"


def _curve(lines: Lines, label: str, width: int, values: Sequence[float] | Floats, extra: str = "") -> None:
    first, last = number_cell(values[0]), number_cell(values[-1])
    lines.add(_label(label, width), " ", first, " ", _spark(values), last, " ", extra)


def _label(name: str, width: int) -> str:
    """A long name loses its start, but never its block's number."""
    match = _NUMBERED.fullmatch(name)
    if len(name) <= width or match is None or not match[2]:
        return fit(name, width, keep_end=True)
    block = match[1].rpartition(".")[2]
    return fit(f"{block}{fit(match[2], width - len(block), keep_end=True)}", width)


def describe(view: View) -> str:
    if not view.steps:
        return "No step has been recorded yet."
    steps = [step for step, _ in view.steps]
    sampled = {step for step, _ in view.sampled}
    text = f"Steps {steps[0]:,} to {steps[-1]:,}, {len(sampled):,} of them sampled"
    if len(view.store.ranks) > 1:
        text += f", on {len(view.store.ranks)} ranks"
    if (stages := max(header.stages for header in view.store.headers)) > 1:
        text += f" in {stages} pipeline stages"
    if restarts := [f"{step:,}" for step in sorted(view.store.restarts)]:
        text += f". Restarted at step{'s' * (len(restarts) > 1)} {listed(restarts, quote=False)}"
    if view.store.dropped:
        text += f". Left out: {count(len(view.store.dropped), 'step')} of an earlier attempt"
    return f"{text}."


def write_heading(lines: Lines, view: View) -> None:
    store = view.store
    lines.wrap((f"Run in {store.folder}. ", "bold"), describe(view))
    if store.is_mixed:
        mixed = "Two jobs wrote to this folder at one time, so these numbers mix theirs. Give each its own folder."
        lines.wrap(("Warning: ", "bold yellow"), mixed)
    if store.damaged:
        lines.wrap(f"{count(store.damaged, 'damaged line')} left out, as from a full disk.")
    for why, step in store.left_out.items():
        lines.wrap((f"From step {step:,}: ", "bold"), why)
    lines.blank()


def write_tables(lines: Lines, view: View) -> None:
    teams = view.teams()
    has_estimates = False
    for team in teams[:_MOST_TABLES]:
        lines.blank()
        if team == [None] and len(teams) > 1:
            lines.add(("No optimizer", "bold"))
        elif len(teams) > 1 or len(team) > 1:
            lines.add((f"Optimizer{'s' * (len(team) > 1)} {listed(list(map(str, team)), quote=False)}", "bold"))
        has_estimates |= _write_team(lines, view, team)
    lines.blank()
    if len(teams) > _MOST_TABLES:
        lines.wrap(f"{count(len(teams) - _MOST_TABLES, 'more optimizer')} are in run.rows() and on the page.")
    legend = (
        "Each bar is the peak of its stretch, on the row's own log scale; ! is NaN or inf. An update is the last "
        "sampled change of a parameter, relative to it."
    )
    lines.wrap((legend + " ~ marks an estimate from a fixed subset of a large weight." * has_estimates, "dim"))


def _write_team(lines: Lines, view: View, team: list[int | None]) -> bool:
    """Of optimizers that step from the same backward. It says whether an estimate was shown."""
    steps: dict[int, list[Step]] = defaultdict(list)
    samples: dict[int, list[Key]] = defaultdict(list)
    for key, step in view.steps.items():
        if key[1] in team:
            steps[key[0]].append(step)
    for key in view.sampled:
        if key[1] in team:
            samples[key[0]].append(key)
    # A live run's last step may lack an optimizer yet.
    whole = [together for together in steps.values() if len(together) == len(team)] or list(steps.values())
    sampled = [keys for keys in samples.values() if len(keys) == len(team)] or list(samples.values())
    curves = _layer_curves([joined([view.norms(key) for key in keys]) for keys in sampled])
    sections = _sections(list(curves))
    splits = [[view.splits[key] for key in keys] for keys in sampled if view.splits.keys() >= set(keys)]
    labels = [label for members in sections.values() for label in members]
    width = min(max([16, *map(len, [*labels, *run_split.curves(splits)])]), lines.width - _WIDTH - _NUMBERS_WIDTH)
    lines.add((f"{'':{width}} {'first':>8} {'over time':{_WIDTH}}{'last':>8}", "bold"))
    for label, values in (_step_curves(whole) | run_split.curves(splits)).items():
        _curve(lines, label, width, values)
    if not sampled:
        return False
    last = joined([view.complete(key) for key in sampled[-1]])
    updates = _updates(last)
    if curves:
        lines.add((f"{fit('norm of grad out', width)} {'':{_WIDTH + 7}} {'update: weight':>18} {'bias':>8}", "bold"))
    for heading, members in sections.items():
        if heading:
            lines.add((fit(heading, lines.width, keep_end=True), "dim"))
        for label, name in members.items():
            _curve(lines, label, width, curves[name], _update_cells(name, updates))
    if len(labels) < len(curves):
        lines.wrap((f"{len(labels)} of {len(curves):,} layers; `gradtap report --html FILE` shows all.", "dim"))
    _write_extremes(lines, last, updates)
    run_split.write_remarks(lines, splits)
    return bool(last.estimated)


def _step_curves(steps: list[list[Step]]) -> dict[str, list[float]]:
    curves = {
        "loss": [together[0].loss for together in steps if together[0].loss is not None],
        "gradient norm": _whole_norms([[step.norm for step in together] for together in steps]),
    }
    applied = _whole_norms([[step.applied for step in together] for together in steps])
    pairs = ((step.norm, step.applied) for together in steps for step in together)
    if any(was and now is not None and abs(now - was) > 1e-2 * was for was, now in pairs):
        curves["  as applied"] = applied
    rates = [[rate for step in together for rate in step.rates if rate is not None] for together in steps]
    series = list(zip(*(row for row in rates if len(row) == len(rates[-1])), strict=True))
    distinct = list(dict.fromkeys(series))[:_FEW]
    for column in distinct:
        curves["learning rate" + f" {series.index(column)}" * (len(distinct) > 1)] = list(column)
    return {label: values for label, values in curves.items() if values}


def _whole_norms(steps: list[list[float | None]]) -> list[float]:
    known = ([norm for norm in norms if norm is not None] for norms in steps)
    return [joint(norms) for norms in known if norms]


def _layer_curves(history: list[SampledRows]) -> dict[str, Floats]:
    """By layer, its norm of grad_output in the sampled steps that have it."""
    if not history:
        return {}
    # The very last step may lack some layers, so they come from the fullest of the last few.
    fullest = max((sampled.layout for sampled in reversed(history[-8:])), key=lambda layout: len(layers(layout)))
    wanted = [fullest.series[row] for row in layers(fullest)[::-1]]
    rows: dict[RowLayout, Indices] = {}
    for layout in {sampled.layout for sampled in history}:
        places = {series: row for row, series in enumerate(layout.series)}
        rows[layout] = numpy.array([places.get(series, -1) for series in wanted], int)  # -1 picks the appended _MISSING
    table = numpy.array([numpy.append(sampled.columns["norm"], _MISSING)[rows[sampled.layout]] for sampled in history])
    return {name: column[column != _MISSING] for (name, _, _), column in zip(wanted, table.T, strict=True)}


def _sections(names: list[str]) -> dict[str, dict[str, str]]:
    """By heading, the labels and names of the layers to show. A part that blocks share has a section of its own."""
    by_part: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        match = _NUMBERED.fullmatch(name)
        if match and match[2]:
            by_part[re.sub(r"\d+$", "*", match[1]) + match[2]][match[1]] = name
    shared = {heading: members for heading, members in by_part.items() if len(members) > 1}
    in_blocks = {name for members in shared.values() for name in members.values()}
    others = {title(name): name for name in names if name not in in_blocks}
    room = _MOST_LAYERS - min(len(others), _MOST_LAYERS // 4) if shared else _MOST_LAYERS
    sections = {"": _some(others, _MOST_LAYERS // 4 if shared else room)}
    for heading, members in _some(shared, room // 2).items():
        sections[heading] = _some(members, max(2, room // len(shared)))
    return sections


def _some(items: dict[str, T], most: int) -> dict[str, T]:
    pairs = list(items.items())
    return dict(pairs[place] for place in spread_evenly(len(pairs), most)) if len(pairs) > most else items


@dataclass
class _Update:
    name: str
    numel: float
    size: float
    is_relative: bool  # else its weight was all zeros
    is_estimate: bool

    @property
    def is_bias(self) -> bool:
        return "bias" in self.name.rpartition(".")[2]

    def __str__(self) -> str:
        return "~" * self.is_estimate + number(self.size)


def _updates(sampled: SampledRows) -> list[_Update]:
    columns = (sampled.columns[name].tolist() for name in ("numel", "norm", "weight_norm"))
    return [
        _Update(series[0], numel, norm, bool(weight), series in sampled.estimated)
        for series, numel, norm, weight in zip(sampled.layout.series, *columns, strict=True)
        if series[1] == "update"
    ]


def _update_cells(layer: str, updates: list[_Update]) -> str:
    """Of the layer's largest weight, and of its largest bias."""
    own = [update for update in updates if not layer or update.name.startswith(f"{layer}.")]
    kinds = ([update for update in own if update.is_bias is is_bias] for is_bias in (False, True))
    largest = (max(found, key=lambda update: update.numel, default="·") for found in kinds)
    return " ".join(f"{update!s:>8}" for update in largest)


def _write_extremes(lines: Lines, sampled: SampledRows, updates: list[_Update]) -> None:
    peaks: dict[float, str] = {}  # a container has the output of a layer inside it, which comes later
    for (name, kind, _), peak in zip(sampled.layout.series, sampled.columns["absmax"].tolist(), strict=True):
        if kind == "activation" and not math.isnan(peak):
            if peak not in peaks or not peaks[peak] or name.startswith(f"{peaks[peak]}."):
                peaks[peak] = name
    moves = [update for update in updates if update.is_relative and not (update.is_bias or math.isnan(update.size))]
    moves.sort(key=lambda update: update.size)
    few = min(_FEW, len(moves) // 2)
    sentences = {
        "Largest activations: ": [f"{title(peaks[peak])} {number(peak)}" for peak in sorted(peaks)[::-1][:_FEW]],
        "Weights that move least: ": [f"{update.name} {update}" for update in moves[:few]],
        "Weights that move most: ": [f"{update.name} {update}" for update in moves[::-1][:few]],
    }
    lines.blank()
    for label, items in sentences.items():
        if items:
            lines.wrap((label, "bold"), ", ".join(items), hang=2)
