"""Where in a trace the evidence for a finding lies."""

import functools
import re
from typing import NamedTuple

from gradtap._analysis import gradients
from gradtap._records import FindingRecord, Site, TraceRecord

# Faults of the loop. Their line has no op, and what a trace holds of them is the parameters' gradients.
_OF_THE_LOOP = frozenset({"stale", "discarded", "scaling", "untrained", "diverging", "rank"})
# These give the call and the line of one op. Other kinds may only share their line with an op, so must name it too.
_AT_AN_OP = frozenset({"vanishing", "exploding", "dead", "spike", "skipped"})
_OF_THE_FORWARD = frozenset({"mixing", "lookahead"})  # they name the whole model, and a line in it
_OF_A_STOPPED_PASS = frozenset({"raised", "freed", "overwritten"})


class Spot(NamedTuple):
    backward: int
    call: int | None = None  # None stands for the code outside the model
    op: int | None = None
    parameter: str | None = None  # set, if only to "", where the evidence is among the parameters' gradients


def _line(site: Site | None) -> tuple[str, int] | None:
    return None if site is None else (site.file, site.line)


def _lines(finding: FindingRecord) -> list[tuple[str, int]]:
    return [(site.file, site.line) for site in (finding.site, *(site for _, site in finding.related)) if site]


class Locator:
    def __init__(self, record: TraceRecord) -> None:
        self._record = record

    def evidence(self, finding: FindingRecord) -> Spot | None:
        passes = range(len(self._record.passes))
        if not passes:
            return None
        if finding.backward is not None and finding.backward in passes:
            passes = range(finding.backward, finding.backward + 1)
        call = self._call_named(finding)
        if finding.kind not in _OF_THE_LOOP and (found := self._op(finding, call, passes)):
            return found
        if finding.kind in _OF_THE_FORWARD and (found := self._call_on_line(finding, passes)):
            return found
        for backward in reversed(passes):
            if finding.where in self._record.passes[backward].params:
                return Spot(backward, call, parameter=finding.where)
        fullest = max(reversed(passes), key=lambda index: len(self._record.passes[index].gradients))
        raised = [index for index in passes if self._record.passes[index].error]
        if raised and finding.kind in _OF_A_STOPPED_PASS:
            return Spot(raised[0], call)
        if call is not None:
            reached = (index for index in passes if gradients.reached(self._record.passes[index], call))
            return Spot(next(reached, fullest), call)
        if finding.where == "loss" or finding.kind == "loss" or not self._record.passes[fullest].params:
            return Spot(fullest)
        return Spot(fullest, parameter="")

    @functools.cached_property
    def _calls(self) -> dict[str, int]:
        """By address and by name. Where a tap has a module's name, it is the module."""
        found: dict[str, int] = {}
        calls = sorted(enumerate(self._record.calls), key=lambda item: item[1].kind == "tap")
        addresses = self._record.addresses()
        for index, call in calls:
            found.setdefault(addresses[index], index)
            found.setdefault(call.name, index)
        return found

    def _call_named(self, finding: FindingRecord) -> int | None:
        """The call that `where` names, or for a parameter or an idle module the nearest one around it."""
        name = finding.where
        if not name or (name == "loss" and not finding.in_module):
            return None
        while name not in self._calls and "." in name:
            name = name.rpartition(".")[0]
        if name not in self._calls and finding.where.partition(".")[0] in self._record.idle:
            name = ""
        return self._calls.get(name)

    def _call_on_line(self, finding: FindingRecord, passes: range) -> Spot | None:
        """The call that ran the first of the finding's lines that has ops."""
        for line in _lines(finding):
            for backward in passes:
                for step in reversed(self._record.passes[backward].steps):
                    op = self._record.ops[step.op]
                    if _line(op.site) == line:
                        return Spot(backward, op.call)
        return None

    def _op(self, finding: FindingRecord, call: int | None, passes: range) -> Spot | None:
        """The op that the finding records, or else the likeliest one on its lines."""
        ops = self._record.ops
        ran = [(backward, step.op) for backward in passes for step in self._record.passes[backward].steps]
        if finding.op is not None and finding.op < len(ops):
            backward = next((backward for backward, op in ran if op == finding.op), None)
            if backward is None:  # no gradient came to it
                return Spot(passes[0], ops[finding.op].call)
            return Spot(backward, ops[finding.op].call, finding.op)
        lines = _lines(finding)
        words = set(re.findall(r"\w+", finding.cause))
        suspects = []
        for backward, index in ran:
            op = ops[index]
            if _line(op.site) not in lines:
                continue
            is_named, is_on_first_line = op.name in words, _line(op.site) == lines[0]
            is_in_call = op.call == call or (finding.where == "" and op.call == self._calls.get(""))
            if finding.kind in _AT_AN_OP:
                is_suspect = is_in_call and is_on_first_line
            else:
                is_suspect = is_named and (is_in_call or finding.kind not in _OF_A_STOPPED_PASS)
            if is_suspect:
                suspects.append(((is_named, is_in_call, is_on_first_line), Spot(backward, op.call, index)))
        return max(suspects, key=lambda suspect: suspect[0])[1] if suspects else None
