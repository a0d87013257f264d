"""`custom_backward`: a function or a module with a backward of the user's own."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from gradtap import _torch
from gradtap._calls import entries, functions
from gradtap._errors import GradtapError
from gradtap._rewrite.custom_call import CustomCall
from gradtap._rewrite.live import Function

Forward = TypeVar("Forward", bound=Callable[..., Any])


def custom_backward(forward: Forward, backward: Function) -> Forward:
    """`forward`, a function or a module, with `backward(call)` in place of its own backward.

        quantise = gradtap.custom_backward(torch.round, lambda call: call.grad_output)

    `backward` returns as a hook does, by input and parameter name. It may use `call.vjp()`, or build a graph from
    `call.input` and call `.backward()` on it. A module comes back as a new one with the same parameters.
    """
    if isinstance(forward, type) or not callable(forward) or isinstance(forward, torch.jit.ScriptModule):
        raise GradtapError(f"forward must be a function or an unscripted module instance, not {forward!r}.")
    if not callable(backward):
        raise GradtapError(f"backward must be a function of the call, not a {type(backward).__name__}.")
    if not isinstance(forward, nn.Module):
        return _CustomFunction(forward, backward)  # type: ignore[return-value]
    module = _new_module(getattr(forward, "_plain_class", type(forward)))
    for name, value in vars(forward).items():
        # Parameters, buffers and children stay shared, so that `.to()` on either moves both. Hooks don't.
        vars(module)[name] = copy.copy(value) if "hook" in name and isinstance(value, dict) else value
    vars(module)["_custom_backward"] = backward  # not a child, even if it is a module
    if "forward" in vars(module):
        vars(module)["_plain_forward"] = vars(module).pop("forward")
    return module  # type: ignore[return-value]


class _CustomFunction:
    def __init__(self, forward: Callable[..., Any], backward: Function) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward, self._backward = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _apply(self._forward, self._forward, self._backward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return custom_backward, (self._forward, self._backward)


@functools.cache
def _subclass(plain: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = vars(self).get("_plain_forward") or plain.forward.__get__(self)
        return _apply(self, own, self._custom_backward, args, kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (plain,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_plain_class": plain, "__module__": plain.__module__}
    return type(plain.__name__, (plain,), members)


def _new_module(plain: Any) -> nn.Module:
    """Saved models name this function, so it must keep its name and place."""
    return object.__new__(_subclass(plain))


@_torch.uncompiled
def _apply(target: Any, forward: Callable[..., Any], backward: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or CustomCall.is_in_backward(target):
        return forward(*args, **kwargs)
    if functions.is_torch_function(forward):
        arguments = functions.bind(forward, args, kwargs)
    else:
        arguments = entries.Signature.of(forward).bind(args, kwargs, defaults=True)
    return CustomCall(target, forward, backward, arguments).run(args, kwargs)
