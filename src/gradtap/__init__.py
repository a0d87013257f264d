"""See, explain, change and watch the backward pass of an unmodified PyTorch model.

    with gradtap.trace(model) as t:
        model(x).sum().backward()
    print(t)  # each module's gradients, and what looks wrong

See and explain:
    trace            record a forward and its backward passes, as a `Trace` of `Call`s and `Finding`s
    tap              name one tensor's gradient (a `Tap`), or rewrite it
    compare          find where two traces or two runs differ (a `Comparison`)
    attribute        say how much each input contributed to an output (an `Attribution`)
Change:
    hook             rewrite gradients at modules or torch functions, until its `Hook` is closed
    rules            ready functions for `hook` and `tap`: scale, reverse, clip and more
    custom_backward  give a function or a module a backward of your own
Watch:
    watch            record a training run in a folder, until its `Watch` is closed
    load             read a saved `Trace`, or a watch's `Run`
    extras           `watch` for TensorBoard, Lightning and the transformers `Trainer`

`close_all()` closes every trace, hook and watch that is still open, as after running a notebook's cell twice.

What gradtap refuses raises a `GradtapError`, and what it doubts gives a `GradtapWarning`.
"""

import importlib
from typing import TYPE_CHECKING

from gradtap._errors import GradtapError, GradtapWarning

if TYPE_CHECKING:
    from gradtap import extras, rules
    from gradtap._attribution.attribute import attribute
    from gradtap._attribution.result import Attribution
    from gradtap._calls.call import Call
    from gradtap._calls.session import close_all
    from gradtap._compare import Comparison, compare
    from gradtap._findings import Finding
    from gradtap._load import load
    from gradtap._parts import Split
    from gradtap._rewrite.custom import custom_backward
    from gradtap._rewrite.hook import Hook, hook
    from gradtap._run import Run
    from gradtap._tap import tap
    from gradtap._trace import Trace, trace
    from gradtap._traced import Tap
    from gradtap._watch.watch import Watch, watch

__version__ = "0.2.0"
__all__ = [
    "Attribution",
    "Call",
    "Comparison",
    "Finding",
    "GradtapError",
    "GradtapWarning",
    "Hook",
    "Run",
    "Split",
    "Tap",
    "Trace",
    "Watch",
    "attribute",
    "close_all",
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
    "Attribution": "_attribution.result",
    "Call": "_calls.call",
    "Comparison": "_compare",
    "Finding": "_findings",
    "Hook": "_rewrite.hook",
    "Run": "_run",
    "Split": "_parts",
    "Tap": "_traced",
    "Trace": "_trace",
    "Watch": "_watch.watch",
    "attribute": "_attribution.attribute",
    "close_all": "_calls.session",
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
