"""A trace's file: one JSON document. docs/formats.md describes it."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from gradtap._errors import GradtapError
from gradtap._records import TraceRecord

FORMAT = "gradtap.trace"
VERSION = 1


def jsonable(value: Any, *, source: bool = True) -> Any:
    """Plain data that is valid JSON: NaN and the infinities become strings, and a complex number a pair."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    if isinstance(value, dict):
        return {key: jsonable(item, source=source) for key, item in value.items() if source or key != "source"}
    if isinstance(value, list | tuple):
        return [jsonable(item, source=source) for item in value]
    return value


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Write all of a file or none of it, so that a failure leaves an older one as it was."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():  # a pipe or device can't be replaced; a folder raises
            target.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gradtap-") as folder:
            Path(folder, "new").write_bytes(content)
            os.replace(Path(folder, "new"), target)
    except OSError as error:
        raise GradtapError(f"Can't write {os.fspath(path)}: {error.strerror or error}. Try another path.") from error


def save_trace(record: TraceRecord, path: str | os.PathLike[str], *, source: bool) -> None:
    document = {"format": FORMAT, "version": VERSION, **jsonable(msgspec.to_builtins(record), source=source)}
    write_whole(path, json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def check_version(found: object, newest: int, name: str) -> None:
    if type(found) is not int or found < 1:
        raise GradtapError(f"{name} is damaged: its format version is {found!r}.")
    if found > newest:
        raise GradtapError(
            f"{name} has format version {found}, and this gradtap reads up to {newest}. Upgrade gradtap."
        )


def starts_with(path: Path, mark: bytes) -> bool:
    """Whether `mark` is in the file's first bytes."""
    try:
        with open(path, "rb") as file:
            return mark in file.read(100)
    except OSError:
        return False


def load_trace(path: str | os.PathLike[str]) -> TraceRecord:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
            # Refuse a checkpoint or a data set without reading it.
            content = start + file.read() if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else b""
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
    def check(what: str, limit: int, indices: Any) -> None:
        if any(index is not None and not 0 <= index < limit for index in indices):
            raise ValueError(f"it refers to {what} that it does not have")

    for index, call in enumerate(record.calls):
        check("a call", index, [call.parent])
    check("a call", len(record.calls), (op.call for op in record.ops))
    check("an op", len(record.ops), (value.op for value in record.values))
    for backward in record.passes:
        check("a call", len(record.calls), [*backward.gradients, *backward.replaced])
        check("an op", len(record.ops), (step.op for step in backward.steps))
        flows = [flow.value for step in backward.steps for flow in step.sent]
        ports = [gradient.value for found in backward.gradients.values() for gradient in found]
        received = [value for step in backward.steps for value in step.received]
        check("a value", len(record.values), [*backward.totals, *flows, *ports, *received])
