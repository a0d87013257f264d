"""Every function of PyTorch that gradtap wraps. docs/architecture.md lists them with the other global effects.

A wrapper is given the original function and then its arguments. It passes the call on, and returns its result.
"""

import contextlib
import functools
import gc
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from gradtap._torch.internals import private
from gradtap._torch.settings import Shared, never_compile_alone

Wrapper = Callable[..., Any]

# Each way to hook a module, with the attribute that then holds the hook.
HOOK_TABLES = {
    "register_forward_pre_hook": "_forward_pre_hooks",
    "register_forward_hook": "_forward_hooks",
    "register_backward_hook": "_backward_hooks",
    "register_full_backward_hook": "_backward_hooks",
    "register_full_backward_pre_hook": "_backward_pre_hooks",
}
# Wrapped while a trace or a watch is open, and put back afterwards. By the name that `wrapping` takes.
METHODS: dict[str, list[tuple[type, str]]] = {
    "make_optimizer": [(Optimizer, "__init__"), (Optimizer, "__setstate__")],
    "clear": [(Optimizer, "zero_grad"), (nn.Module, "zero_grad")],
    "unscale": [(GradScaler, "unscale_")],
    "scaler_step": [(GradScaler, "step")],
    "scaler_update": [(GradScaler, "update")],
    "make_parameter": [(nn.Parameter, "__new__")],
    "make_module": [(nn.Module, "__init__")],
    "make_loader": [(DataLoader, "__init__")],
    "set_mode": [(nn.Module, "train")],
    "schedule": [(LRScheduler, "step"), (ReduceLROnPlateau, "step")],
    "register_hook": [(nn.Module, name) for name in HOOK_TABLES],
}

_engine = private("autograd.graph._engine_run_backward")
_modes_are_on = private("_C._is_torch_function_mode_enabled")


def _scalers_with_own(name: str) -> list[type]:
    """`GradScaler`, and its subclasses that have a method of their own, as FSDP's has."""
    classes: list[type] = [GradScaler]
    for known in classes:
        classes.extend(known.__subclasses__())
    return [kind for kind in dict.fromkeys(classes) if name in vars(kind)]


@contextlib.contextmanager
def wrapping(**wrappers: Wrapper) -> Iterator[None]:
    """Wrap the `METHODS` of these names for the length of the block."""
    with contextlib.ExitStack() as stack:
        for key, wrapper in wrappers.items():
            for base, name in METHODS[key]:
                for owner in _scalers_with_own(name) if base is GradScaler else [base]:
                    stack.enter_context(wrapping_method(owner, name, wrapper))
        yield


@contextlib.contextmanager
def wrapping_method(owner: type, name: str, wrapper: Wrapper) -> Iterator[None]:
    before, is_on = vars(owner)[name], True
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not is_on:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    never_compile_alone(method)
    wrapped = staticmethod(method) if isinstance(before, staticmethod) else method
    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        is_on = False
        if vars(owner)[name] is wrapped:  # else another library has wrapped it in turn, and still calls it
            setattr(owner, name, before)


class _NoticedFlag:
    """Stands on a class under a name that it lacks. It acts as a plain attribute, and tells of writes."""

    def __init__(self, name: str, tell: Callable[[Any], None]) -> None:
        self._name, self._tell = name, tell

    def __get__(self, owner: object, kind: type) -> object:
        if owner is None or self._name not in vars(owner):
            raise AttributeError(self._name)
        return vars(owner)[self._name]

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._name] = value
        self._tell(owner)

    def __delete__(self, owner: object) -> None:
        del vars(owner)[self._name]


@contextlib.contextmanager
def noticing_assignments(kind: type, names: tuple[str, ...], tell: Callable[[Any], None]) -> Iterator[None]:
    """Call `tell(owner)` after each `owner.<name> = ...` on an instance of this class."""
    with contextlib.ExitStack() as stack:
        for name in names:
            setattr(kind, name, _NoticedFlag(name, tell))
            stack.callback(delattr, kind, name)
        yield


def wrap_for_good(*, scale: Wrapper, engine: Wrapper) -> None:
    """Wrap `GradScaler.scale`, and the function through which every `backward` and `grad` starts the engine.

    These two stay. A hook lives on in the graph after it is closed, and a tap is never open at all, yet both must know
    the loss scale of any later backward.
    """
    for kind in _scalers_with_own("scale"):
        _wrap_in_place(vars(kind)["scale"], scale)
    _wrap_in_place(_engine, engine)


def _wrap_in_place(function: Any, wrapper: Wrapper) -> None:
    """The function keeps its identity, so a reference taken earlier, as by `partial(scaler.scale)`, is wrapped too."""
    while getattr(function, "__closure__", None) and hasattr(function, "__wrapped__"):  # another library's decorator
        function = function.__wrapped__
    through = _through_generator if inspect.isgeneratorfunction(function) else _through  # Python wants the same kind
    if not isinstance(function, types.FunctionType) or function.__code__ is through.__code__:
        return
    if function.__closure__:  # it uses `super()`, and so reaches a wrapped one
        return
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    never_compile_alone(through)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_wrapper": wrapper, "_original": original}
    function.__code__ = through.__code__
    vars(function)["__wrapped__"] = original


def _through(*args: Any, _wrapper: Wrapper, _original: Callable[..., Any], **kwargs: Any) -> Any:
    # This code runs with the wrapped function's globals, so it can name nothing but its arguments.
    return _wrapper(_original, *args, **kwargs)


def _through_generator(*args: Any, _wrapper: Wrapper, _original: Callable[..., Any], **kwargs: Any) -> Any:
    yield from _wrapper(_original, *args, **kwargs)


_is_eager = threading.Event()


@Shared
def eager() -> Iterator[None]:
    """Compiled code runs eagerly, but for the branches of `torch.cond` and its like, which only dynamo can prepare."""
    from torch._higher_order_ops import utils

    _wrap_in_place(utils._set_compilation_env, _with_dynamo)
    with torch.compiler.set_stance("force_eager"):
        _is_eager.set()
        try:
            yield
        finally:
            _is_eager.clear()


def _with_dynamo(environment: Callable[[], Iterator[None]]) -> Iterator[None]:
    with torch.compiler.set_stance("default") if _is_eager.is_set() else contextlib.nullcontext():
        yield from environment()


_holds_tensors = threading.Event()


@Shared
def swappable() -> Iterator[None]:
    """`swap_tensors` refuses a tensor with a weak reference. gradtap's are plain, and mean the object, which stays."""
    vars(torch.utils)["weakref"] = types.SimpleNamespace(**{**vars(weakref), "getweakrefs": _others_references})
    _holds_tensors.set()
    yield
    _holds_tensors.clear()


def _others_references(tensor: object) -> list[Any]:
    if _holds_tensors.is_set():
        return [
            ref for ref in weakref.getweakrefs(tensor) if type(ref) is not weakref.ref or callable(ref.__callback__)
        ]
    if weakref.getweakrefcount(tensor):  # they may be those of a trace or watch that is closed, and not yet collected
        gc.collect()
    return weakref.getweakrefs(tensor)


@Shared
def visible_backward() -> Iterator[None]:
    """In PyTorch 2.9 `autograd.backward` passes function modes by, so it is sent through them here."""
    if "handle_torch_function" in torch.autograd.backward.__code__.co_names:
        yield
        return
    run = vars(torch.autograd)["_engine_run_backward"]

    def dispatching(roots: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **flags: Any) -> Any:
        if not (flags.get("accumulate_grad") and _modes_are_on()):
            return run(roots, seeds, retain, create, inputs, *rest, **flags)
        options = {"grad_tensors": seeds, "retain_graph": retain, "create_graph": create, "inputs": inputs or None}
        return torch.overrides.handle_torch_function(torch.autograd.backward, (), roots, **options)

    vars(torch.autograd)["_engine_run_backward"] = dispatching
    yield
    vars(torch.autograd)["_engine_run_backward"] = run
