"""The training loop's events, from where they arise: backward, clear, unscale, step, and a step that was skipped.

Nothing lists a program's optimizers. One is known from when it is made, cleared or stepped while a listener is on.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradtap import _torch
from gradtap._calls.session import muted
from gradtap._calls.stack import Running, ThreadCallStack


@dataclass(eq=False, slots=True)
class RunningStep(Running):
    """One outermost `step()`. A subclass's or a wrapper's may call others, which are part of it."""

    optimizer: Optimizer
    scale: Tensor | None = None  # of the `GradScaler` through which it was taken
    skipped: bool = False  # by that scaler, so that `step()` never ran
    in_backward: bool = False  # from a hook on a gradient
    inner: list[Optimizer] = field(default_factory=list)
    evaluations: int = 0  # of its closure, begun so far
    in_closure: bool = False


class LoopListener:
    """Each method is called on the thread of the event."""

    def optimizer_seen(self, optimizer: Optimizer, *, made: bool) -> None:
        """It was `made` just now, or is about to be cleared or stepped."""

    def before_pass(self, backward: _torch.RunningPass) -> None:
        """The engine is about to run."""

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        """The engine has returned or raised, and every trace has the pass on record."""

    def before_clear(self, owner: Optimizer | nn.Module) -> None:
        """Its `zero_grad` is about to run. A loop may also clear gradients by hand."""

    def before_unscale(self, optimizer: Optimizer) -> None:
        """A `GradScaler` is about to bring its gradients to true units."""

    def step_began(self, step: RunningStep) -> None:
        """`step()` was called. If it has a closure, the forward and backward are still to come."""

    def before_update(self, step: RunningStep) -> None:
        """The step's gradients are there, and its weights are still as they were. A skipped step has this too."""

    def after_step(self, step: RunningStep) -> None:
        """`step()` has returned, or was skipped."""

    def after_scaler_update(self) -> None:
        """A `GradScaler` has ended its round, whether or not anything stepped."""

    def second_loop_began(self) -> None:
        """It is the last event: see `OneLoop`."""


@dataclass(eq=False)
class LoopThread:
    """The thread that runs one loop, at first the current one.

    Told of another thread's events, a listener would read a `.grad` while this one frees it, which can crash Python.
    """

    ident: int = field(default_factory=threading.get_ident)

    def move_here(self) -> None:
        self.ident = threading.get_ident()


class OneLoop:
    """For following a whole script, whose loop may be on any thread. If two live threads train, all events end."""

    open: "OneLoop | None" = None

    def __init__(self) -> None:
        self.has_ended = False
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        OneLoop.open = self

    def __exit__(self, *error: object) -> None:
        OneLoop.open = None

    def note_pass(self) -> None:
        here = threading.current_thread()
        with _lock:
            last, self._thread = self._thread, here
        if last is not None and last is not here and last.is_alive():
            listeners, self.has_ended = _audience(), True
            for listener in listeners:
                listener.second_loop_began()


_listeners: list[tuple[LoopListener, LoopThread | None]] = []
_lock = threading.Lock()


class _Thread(threading.local):
    silent = False
    scale: Tensor | None = None  # inside `GradScaler.step`
    steps_told = 0
    later: list[Callable[[], None]] | None = None


_thread = _Thread()
_steps: ThreadCallStack[RunningStep] = ThreadCallStack()


@contextlib.contextmanager
def listening(listener: LoopListener, thread: LoopThread | None = None) -> Iterator[None]:
    """To one thread, or to all. Unlike torch's own hooks, a listener may come and go in the middle of an event."""
    follow_passes()
    with _wrapped:
        with _lock:
            _listeners.append((listener, thread))
            _step_hooks.update()
        try:
            yield
        finally:
            with _lock:
                _listeners.remove((listener, thread))
                _step_hooks.update()


def follow_passes() -> None:
    """From now on, `_torch.running_pass` knows each pass and its loss scale."""
    with _lock:
        _torch.wrap_for_good(scale=_torch.marking_scale, engine=_run_pass)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """What this thread does inside is gradtap's own, and no event of the loop."""
    was, _thread.silent = _thread.silent, True
    try:
        yield
    finally:
        _thread.silent = was


@contextlib.contextmanager
def pass_ends_after() -> Iterator[None]:
    """Hold back `after_pass` for a backward inside, until the block has finished its record of it."""
    if _thread.later is not None:
        yield
        return
    later: list[Callable[[], None]] = []
    _thread.later = later
    try:
        yield
    finally:
        _thread.later = None
        while later:
            later.pop(0)()


def in_update() -> bool:
    """Whether this is an optimizer's own code: inside its `step()`, and not in a closure."""
    return _steps.innermost() is not None and not (_steps.calls[0].in_closure or _thread.silent)


def in_line_search() -> bool:
    """Whether a closure is evaluated again, at other weights than the step's own."""
    return _steps.innermost() is not None and _steps.calls[0].evaluations > 1


def is_silent() -> bool:
    """Whether the code that runs is gradtap's own or a hook's, or is only being captured in a CUDA graph."""
    return _thread.silent or bool(muted.depth) or _torch.is_capturing()


def _audience(*, last_first: bool = False) -> list[LoopListener]:
    """Of the end of something, the last listener hears first: a trace is then complete when its opener reads it."""
    if is_silent() or (OneLoop.open is not None and OneLoop.open.has_ended):
        return []
    here, in_backward = threading.get_ident(), _torch.graph_task() != -1  # a backward may be on a device's thread
    found = [listener for listener, thread in list(_listeners) if thread is None or thread.ident == here or in_backward]
    return found[::-1] if last_first else found


# Passes


def _run_pass(engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (outer := _torch.running_pass()) is not None:  # a nested backward is part of the outer one
        if outer.run_nested is not None and kwargs.get("accumulate_grad"):
            return outer.run_nested(*args[:2])
        return engine(*args, **kwargs)
    backward = _torch.RunningPass.of(sys._getframe(1), args, kwargs)
    is_told = bool(_listeners) and not (backward.is_batched or _torch.in_transform() or _torch.runs_without_values())
    if is_told and OneLoop.open is not None and not is_silent():
        OneLoop.open.note_pass()
    error = None
    try:
        with backward.running():
            for listener in _audience() if is_told else ():
                listener.before_pass(backward)
            return engine(*args, **kwargs)
    except BaseException as raised:
        error = raised
        raise
    finally:
        if is_told and _thread.later is not None:
            _thread.later.append(functools.partial(_end_pass, backward, error))
        elif is_told:
            _end_pass(backward, error)
        del error  # its traceback holds this frame


def _end_pass(backward: _torch.RunningPass, error: BaseException | None) -> None:
    for listener in _audience(last_first=True):
        listener.after_pass(backward, error)


# Optimizers and scalers


@_torch.Shared
def _wrapped() -> Iterator[None]:
    with (
        _torch.swappable,
        _torch.wrapping(
            make_optimizer=_make_optimizer,
            clear=_clear,
            unscale=_unscale,
            scaler_step=_scaler_step,
            scaler_update=_scaler_update,
        ),
    ):
        yield


def _tell_of(optimizer: Optimizer, *, made: bool = False) -> None:
    for listener in _audience():
        listener.optimizer_seen(optimizer, made=made)


def _make_optimizer(make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    is_new = "param_groups" not in vars(optimizer)  # `load_state_dict` comes this way too
    make(optimizer, *args, **kwargs)
    _tell_of(optimizer, made=is_new)


def _clear(zero_grad: Callable[..., Any], owner: Optimizer | nn.Module, *args: Any, **kwargs: Any) -> Any:
    if isinstance(owner, Optimizer):
        _tell_of(owner)
    for listener in _audience():
        listener.before_clear(owner)
    return zero_grad(owner, *args, **kwargs)


def _unscale(unscale: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    for listener in _audience() if scaler.is_enabled() else ():
        listener.before_unscale(optimizer)
    return unscale(scaler, optimizer, *args, **kwargs)


def _scaler_step(take: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """A step that the scaler skips runs none of the optimizer's hooks."""
    outer, told = _thread.scale, _thread.steps_told
    scale = _thread.scale = _torch.scale_of(scaler)
    try:
        result = take(scaler, optimizer, *args, **kwargs)
    finally:
        _thread.scale = outer
    if scale is not None and _thread.steps_told == told and isinstance(optimizer, Optimizer):
        _thread.steps_told += 1
        step = RunningStep(None, optimizer, scale, skipped=True)
        _tell_of(optimizer)
        _tell_of_update(step)
        for listener in _audience(last_first=True):
            listener.after_step(step)
    return result


def _scaler_update(update: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    result = update(scaler, *args, **kwargs)
    for listener in _audience(last_first=True) if scaler.is_enabled() else ():
        listener.after_scaler_update()
    return result


# Steps


class _StepHooks:
    """Torch iterates over its global hooks as it runs them, so they can't be removed from inside one."""

    def __init__(self) -> None:
        self._handles = contextlib.ExitStack()
        self._are_on = False
        self._running = 0

    def update(self) -> None:
        if _listeners and not self._are_on:
            self._are_on = True
            self._handles.enter_context(register_optimizer_step_pre_hook(_before_step))
            self._handles.enter_context(register_optimizer_step_post_hook(_after_step))
        elif not (_listeners or self._running):
            self._are_on = False
            self._handles.close()

    def __enter__(self) -> None:
        self._running += 1

    def __exit__(self, *error: object) -> None:
        self._running -= 1


_step_hooks = _StepHooks()


@_torch.uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _thread.steps_told += 1
    is_inner = _steps.innermost() is not None
    step = RunningStep(_torch.step_frame(), optimizer, _thread.scale, in_backward=_torch.graph_task() != -1)
    _steps.enter(step)
    if is_inner:
        _steps.calls[0].inner.append(optimizer)
        return None
    with _step_hooks:
        _tell_of(optimizer)
        for listener in _audience():
            listener.step_began(step)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # `args` starts with the optimizer
        if not callable(closure) or isinstance(closure, nn.Module):
            _tell_of_update(step)
            return None
    followed = _followed(closure, step)
    args = tuple(followed if value is closure else value for value in args)
    return args, {key: followed if value is closure else value for key, value in kwargs.items()}


def _followed(closure: Callable[..., Any], step: RunningStep) -> Callable[..., Any]:
    @functools.wraps(closure)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        step.evaluations += 1
        step.in_closure = True
        try:
            loss = closure(*args, **kwargs)
        finally:
            step.in_closure = False
        if step.evaluations == 1:
            _uncompiled_tell_of_update(step)
        return loss

    return evaluate


def _tell_of_update(step: RunningStep) -> None:
    for listener in _audience():
        listener.before_update(step)


_uncompiled_tell_of_update = _torch.uncompiled(_tell_of_update)


@_torch.uncompiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    step = _steps.innermost()
    if step is None or step.frame is None or step.optimizer is not optimizer:
        return
    _steps.leave(step.frame, None)
    with _step_hooks:
        for listener in _audience(last_first=True) if not _steps.calls else ():
            listener.after_step(step)
