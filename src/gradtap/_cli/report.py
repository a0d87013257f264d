"""What the commands print for a trace."""

import math
from collections import Counter, defaultdict
from typing import Literal

import numpy

from gradtap._analysis import gradients, outline
from gradtap._analysis.explain import PassIndex
from gradtap._analysis.folding import fold
from gradtap._analysis.split import norms
from gradtap._output.explanation import write_explanation
from gradtap._output.findings import tally, write_findings
from gradtap._output.split import write_split
from gradtap._output.table import write_table
from gradtap._output.terminal import Lines
from gradtap._records import FindingRecord, Site, SplitRecord, TraceRecord
from gradtap._trace import Trace
from gradtap._words import count

Sums = dict[Site | None, SplitRecord]  # by the line of a backward that ran several times
_SCREEN = 80  # lines
_AROUND_A_TABLE, _FEWEST_ROWS = 9, 30
_MOST_OTHER_PASSES = 4
_SHORT, _READABLE = 16, 45  # steps in an explanation
_MOST_OPS = 500  # in a pass that might fold into a short explanation
_MOST_TYPES_TRIED = 8


def _is_short(index: PassIndex) -> bool:
    return len(index.backward.steps) < _MOST_OPS and len(fold(index.path(None).items)) <= _SHORT


def _worth_explaining(record: TraceRecord, backward: int) -> int | None:
    """None (the whole pass) if that is short; else the first tap; else the model's most typical block."""
    index = PassIndex(record, record.passes[backward])
    if _is_short(index):
        return None
    reached = [call for call in sorted(index.backward.gradients) if gradients.reached(index.backward, call)]
    taps = [call for call in reached if record.calls[call].kind == "tap"]
    for call in [*taps[:1], *_typical_calls(index, reached)[:_MOST_TYPES_TRIED]]:
        if len(fold(index.path(call).items)) <= _READABLE:
            return call
    return None


def _typical_calls(index: PassIndex, reached: list[int]) -> list[int]:
    """The first call of each type of module: types that repeat come first, and then those with the most ops."""
    record = index.record
    ops_inside: Counter[int | None] = Counter(record.ops[step.op].call for step in index.backward.steps)
    for call in reversed(range(len(record.calls))):
        ops_inside[record.calls[call].parent] += ops_inside[call]
    ops_by_type: Counter[str] = Counter()
    first: dict[str, int] = {}
    for call in reached:
        if ops_inside[call] > 1 or len(reached) == 1:
            ops_by_type[record.calls[call].type] += ops_inside[call]
            first.setdefault(record.calls[call].type, call)
    counts = Counter(record.calls[call].type for call in reached)
    types = sorted(ops_by_type, key=lambda name: (counts[name] == 1 or name == "Sequential", -ops_by_type[name]))
    return [first[name] for name in types]


def _main_pass(record: TraceRecord, problems: list[FindingRecord]) -> int:
    """The one with trouble; else the longest that trains, as opposed to one that only computes a derivative."""

    def weight(index: int) -> tuple[bool, bool, int]:
        backward = record.passes[index]
        return bool(backward.error), backward.function == "backward", len(backward.steps)

    named = (finding.backward for finding in problems if finding.backward is not None)
    return next((index for index in named if index < len(record.passes)), max(range(len(record.passes)), key=weight))


def _explain_finding(lines: Lines, record: TraceRecord, backward: int, problems: list[FindingRecord]) -> None:
    """The steps of the first call that a finding names, if they are few enough to read."""
    index = PassIndex(record, record.passes[backward])
    calls = {address: call for call, address in enumerate(index.addresses)}
    for finding in problems:
        call: int | Literal["loss"] | None = calls.get(finding.where)
        if finding.where == "loss" and not finding.in_module:
            call = "loss"
        if call is not None and 0 < len(fold(index.path(call).items)) <= _READABLE:
            write_explanation(lines, record, call, [backward])
            return


def _write_other_passes(lines: Lines, record: TraceRecord, groups: list[list[int]]) -> None:
    for group in groups[:_MOST_OTHER_PASSES]:
        backward = record.passes[group[0]]
        label = f"backward {group[0]}" if len(group) == 1 else count(len(group), "more pass")
        if backward.site is None:
            lines.add(f"Not shown: {label}")
        else:
            lines.source(backward.site, indent=0, label=f"Not shown: {label} at ")
    if len(groups) > _MOST_OTHER_PASSES:
        lines.add(f"Not shown: {count(sum(map(len, groups[_MOST_OTHER_PASSES:])), 'more pass')}")
    lines.blank()


def _write_brief(lines: Lines, record: TraceRecord, problems: list[FindingRecord], room: int) -> None:
    main = _main_pass(record, problems)
    groups = outline.micro_batches(record)
    (shown,) = (group for group in groups if main in group)
    if any(finding.backward == main for finding in problems):  # a mean would hide what is wrong in this one
        shown = [main]
    others = Lines()
    _write_other_passes(others, record, [rest for group in groups if (rest := [k for k in group if k not in shown])])
    room -= len(others)
    write_table(lines, record, shown, max(_FEWEST_ROWS, room - len(lines) - _AROUND_A_TABLE))
    whole = Lines()
    if _is_short(PassIndex(record, record.passes[main])):
        write_explanation(whole, record, None, [main])
    fits = 0 < len(whole) <= room - len(lines)
    lines.extend(others)
    if fits:
        lines.extend(whole)
    else:
        _explain_finding(lines, record, main, problems)


def _write_splits(lines: Lines, record: TraceRecord, sums: Sums) -> None:
    """One for each line that ran a backward: of its passes' sum if that is known, and else of the largest part's."""
    by_site: dict[Site | None, dict[int, SplitRecord]] = defaultdict(dict)
    for number, backward in enumerate(record.passes):
        if backward.split is not None:
            by_site[backward.site][number] = backward.split
    for site, splits in list(by_site.items())[:_MOST_OTHER_PASSES]:
        shown = max(splits, key=lambda number: _largest_part(splits[number]))
        label = "The backward" if len(by_site) > 1 else ""
        if site in sums:
            label = f"Summed over the {len(splits)} passes"
        elif len(splits) > 1:
            label = f"Backward {shown}, which has the largest part of the {len(splits)} passes"
        if label:
            lines.wrap((f"{label} at {site.label}:" if site else f"{label}:", "dim"))
        write_split(lines, sums.get(site, splits[shown]))
    if record.split_by and record.passes and not by_site:
        lines.wrap(("Note: ", "bold"), "No gradient reached a module's parameter, so there is nothing to split.")


def _largest_part(split: SplitRecord) -> float:
    return math.inf if split.refusal else float(numpy.nan_to_num(norms(split), nan=math.inf).max())


def report(traced: Trace, heading: str, footer: str, *, full: bool, sums: Sums | None = None) -> Lines:
    """The verdict and the findings, then the table. With `full` every row and pass, and an explanation."""
    record, findings = traced._record, [finding._record for finding in traced.findings]
    problems = [finding for finding in findings if finding.severity != "note"]
    lines, end = Lines(), Lines()
    if findings:
        lines.wrap((heading, "bold"), tally(findings))
        write_findings(lines, findings)
    elif not record.passes:
        lines.wrap((heading, "bold"), "Nothing was checked.")
    elif traced._open is None:
        lines.wrap((heading, "bold"), ("No findings.", "green"))
    else:  # a fault of the loop shows only over several steps
        verdict = ("Nothing is wrong in this step alone.", "green")
        lines.wrap((heading, "bold"), verdict, " For the whole loop, use gradtap check.")
    lines.blank()
    traced._write_notes(lines)
    if sums or not full:
        _write_splits(end, record, sums or {})
    if footer:
        end.wrap((footer, "dim"))
    if full:
        traced._write_tables(lines, most=None)
        if record.passes:
            main = _main_pass(record, problems)
            write_explanation(lines, record, _worth_explaining(record, main), [main])
    elif record.passes:
        _write_brief(lines, record, problems, _SCREEN - len(end))
    else:
        write_table(lines, record, [], _SCREEN - len(lines) - _AROUND_A_TABLE)
    lines.extend(end)
    return lines
