"""For a page without source: takes out the names that gradtap read from the program's lines.

The lines' own text is dropped later, by `jsonable`.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gradtap._analysis.compare import Difference
from gradtap._records import CallRecord, FindingRecord, TraceRecord

_VARIABLE = re.compile(r" \(`[\w.]+`\)")  # as in "the result of add (`hidden`)"
Traces = list[tuple[TraceRecord, list[FindingRecord]]]


def traces(sides: Traces, difference: Difference | None) -> tuple[Traces, Difference | None]:
    """A tap that took its variable's name is numbered instead, alike on both sides."""
    variables = dict.fromkeys(name for record, _ in sides for name in _named_by_variable(record))
    aliases = {name: f"tap{number}" for number, name in enumerate(variables, 1)}
    cleaned = []
    for record, findings in sides:
        modules = {call.name for call in record.calls if call.kind != "tap"} | {"loss"}
        own = {name: alias for name, alias in aliases.items() if name not in modules}
        renamed = replace(record, calls=[_call(call, aliases) for call in record.calls])
        cleaned.append((renamed, [finding(each, own) for each in findings]))
    return cleaned, difference and _difference(difference, aliases)


def finding(found: FindingRecord, aliases: Mapping[str, str] | None = None) -> FindingRecord:
    aliases = aliases or {}
    cause = _in_text(_VARIABLE.sub("", found.cause), aliases)
    affects = found.affects
    if affects.startswith("the gradient of "):  # a list of tensors follows
        affects = re.sub(r"(?<=[ ,])[\w.]*\w", lambda word: aliases.get(word[0], word[0]), affects)
    return replace(found, where=_address(found.where, aliases), cause=cause, affects=affects)


def _named_by_variable(record: TraceRecord) -> Iterator[str]:
    for call in record.calls:
        if call.kind == "tap" and call.site is not None:
            name, line = re.escape(call.name), call.site.source
            if re.search(rf"\btap\(\s*{name}\s*[,)]", line) and not re.search(rf"[\"']{name}[\"']", line):
                yield call.name


def _call(call: CallRecord, aliases: Mapping[str, str]) -> CallRecord:
    if call.kind == "tap" and call.name in aliases:
        return replace(call, name=aliases[call.name])
    return call


def _address(address: str, aliases: Mapping[str, str]) -> str:
    name, mark, number = address.partition("#")
    return aliases.get(name, name) + mark + number


def _in_text(text: str, aliases: Mapping[str, str]) -> str:
    """Only where the text quotes a name or calls it a tap: a variable may be an ordinary word."""
    for name, alias in aliases.items():
        text = re.sub(rf"(?:(?<=')|(?<=tap )){re.escape(name)}(?!\w|\.\w)", alias, text)
    return text


def _difference(difference: Difference, aliases: Mapping[str, str]) -> Difference:
    first = difference.first
    if first is not None and difference.first_is_tap:
        first = _address(first, aliases)
    pairs = [
        dataclasses.replace(pair, address=_address(pair.address, aliases)) if pair.is_tap else pair
        for pair in difference.pairs
    ]
    only_a, only_b = ([_address(address, aliases) for address in only] for only in difference.only)
    why = _in_text(difference.why, aliases)
    return dataclasses.replace(difference, first=first, pairs=pairs, only=(only_a, only_b), why=why)
