"""What trace, hook and watch need alike while code runs."""

import threading
import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from gradtap import _torch
from gradtap._calls import entries

T = TypeVar("T")
Self = TypeVar("Self", bound="Session")


class Session:
    """The shared life cycle: active at once, ended by `close()`, and usable as a context manager."""

    def close(self) -> None:
        """End it. Closing twice does nothing."""
        self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._close(failed=kind is not None)


class _Muted(threading.local):
    """Inside `with muted:` the code that runs is gradtap's own, or a hook's: no trace, hook or watch follows it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


muted = _Muted()


def takes_fast_path(module: nn.Module, arguments: Any) -> bool:
    """Whether this call would run attention's fused kernel, which a mode or a hook turns off."""
    if not _torch.has_fast_path(module):
        return False
    tensors = (*entries.tensors({"": arguments}).values(), *module.parameters())
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


class TensorTable(Generic[T]):
    """Facts about tensors or storages, by identity, that don't keep them alive."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], T]] = {}
        self._sweep_at = 4096

    def __bool__(self) -> bool:
        return bool(self._items)

    def get(self, tensor: object) -> T | None:
        item = self._items.get(id(tensor))
        return item[1] if item is not None and item[0]() is tensor else None

    def set(self, tensor: object, fact: T) -> None:
        self._items[id(tensor)] = (weakref.ref(tensor), fact)
        if len(self._items) > self._sweep_at:
            self._items = {key: item for key, item in self._items.items() if item[0]() is not None}
            self._sweep_at = max(4096, 2 * len(self._items))

    def clear(self) -> None:
        self._items.clear()
