"""Private PyTorch names, each looked up once, and the guard for gradtap's own tensor code."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from gradtap._errors import GradtapError


class GradFn(Protocol):
    """A node of the autograd graph. `torch.autograd.graph.Node` won't do: it declares `metadata` as a method."""

    @property
    def next_functions(self) -> "tuple[tuple[GradFn | None, int], ...]": ...

    @property
    def metadata(self) -> Any: ...

    def name(self) -> str: ...

    def register_hook(self, fn: Callable[..., Any]) -> RemovableHandle: ...

    def register_prehook(self, fn: Callable[..., Any]) -> RemovableHandle: ...

    def _sequence_nr(self) -> int: ...


# A torch function or a forward, and its arguments: they can be anything.
AnyFunction = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

PRIVATE_NAMES: list[str] = []


def private(path: str) -> Any:
    """The object at `torch.<path>`, or a stand-in that says what is missing when it is called."""
    PRIVATE_NAMES.append(path)
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise GradtapError(
                f"gradtap needs torch.{path}, which PyTorch {torch.__version__} does not have. "
                "Upgrade gradtap, or use a PyTorch version that its README names."
            )

        return type("Missing", (), {"__call__": missing, "__instancecheck__": missing})()


next_sequence_number: Callable[[], int] = private("_C._autograd._get_sequence_nr")
graph_task: Callable[[], int] = private("_C._current_graph_task_id")  # -1 outside a backward
in_transform: Callable[[], bool] = private("_C._are_functorch_transforms_active")
is_jit_tracing: Callable[[], bool] = private("_C._is_tracing")
_any_autocast: Callable[[], bool] = private("_C._is_any_autocast_enabled")
_no_torch_function = private("_C.DisableTorchFunction")
_no_autocast = private("_C._DisableAutocast")
_set_grad_enabled = private("_C._set_grad_enabled")
_dispatch_modes = private("_C._len_torch_dispatch_stack")
_no_dispatch_modes = private("utils._python_dispatch._disable_current_modes")
keeps_graph: Callable[[], bool] = private("_C._autograd._get_current_graph_task_keep_graph")
after_backward: Callable[[Callable[[], None]], None] = private("autograd.Variable._execution_engine.queue_callback")
uncompiled: Callable[..., Any] = private("_disable_dynamo")

with_torch_function: Callable[[], Any] = private("_C._EnableTorchFunction")  # lets modes see again, inside `unseen`
without_torch_function: Callable[[], Any] = _no_torch_function
safe_softmax: Callable[..., torch.Tensor] = private("_safe_softmax")  # a row of -inf gives zeros

TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


def openmp_functions(*names: str) -> list[ctypes.c_void_p]:
    """Their addresses in the OpenMP runtime that torch is linked to. None at all if it has no such runtime."""
    try:
        linked = ctypes.CDLL(torch._C.__file__)
        return [ctypes.cast(linked[name], ctypes.c_void_p) for name in names]
    except (OSError, AttributeError):
        return []


def any_autocast() -> bool:
    return _any_autocast() or torch.is_autocast_enabled("mps")  # torch's own list lacks it


class unseen:
    """Runs gradtap's own tensor code out of sight of every mode, autocast and (unless `grad`) autograd."""

    __slots__ = ("_grad", "_guard", "_more_guards", "_was_grad")

    def __init__(self, *, grad: bool = False) -> None:
        self._grad = grad

    def __enter__(self) -> None:
        self._guard = _no_torch_function()
        self._guard.__enter__()
        self._more_guards: list[Any] | None = None
        if any_autocast() or _dispatch_modes():
            self._enter_more_guards()
        self._was_grad = torch.is_grad_enabled()
        if self._was_grad and not self._grad:
            _set_grad_enabled(False)

    def _enter_more_guards(self) -> None:
        self._more_guards = [_no_autocast()] if any_autocast() else []
        if _dispatch_modes():  # selective checkpointing counts the ops that its mode sees
            self._more_guards.append(_no_dispatch_modes())
        for guard in self._more_guards:
            guard.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if torch.is_grad_enabled() is not self._was_grad:
            _set_grad_enabled(self._was_grad)
        while self._more_guards:
            self._more_guards.pop().__exit__(None, None, None)
        self._guard.__exit__(None, None, None)
