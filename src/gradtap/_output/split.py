"""A split as text: the terms by layer with their cosines, or the samples with the largest shares."""

import math
from collections.abc import Iterator, Sequence

import numpy

from gradtap._analysis import split as analysis
from gradtap._output.terminal import Lines, Part, fit, number_cell
from gradtap._records import SplitRecord
from gradtap._words import count, number

MOST_LAYERS = 24
_MOST_SAMPLES = 10
_MEDIAN = ("  their median norm, and their shares together", "dim")
_CELL = 10  # the width of a column of numbers


def refusal(record: SplitRecord) -> str:
    return f"The pass could not be split by {record.by}: {record.refusal}."


def write_split(lines: Lines, record: SplitRecord, *, full: bool = False) -> None:
    if record.refusal:
        lines.wrap(("Note: ", "bold"), refusal(record))
    elif record.by == "terms":
        _write_terms(lines, record, full=full)
    else:
        _write_samples(lines, record, full=full)
    lines.blank()


def _cell(value: float | None) -> Part:
    if value is None:
        return f"{'-':>{_CELL}}"
    text, style = number_cell(value)
    return f"{text:>{_CELL}}", style


def _share_cell(share: float) -> Part:
    return f"{round(share, 3) + 0.0:>{_CELL}.1%}" if math.isfinite(share) else f"{'-':>{_CELL}}"


def _heads(*titles: str) -> str:
    return "".join(f"{title:>{_CELL}}" for title in titles)


def _write_terms(lines: Lines, record: SplitRecord, *, full: bool) -> None:
    names, norms = [term.name for term in record.terms], analysis.norms(record).tolist()
    width = min(max(len("term"), *map(len, names)), lines.width - 3 * _CELL - 20)
    lines.add((f"The gradient by term: {count(len(names), 'term')}", "bold"))
    lines.add((fit("term", width) + _heads("value", "norm", "share") + "  line", "dim"))
    for term, norm, share in zip(record.terms, norms, analysis.shares(record).tolist(), strict=True):
        line = ("  " + term.site.label if term.site else "", "cyan")
        lines.add(fit(term.name, width), _cell(term.value), _cell(norm), _share_cell(share), line)
    if len(names) > 1:
        _write_layers(lines, record, names, full=full)
        cosines = analysis.cosines(analysis.pairs(record))
        rows = {name: list(map(_cosine_cell, row)) for name, row in zip(names, cosines.tolist(), strict=True)}
        _write_columns(lines, "cosines", names, rows)
    lines.blank()
    for remark in analysis.remarks(names, norms, analysis.shared_pairs(record)):
        lines.wrap((remark, "yellow"), hang=2)


def _cosine_cell(cosine: float) -> Part:
    if math.isnan(cosine):
        return _cell(None)
    return f"{cosine:>{_CELL}.2f}", "yellow" if cosine < analysis.OPPOSED else ""


def _write_layers(lines: Lines, record: SplitRecord, names: list[str], *, full: bool) -> None:
    rows = {}
    for layer, members in analysis.by_layer(record, len(record.products) if full else MOST_LAYERS).items():
        rows[layer] = [_cell(norm or None) for norm in analysis.norms(record, members).tolist()]
        if len(names) == 2:
            rows[layer].append(_cosine_cell(float(analysis.cosines(analysis.pairs(record, members))[0, 1])))
    _write_columns(lines, "norm by layer", [*names, "cosine"] if len(names) == 2 else names, rows)


def _write_columns(lines: Lines, corner: str, heads: Sequence[str], rows: dict[str, list[Part]]) -> None:
    """As many columns side by side as fit, and the others below."""
    width = min(max(len(corner), *map(len, rows)), lines.width // 2)
    widths = [min(max(_CELL, len(head) + 2), (lines.width - width) // 2) for head in heads]
    start = 0
    while start < len(heads):
        fitting = int(numpy.searchsorted(numpy.cumsum(widths[start:]), lines.width - width, side="right"))
        columns = range(start, start + max(1, fitting))
        lines.blank()
        titles = "".join(f"{fit(heads[n], widths[n] - 2).rstrip():>{widths[n]}}" for n in columns)
        lines.add((fit(corner, width) + titles, "dim"))
        for name, cells in rows.items():
            parts = [part for n in columns for part in (" " * (widths[n] - _CELL), cells[n])]
            lines.add(fit(name, width, keep_end=True), *parts)
        start = columns.stop


def _write_samples(lines: Lines, record: SplitRecord, *, full: bool) -> None:
    norms, shares = analysis.norms(record), analysis.shares(record)
    ranked, largest_in = analysis.ranked(record), analysis.largest_in(record)
    shown = ranked if full or len(ranked) <= _MOST_SAMPLES + 2 else ranked[:_MOST_SAMPLES]
    lines.add((f"The gradient by sample: {count(record.samples, 'sample')}, the largest shares first", "bold"))
    lines.add((f"{'sample':>8}" + _heads("norm", "share") + "  largest in", "dim"))
    for part in [*shown, *[record.samples] * record.has_rest]:
        name = "rest" if part == record.samples else str(part)
        where = fit(largest_in[part], lines.width - 10 - 2 * _CELL, keep_end=True)
        lines.add(f"{name:>8}", _cell(float(norms[part])), _share_cell(float(shares[part])), "  ", where)
    if others := ranked[len(shown) :]:
        together = _share_cell(float(shares[others].sum()))
        lines.add(f"{f'{len(others):,} more':>8}", _cell(float(numpy.median(norms[others]))), together, _MEDIAN)
    lines.blank()
    for sentence in on_samples(record):
        lines.wrap(sentence)
    if record.note:
        lines.wrap(("Note: ", "bold"), record.note)


def on_samples(record: SplitRecord) -> Iterator[str]:
    if record.has_rest:
        yield "The rest belongs to no sample, as a penalty on the weights does."
    if record.noise_scale is not None and not math.isnan(record.noise_scale):
        yield f"{noise_sentence(record.noise_scale)} One batch gives only a rough estimate."


def noise_sentence(scale: float) -> str:
    if math.isinf(scale):
        return "Noise scale: too large to tell, since no common direction shows among the samples."
    return f"Noise scale: {number(scale)}. Batches of more samples than that save few steps."
