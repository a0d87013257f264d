"""Runs a call's forward again as it first ran, to get its ordinary backward."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries
from gradtap._calls.conditions import Conditions, using
from gradtap._errors import GradtapError
from gradtap._rewrite import aliases
from gradtap._rewrite.live import GradDict, Layout


class _Running(threading.local):
    def __init__(self) -> None:
        self.reruns: list[Rerun] = []


running = _Running()  # the calls under way that may be run again


class Rerun:
    """Made before the forward. `run` takes the positional and keyword arguments."""

    def __init__(
        self,
        run: Callable[..., Any],
        module: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        address: str,
    ) -> None:
        self._run = run
        self._module = module
        self._address = address
        tensors = entries.tensors(arguments)
        keys = {id(tensor): key for key, tensor in tensors.items()}
        self._call = entries.replace((args, kwargs), lambda tensor: entries.Hole(keys[id(tensor)]))
        self._conditions = Conditions(module, tensors.values())
        self._params = dict(module.named_parameters()) if module is not None else {}
        self._versions = [_torch.version(parameter) for parameter in self._params.values()]
        self.contexts: dict[object, Callable[[], AbstractContextManager[Any]]] = {}  # of the hooks inside the call

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """The first run's random state, autocast, modes and buffers, and the hooks that it had inside it."""
        for (name, parameter), version in zip(self._params.items(), self._versions, strict=True):
            if _torch.version(parameter) != version:
                raise GradtapError(
                    f"The parameter {name!r} of {self._address!r} was changed in place after the forward, as by "
                    "optimizer.step(), so its backward would be wrong. Step after the backward."
                )
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._conditions.again())
            for context in self.contexts.values():
                stack.enter_context(context())
            yield

    def vjp(self, arguments: dict[str, Any], grads: GradDict, layout: Layout, *, connected: bool) -> GradDict:
        """With `connected`, the result can be differentiated in turn."""
        handles: dict[int, Tensor] = {}

        def handle(tensor: Tensor) -> Tensor:
            if id(tensor) not in handles and entries.is_differentiable(tensor):
                stays = connected and _torch.needs_grad(tensor)
                handles[id(tensor)] = tensor.view_as(tensor) if stays else tensor.detach().requires_grad_()
            return handles.get(id(tensor), tensor)

        with torch.enable_grad():
            tensors = {key: handle(tensor) for key, tensor in entries.tensors(arguments).items()}
            params = {name: handle(parameter) for name, parameter in self._params.items()}
            copies = aliases.snapshot(tensors)  # the call may write to them
            args, kwargs = entries.fill(self._call, copies)
            current = dict(self._module.named_parameters()) if self._module is not None else {}
            with self.as_before(), using(self._module, {id(current[k]): t for k, t in params.items()}):
                outputs = entries.entries({"output": self._run(*args, **kwargs)})
            wanted = {**entries.entries(tensors), **params}
            pairs = [(outputs[key], grads.get(key)) for key in layout.firsts if grads.get(key) is not None]
            if pairs and not any(output.requires_grad for output, _ in pairs):
                raise GradtapError(
                    f"{self._address!r} has no ordinary backward for vjp() to run: its forward leaves torch or builds "
                    "no graph. Compute the gradient in the backward function instead."
                )
            pairs = [(output, grad) for output, grad in pairs if output.requires_grad]
            if not pairs or not wanted:
                return dict.fromkeys(wanted)
            roots, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, list(wanted.values()), seeds, allow_unused=True, create_graph=connected)
        return dict(zip(wanted, found, strict=True))
