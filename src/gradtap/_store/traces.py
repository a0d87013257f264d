"""A trace's file: one JSON document. docs/formats.md describes it."""

import json
import os
from collections.abc import Iterable

import msgspec

from gradtap._errors import GradtapError
from gradtap._records import SplitRecord, TraceRecord
from gradtap._store.files import check_version, jsonable, write_whole

FORMAT = "gradtap.trace"
VERSION = 1
_BOM_AND_SPACE = b"\xef\xbb\xbf \t\r\n"


def save_trace(record: TraceRecord, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, **jsonable(msgspec.to_builtins(record))}
    write_whole(path, json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def load_trace(path: str | os.PathLike[str]) -> TraceRecord:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
            content = b""
            if start.lstrip(_BOM_AND_SPACE).startswith(b"{"):  # so a checkpoint or a data set is refused unread
                content = start + file.read()
    except OSError as error:
        raise GradtapError(f"Can't read {name}: {error.strerror or error}.") from None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if document is None and FORMAT.encode() in start:
        raise GradtapError(f"{name} is a gradtap trace, but it is cut short or damaged. Save it again.")
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise GradtapError(f"{name} is not a gradtap trace. Make one with t.save(path) or `gradtap run --save FILE`.")
    check_version(document.get("version"), VERSION, name)
    try:
        record = msgspec.convert(document, TraceRecord, strict=False, str_keys=True)
        _check_references(record)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise GradtapError(f"{name} is a damaged gradtap trace: {error}. Save it again.") from None
    return record


def _check_references(record: TraceRecord) -> None:
    def check(what: str, limit: int, indices: Iterable[int | None]) -> None:
        if any(index is not None and not 0 <= index < limit for index in indices):
            raise ValueError(f"it refers to {what} that it does not have")

    for index, call in enumerate(record.calls):
        check("a call", index, [call.parent])
    check("a call", len(record.calls), (op.call for op in record.ops))
    check("an op", len(record.ops), (value.op for value in record.values))
    for saved in record.memory.saved if record.memory else ():
        check("a call", len(record.calls), [saved.call])
        check("a pass", len(record.passes), saved.passes)
        if saved.bytes <= 0:
            raise ValueError("a saved storage has no size")
    for backward in record.passes:
        check("a call", len(record.calls), [*backward.gradients, *backward.replaced])
        check("an op", len(record.ops), (step.op for step in backward.steps))
        flows = [flow.value for step in backward.steps for flow in step.sent]
        ports = [gradient.value for found in backward.gradients.values() for gradient in found]
        received = [value for step in backward.steps for value in step.received]
        if backward.split is not None:
            _check_split(backward.split)
        check("a value", len(record.values), [*backward.totals, *flows, *ports, *received])


def _check_split(split: SplitRecord) -> None:
    terms, parts = len(split.terms), len(split.terms) or split.samples + split.has_rest
    for each in split.products.values():
        lengths = {len(each.squares), len(each.with_whole), *map(len, each.pairs)}
        if lengths != {parts} or len(each.pairs) != terms:
            raise ValueError("its split does not have a number for each part")
    if not (split.refusal or (split.products and (terms if split.by == "terms" else split.samples))):
        raise ValueError("its split has no parts")
