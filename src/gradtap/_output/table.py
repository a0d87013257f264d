"""A trace as a table: the tree of calls, each with its gradient's size and its gain."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from gradtap._analysis import gradients
from gradtap._output.terminal import Lines, Part, fit
from gradtap._records import PassRecord, Side, TraceRecord
from gradtap._words import count, number, plain, relative, title

_BAR = 8
_MOST_PASSES = 4
_LONG = 60  # rows, above which a brief table folds repeated blocks


class Scale:
    """A logarithmic axis over some norms."""

    def __init__(self, norms: Sequence[float | None]) -> None:
        logs = [math.log10(norm) for norm in norms if norm and math.isfinite(norm)] or [0.0]
        self.high = math.ceil(max(logs))
        self.low = min(math.floor(min(logs)), self.high - 2)

    def bar(self, norm: float | None) -> Part:
        if not norm or not math.isfinite(norm):
            return " " * _BAR
        halves = max(1, round(2 * _BAR * (math.log10(norm) - self.low) / (self.high - self.low)))
        return ("█" * (halves // 2) + "▌" * (halves % 2)).ljust(_BAR), "blue"

    def __str__(self) -> str:
        return f"log scale, 1e{self.low} to 1e{self.high}"


@dataclass
class _Row:
    call: int
    depth: int
    folded: bool = False


def _rows(record: TraceRecord, backward: PassRecord | None, *, only_reached: bool) -> list[_Row]:
    depths: list[int] = []
    rows = []
    for index, call in enumerate(record.calls):
        depth = 0 if call.parent is None else depths[call.parent]
        shown = call.selected and not (only_reached and backward is not None and index not in backward.gradients)
        depths.append(depth + shown)
        if shown:
            rows.append(_Row(index, depth))
    return rows


def _fold_blocks(record: TraceRecord, rows: list[_Row]) -> list[_Row]:
    """Of siblings that differ only by a number in their name, open the first alone."""
    kept: list[_Row] = []
    seen = set()
    for row in rows:
        if kept and kept[-1].folded and row.depth > kept[-1].depth:
            continue
        call = record.calls[row.call]
        key = (call.parent, call.type, re.sub(r"\.?\d+$", "", call.name))
        row.folded = key in seen
        seen.add(key)
        kept.append(row)
    return kept


def _cell(backward: PassRecord | None, call: int, side: Side) -> tuple[float | None, Part]:
    norm = None if backward is None else gradients.norm(backward, call, side)
    if norm is None:
        unknown = backward is not None and gradients.distinct(backward, call, side)
        return None, (f"{'?' if unknown else '·':>8}", "dim")
    return norm, (f"{number(norm):>8}", "" if math.isfinite(norm) else "bold red")


def _table(lines: Lines, record: TraceRecord, backward: PassRecord | None, rows: list[_Row]) -> None:
    addresses = record.addresses()
    names = [plain(title(addresses[row.call])) for row in rows]
    if max(row.depth + cell_len(name) for row, name in zip(rows, names, strict=True)) > lines.width - 46:
        root = ""
        for position, row in enumerate(rows):  # the outermost call's name need not stand on every row
            root = names[position] if not row.depth else root
            names[position] = relative(names[position], root)
    marks = [
        "=" * bool(record.calls[row.call].passthrough) + "*" * (backward is not None and row.call in backward.replaced)
        for row in rows
    ]
    labels = [f"{name} {mark}".rstrip() for name, mark in zip(names, marks, strict=True)]
    types = [plain(record.calls[row.call].type) for row in rows]
    roomy = max(2 * row.depth + cell_len(label) for row, label in zip(rows, labels, strict=True)) < lines.width - 50
    step = 2 if roomy else 1
    indents = [min(step * row.depth, 16) for row in rows]
    room = lines.width - (4 * 9 + 1)
    longest = max(4, *(indent + cell_len(label) for indent, label in zip(indents, labels, strict=True)))
    type_width = min(max(6, *map(cell_len, types)), max(9, room - longest))
    name_width = min(longest, room - type_width)
    outputs = [
        _cell(backward, row.call, "tap" if record.calls[row.call].kind == "tap" else "grad_output") for row in rows
    ]
    scale = Scale([norm for norm, _ in outputs])
    head = (
        f"{fit('call', name_width)} {fit('module', type_width)} {'grad out':>8} {'':{_BAR}} {'gain':>8} {'params':>8}"
    )
    lines.add((head, "bold"))
    for row, label, kind, indent, (norm, output) in zip(rows, labels, types, indents, outputs, strict=True):
        gain = None if backward is None else gradients.gain(backward, row.call)
        lines.add(
            " " * indent + fit(label, name_width - indent, keep_end=True) + " ",
            (fit(kind, type_width) + " ", "dim"),
            output,
            " ",
            scale.bar(norm),
            (f" {'·':>8} ", "dim") if gain is None else f" {number(gain):>8} ",
            _cell(backward, row.call, "grad_params")[1],
        )
    legend = (
        f"grad out, params: norms of grad_output (bar: {scale}) and grad_params. gain: grad_input over grad_output."
    )
    keys = {"=": " = returns its own input.", "*": " * a hook replaced a gradient."}
    legend += "".join(text for sign, text in keys.items() if any(sign in mark for mark in marks))
    lines.wrap((legend + " ? not computed." * any("?" in cell[0] for _, cell in outputs), "dim"))


def write_tables(lines: Lines, record: TraceRecord, passes: Sequence[int], *, brief: bool = False) -> None:
    shown: Sequence[int | None] = passes[:_MOST_PASSES]
    for index in shown or [None]:
        backward = None if index is None else record.passes[index]
        rows = everything = _rows(record, backward, only_reached=len(record.passes) > 1)
        if backward is not None:
            _heading(lines, backward, index if len(record.passes) > 1 else None)
        if brief and len(rows) > _LONG:
            rows = _fold_blocks(record, rows)
        if rows:
            _table(lines, record, backward, rows)
        elif backward is not None:
            _leaves(lines, record, backward)
        if len(rows) < len(everything):
            hidden = count(len(everything) - len(rows), "call")
            lines.wrap(
                (f"{hidden} inside repeated blocks are folded; `gradtap report` on a saved trace has all.", "dim")
            )
        lines.blank()
    if len(passes) > _MOST_PASSES:
        lines.wrap(f"{count(len(passes) - _MOST_PASSES, 'more pass')}: print t.passes[k] to see one.")
        lines.blank()


def _heading(lines: Lines, backward: PassRecord, index: int | None) -> None:
    label = "Backward" if index is None else f"Backward {index}"
    if backward.site is None:
        lines.add((label, "bold"))
    else:
        lines.source(backward.site, indent=0, label=f"{label} at ")
    if backward.loss_scale != 1:
        lines.wrap(f"The loss was scaled by {number(backward.loss_scale)}; these are true units.")
    if backward.error:
        lines.wrap((f"It raised {backward.error.splitlines()[0]}", "red"))


def _leaves(lines: Lines, record: TraceRecord, backward: PassRecord) -> None:
    """With no call to show, show the leaf tensors that got a gradient."""
    leaves = [(record.values[value], stats) for value, stats in backward.totals.items()]
    leaves = [(value, stats) for value, stats in leaves if value.op is None]
    scale = Scale([stats.norm for _, stats in leaves])
    lines.add((f"{'tensor':24} {'entries':>10} {'grad':>8}", "bold"))
    for value, stats in reversed(leaves):
        name = fit(value.name or "(unnamed)", 24, keep_end=True)
        lines.add(f"{name} {stats.numel:>10,} {number(stats.norm):>8} ", scale.bar(stats.norm))
