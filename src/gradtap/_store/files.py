"""What all of gradtap's files share: valid JSON, whole writes and a format version."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

from gradtap._errors import GradtapError


def jsonable(value: Any) -> Any:
    """Plain data that is valid JSON: NaN and the infinities become strings, and a complex number a pair."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # "nan", "inf" or "-inf"
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="backslashreplace").decode()  # a path that is not UTF-8 has lone surrogates
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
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
