"""What trace, hook and watch need alike while code runs."""

import weakref
from typing import Generic, TypeVar

from torch import Tensor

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


class TensorTable(Generic[T]):
    """Facts about tensors, by identity, that don't keep them alive."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Tensor], T]] = {}
        self._sweep_at = 4096

    def get(self, tensor: Tensor) -> T | None:
        item = self._items.get(id(tensor))
        return item[1] if item is not None and item[0]() is tensor else None

    def set(self, tensor: Tensor, fact: T) -> None:
        self._items[id(tensor)] = (weakref.ref(tensor), fact)
        if len(self._items) > self._sweep_at:
            self._items = {key: item for key, item in self._items.items() if item[0]() is not None}
            self._sweep_at = max(4096, 2 * len(self._items))

    def items(self) -> list[tuple[Tensor, T]]:
        return [(tensor, fact) for ref, fact in self._items.values() if (tensor := ref()) is not None]

    def clear(self) -> None:
        self._items.clear()
