"""Tells listeners of every optimizer's steps. Unlike torch's own hooks, they may come and go during a step."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtap import _torch


class StepListener:
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` starts with the optimizer. It may return other `(args, kwargs)` for the step."""

    def after_step(self, optimizer: Optimizer) -> None:
        pass


class _Hooks:
    def __init__(self) -> None:
        self.listeners: list[StepListener] = []
        self._handles: list[Any] = []
        self._running = 0

    def update(self) -> None:
        if self.listeners and not self._handles:
            self._handles = [register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after)]
        while self._handles and not self.listeners and not self._running:  # else torch is iterating over them
            self._handles.pop().remove()

    @contextlib.contextmanager
    def running(self) -> Iterator[list[StepListener]]:
        self._running += 1
        try:
            yield list(self.listeners)
        finally:
            self._running -= 1


_hooks = _Hooks()


@_torch.uncompiled
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _hooks.running() as listeners:
        for listener in listeners:
            args, kwargs = listener.before_step(optimizer, args, kwargs) or (args, kwargs)
    return args, kwargs


@_torch.uncompiled
def _after(optimizer: Optimizer, *_: object) -> None:
    with _hooks.running() as listeners:
        for listener in reversed(listeners):  # a trace, opened last, sees the step before its opener reads it
            listener.after_step(optimizer)


@contextlib.contextmanager
def listening(listener: StepListener) -> Iterator[None]:
    _hooks.listeners.append(listener)
    _hooks.update()
    try:
        yield
    finally:
        _hooks.listeners.remove(listener)
        _hooks.update()
