"""gradtap's own error and warning, and the helpers that word them."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence


class GradtapError(Exception):
    """Every error that gradtap raises itself."""

    __module__ = "gradtap"


class Unhealthy(GradtapError, AssertionError):
    """What `assert_healthy` raises, so that test runners count it as a failure."""


class GradtapWarning(UserWarning):
    """Something that was asked for did not happen, or can't be known."""

    __module__ = "gradtap"


def warn(message: str) -> None:
    """Warn at the nearest line outside gradtap and torch, whose hooks run much of gradtap.

    `-W error` is about the program's own code, and must not stop a training that runs without gradtap. So the warning
    is raised only where a filter asks for that by its class.
    """
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gradtap.", "torch.")):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, GradtapWarning, stacklevel=level)
    except GradtapWarning as warning:
        errors = (category for action, _, category, _, _ in warnings.filters if action == "error")
        if next((category for category in errors if issubclass(GradtapWarning, category)), None) is GradtapWarning:
            raise
        warnings.showwarning(warning, GradtapWarning, frame.f_code.co_filename, frame.f_lineno)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    notes = getattr(error, "__notes__", [])
    if note not in notes:
        error.__notes__ = [*notes, note]


def listed(names: Sequence[str], most: int = 6, *, quote: bool = True) -> str:
    shown = ", ".join(repr(name) if quote else name for name in names[:most])
    if len(names) > most:
        shown += f" and {len(names) - most:,} more"
    return shown


def near(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names most like `name`."""
    names = list(dict.fromkeys(known))
    containing = [other for other in names if name and name in other]
    close = list(dict.fromkeys(containing[:4] + difflib.get_close_matches(name, names, n=4, cutoff=0.5)))
    if close:
        return f"Near names: {listed(close)}."
    if names:
        return f"Known names: {listed(names, 8)}."
    return "There are none."
