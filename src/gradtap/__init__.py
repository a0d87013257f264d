"""See, explain, change and watch the backward pass of an unmodified PyTorch model."""

from typing import TYPE_CHECKING

from gradtap import extras, rules
from gradtap._calls.call import Call
from gradtap._compare import compare
from gradtap._errors import GradtapError, GradtapWarning
from gradtap._findings import Finding
from gradtap._load import load
from gradtap._rewrite.custom import custom_backward
from gradtap._rewrite.hook import hook
from gradtap._run import Run
from gradtap._tap import tap
from gradtap._trace import Trace, trace
from gradtap._watch.watch import watch

if TYPE_CHECKING:
    from gradtap._attribution.attribute import attribute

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


def __getattr__(name: str) -> object:
    if name == "attribute":  # loaded on first use, so that the core does not depend on it
        from gradtap._attribution.attribute import attribute

        return attribute
    raise AttributeError(f"module 'gradtap' has no attribute {name!r}")
