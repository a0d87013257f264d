"""A page's data: its headline, its findings, and each side."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from gradtap._analysis import sourceless
from gradtap._analysis.compare import Difference
from gradtap._analysis.ranks import View
from gradtap._findings import headline, related_lines
from gradtap._output.comparison import verdict
from gradtap._output.page.data import Data, SideData, site_data
from gradtap._output.page.runs import run_data
from gradtap._output.page.traces import trace_data
from gradtap._records import FindingRecord, TraceRecord
from gradtap._words import count, plain, title

_MOST_FINDINGS = 200
_MOST_UNPAIRED = 8
_MOST_PAIRS = 50_000
_SEVERITIES = ("error", "warning", "note")


class _Headline(NamedTuple):
    text: str
    level: str  # "error", "warning", "note" where it is neither good news nor bad, or "good"


def of_traces(
    traces: list[tuple[TraceRecord, list[FindingRecord]]],
    difference: Difference | None,
    files: Sequence[PurePath],
    *,
    source: bool,
) -> Data:
    if not source:
        aliases = sourceless.aliases_in_traces([record for record, _ in traces])
        traces = [(sourceless.trace(record, aliases), _sourceless(findings, aliases)) for record, findings in traces]
        difference = difference and sourceless.difference(difference, aliases)
    sides = [trace_data(record, findings, difference, 1 / len(traces)) for record, findings in traces]
    for side, name in zip(sides, _telling_ends([file.parts for file in files]), strict=False):
        side.data["name"] = plain(name)
    return _content("trace", sides, [findings for _, findings in traces], difference)


def of_runs(runs: list[tuple[View, list[FindingRecord]]], difference: Difference | None, *, source: bool) -> Data:
    aliases: sourceless.Aliases = {}
    if not source:
        aliases = sourceless.aliases_in_runs([view for view, _ in runs])
        runs = [(view, _sourceless(findings, aliases)) for view, findings in runs]
        difference = difference and sourceless.difference(difference, aliases)
    sides = [run_data(view, findings, difference, 1 / len(runs), aliases) for view, findings in runs]
    for side, name in zip(sides, _telling_ends([view.store.folder.parts for view, _ in runs]), strict=True):
        side.data["name"] = plain(name)
    return _content("run", sides, [findings for _, findings in runs], difference)


def _sourceless(findings: list[FindingRecord], aliases: sourceless.Aliases) -> list[FindingRecord]:
    return [sourceless.finding(finding, aliases) for finding in findings]


def _telling_ends(paths: list[tuple[str, ...]]) -> list[str]:
    """Of each path, as few of its last parts as tell it from the others."""
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return ["/".join(path[-length:]) for path in paths]


def _content(
    kind: str, sides: list[SideData], findings: list[list[FindingRecord]], difference: Difference | None
) -> Data:
    listed = [
        (finding, side, evidence)
        for side, found in enumerate(findings)
        for finding, evidence in zip(found, sides[side].evidence, strict=True)
    ]
    listed.sort(key=lambda item: _SEVERITIES.index(item[0].severity))
    headlines = [_headline(side, found) for side, found in zip(sides, findings, strict=True)]
    heading = headlines[0] if difference is None else _headline_of_two(headlines, difference)
    return {
        "kind": kind,
        "headline": heading._asdict(),
        "sides": [side.data for side in sides],
        "findings": [_finding(*item) for item in listed[:_MOST_FINDINGS]],
        "unlisted": max(0, len(listed) - _MOST_FINDINGS),
        "difference": None if difference is None else _difference(difference),
    }


def _headline(side: SideData, findings: list[FindingRecord]) -> _Headline:
    totals = Counter(finding.severity for finding in findings)
    tally = ", ".join(count(totals[level], level) for level in ("error", "warning", "note") if totals[level])
    failure = side.failure
    if not failure and any(finding.kind == "raised" and finding.severity == "note" for finding in findings):
        failure = "The program failed"
    if failure:
        return _Headline(f"{failure}: {tally}" if tally else failure, "error")
    if tally:
        return _Headline(tally, next(level for level in _SEVERITIES if level in totals))
    if side.data.get("passes") == []:
        return _Headline("No backward pass was recorded", "note")
    if side.data.get("tracks") == []:
        return _Headline("No step has been recorded yet", "note")
    return _Headline("No findings", "good")


def _headline_of_two(sides: list[_Headline], difference: Difference) -> _Headline:
    if difference.first is not None:
        text, level = "A and B differ", "warning"
    elif difference.beyond:
        text, level = "A and B agree only as far as both go", "error"
    elif difference.is_partial:
        text, level = "A and B agree in what both have", "note"
    else:
        text, level = "A and B agree", "good"
    for letter, side in zip("AB", sides, strict=True):
        if side.level in ("error", "warning"):
            text += f" · {letter}: {side.text}"
            level = "error" if level == "error" else side.level
    return _Headline(text, level)


def _difference(difference: Difference) -> Data:
    only = []
    for addresses in difference.only:
        names = [plain(title(address)) for address in addresses[:_MOST_UNPAIRED]]
        if len(addresses) > len(names):
            names.append(f"and {len(addresses) - len(names):,} more")
        only.append(names)
    passes = [pair.backward for pair in difference.at_first() if max(pair.differences.values()) > difference.tolerance]
    is_named = difference.first is not None and difference.is_placed
    return {
        "first": plain(difference.first or "") if is_named else None,
        "firstIsTap": difference.first_is_tap,
        "firstKind": difference.first_kind,
        "pass": passes[0] if passes else None,
        "step": difference.step,
        "optimizer": difference.optimizer,
        "tolerance": difference.tolerance,
        "text": plain(verdict(difference)),
        "only": only,
        "apart": [
            [pair.backward, plain(pair.address), pair.is_tap, max(pair.differences.values())]
            for pair in difference.pairs[:_MOST_PAIRS]
        ],
    }


def _finding(finding: FindingRecord, side: int, evidence: Data | None) -> Data:
    texts = {key: plain(getattr(finding, key)) for key in ("kind", "severity", "where", "cause", "affects", "mend")}
    return {
        **texts,
        "side": side,
        "headline": plain(headline(finding)).partition(": ")[2],
        "step": finding.step,
        "evidence": evidence,
        "site": site_data(finding.site),
        "related": [{"role": plain(role), "site": site_data(site)} for role, site in related_lines(finding)],
        "saved": [plain(name) for name in finding.saved],
    }
