"""See, explain, change and watch the backward pass of an unmodified PyTorch model."""

import importlib
from typing import TYPE_CHECKING

from gradtap._errors import GradtapError, GradtapWarning

if TYPE_CHECKING:
    from gradtap import extras, rules
    from gradtap._attribution.attribute import attribute
    from gradtap._calls.call import Call
    from gradtap._compare import compare
    from gradtap._findings import Finding
    from gradtap._load import load
    from gradtap._rewrite.custom import custom_backward
    from gradtap._rewrite.hook import hook
    from gradtap._run import Run
    from gradtap._tap import tap
    from gradtap._trace import Trace, trace
    from gradtap._watch.watch import watch

__version__ = "0.1.0"
__all__ = [
    "Call",
    "Finding",
    "GradtapError",
    "GradtapWarning",
    "Run",
    "Trace",
    "attribute",
    "compare",
    "custom_backward",
    "extras",
    "hook",
    "load",
    "rules",
    "tap",
    "trace",
    "watch",
]

# Each part is loaded on first use, so that a program pays only for those that it needs.
_HOMES = {
    "Call": "_calls.call",
    "Finding": "_findings",
    "Run": "_run",
    "Trace": "_trace",
    "attribute": "_attribution.attribute",
    "compare": "_compare",
    "custom_backward": "_rewrite.custom",
    "hook": "_rewrite.hook",
    "load": "_load",
    "tap": "_tap",
    "trace": "_trace",
    "watch": "_watch.watch",
}

if not TYPE_CHECKING:  # else a misspelt name would pass the type checker

    def __getattr__(name: str) -> object:
        if name in ("extras", "rules"):
            return importlib.import_module(f"gradtap.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gradtap' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"gradtap.{_HOMES[name]}"), name)
        return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
