"""Walks the autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def behind(tensors: Iterable[Tensor], stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    """Each node that the tensors lead to, short of those that it `stops_at`."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not stops_at(node):
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)
