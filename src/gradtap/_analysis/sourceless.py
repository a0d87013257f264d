"""For a file that may quote no source: takes out the text of lines, and the names of the program's variables."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from gradtap._analysis.compare import Difference
from gradtap._analysis.ranks import View
from gradtap._analysis.run_split import StepSplit
from gradtap._records import FindingRecord, PassRecord, Site, Stats, TraceRecord

Aliases = Mapping[str, str]  # what stands in place of each name
T = TypeVar("T")
_VARIABLE = re.compile(r" \(`[\w.]+`\)")  # as in "the result of add (`hidden`)"
_OF_VARIABLES = "the gradient of "  # how a finding's list of tensors that are no parameters begins


def aliases_in_traces(records: Sequence[TraceRecord]) -> Aliases:
    """A tap that took its variable's name is numbered instead, alike in all the traces."""
    modules = {call.name for record in records for call in record.calls if call.kind != "tap"}
    return _numbered("tap", (name for record in records for name in _named_by_variable(record)), modules)


def aliases_in_runs(views: Sequence[View]) -> Aliases:
    """A run doesn't record where a tap's name came from, so all are numbered. A term goes by its op and line."""
    layouts = dict.fromkeys(view.norms(key).layout for view in views for key in view.sampled)
    series = [each for layout in layouts for each in layout.series]
    modules = {name for name, kind, _ in series if kind != "tap"}
    taps = _numbered("tap", (name for name, kind, _ in series if kind == "tap"), modules)
    splits = [split for view in views for split in view.splits.values()]
    pairs = dict.fromkeys(pair for split in splits for pair in zip(split.terms, split.plain_names, strict=True))
    terms = _numbered("term", (name for name, _ in pairs), modules)
    # A term whose line changes, between steps or sides, keeps its number.
    if len(pairs) == len(dict(pairs.keys())) == len({plain for _, plain in pairs}):
        terms = {name: _address(plain, taps) for name, plain in pairs if name in terms}
    return terms | taps


def _numbered(word: str, names: Iterable[str], modules: set[str]) -> dict[str, str]:
    """A name that a module has too is in the file anyway, and "loss" also stands for the code outside the model."""
    hidden = dict.fromkeys(name for name in names if name not in modules and name != "loss")
    return {name: f"{word}{number}" for number, name in enumerate(hidden, 1)}


def _named_by_variable(record: TraceRecord) -> Iterator[str]:
    for call in record.calls:
        if call.kind == "tap" and call.site is not None:
            name, line = re.escape(call.name), call.site.source
            if re.search(rf"\btap\(\s*{name}\s*[,)]", line) and not re.search(rf"[\"']{name}[\"']", line):
                yield call.name


def trace(record: TraceRecord, aliases: Aliases | None = None) -> TraceRecord:
    if aliases is None:
        aliases = aliases_in_traces([record])
    renamed = replace(
        record,
        calls=[replace(call, name=aliases.get(call.name, call.name)) for call in record.calls],
        values=[value if value.parameter else replace(value, name="") for value in record.values],
        passes=[_with_plain_terms(backward, aliases) for backward in record.passes],
        findings=[finding(each, aliases) for each in record.findings],
    )
    return _without_lines(renamed)


def _with_plain_terms(backward: PassRecord, aliases: Aliases) -> PassRecord:
    if backward.split is None:
        return backward
    terms = []
    for term in backward.split.terms:
        name = _address(term.plain_name, aliases)
        terms.append(replace(term, name=name, plain_name=name))
    return replace(backward, split=replace(backward.split, terms=terms))


def finding(found: FindingRecord, aliases: Aliases) -> FindingRecord:
    cause = _in_text(_VARIABLE.sub("", found.cause), aliases)
    affects = "" if found.affects.startswith(_OF_VARIABLES) else found.affects
    return _without_lines(replace(found, where=_address(found.where, aliases), cause=cause, affects=affects))


def difference(found: Difference, aliases: Aliases) -> Difference:
    first = found.first and _address(found.first, aliases)
    pairs = [dataclasses.replace(pair, address=_address(pair.address, aliases)) for pair in found.pairs]
    only_a, only_b = ([_address(address, aliases) for address in only] for only in found.only)
    why = _in_text(found.why, aliases)
    return dataclasses.replace(found, first=first, pairs=pairs, only=(only_a, only_b), why=why)


def row(found: dict[str, Any], aliases: Aliases) -> dict[str, Any]:
    """Of a run."""
    fields = ("name", "key") if found["kind"] == "conflict" else ("name",)
    return found | {field: aliases.get(found[field], found[field]) for field in fields}


def split(found: StepSplit, aliases: Aliases) -> StepSplit:
    return dataclasses.replace(found, terms=[aliases.get(name, name) for name in found.terms])


def _address(address: str, aliases: Aliases) -> str:
    name, mark, number = address.partition("#")
    return aliases.get(name, name) + mark + number


def _in_text(text: str, aliases: Aliases) -> str:
    """Only where the text quotes a name or calls it a tap: a variable may be an ordinary word."""
    for name, alias in aliases.items():
        text = re.sub(rf"(?:(?<=')|(?<=tap )){re.escape(name)}(?!\w|\.\w)", alias, text)
    return text


def _without_lines(value: T) -> T:
    """A copy of any record, in which no `Site` has its text."""
    copy: Any = value
    if isinstance(value, Site):
        copy = replace(value, source="", caller=_without_lines(value.caller))
    elif isinstance(value, Struct) and not isinstance(value, Stats):  # which are most of a trace
        copy = type(value)(*map(_without_lines, astuple(value)))
    elif isinstance(value, dict):
        copy = {key: _without_lines(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = type(value)(map(_without_lines, value))
    return copy
