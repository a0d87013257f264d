"""`tap`: names a tensor's gradient."""

import re

import torch
from torch import Tensor

from gradtap._calls import source
from gradtap._capture import recorder
from gradtap._errors import GradtapError

_ARGUMENT = re.compile(r"\btap\(\s*([\w.]+)\s*[,)]")


def tap(x: Tensor, name: str | None = None) -> Tensor:
    """Name the gradient of `x`, as `x` is now, in the open trace or watch, and return `x` itself.

        h = gradtap.tap(layer(x), "hidden")
        ...
        t.taps["hidden"].grad

    With none open it does nothing. With no name, it takes the variable's, or else its line's.
    """
    if not isinstance(x, Tensor):
        raise GradtapError(f"tap takes a tensor, not a {type(x).__name__}. Tap each tensor inside it by itself.")
    if name is not None and not isinstance(name, str):
        raise GradtapError(f"A tap's name is a string, not {name!r}.")
    if not torch.compiler.is_compiling():
        for listener in recorder.OPEN:
            listener.tap(x, name or _default_name())
    return x


def _default_name() -> str:
    site = source.locate()
    if site is None:
        return "tap"
    variables = _ARGUMENT.findall(site.source)
    return variables[0] if len(variables) == 1 == site.source.count("tap(") else site.label
