"""The targets of a loss, for the saved batch. They are read from the graph, where PyTorch's losses keep them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradtap import _torch

_MOST_NODES = 256  # between the loss and the model
_SMALL = 1 << 20  # bytes


class Target(NamedTuple):
    """No copy is made, so a loader that reuses its buffer may overwrite it."""

    tensor: Tensor
    version: int

    @property
    def is_small(self) -> bool:
        return self.tensor.numel() * self.tensor.element_size() <= _SMALL


def of_loss(roots: Sequence[object], model_ended: int) -> list[Target]:
    """Before the backward frees them. `model_ended` is a node's number."""
    found: list[tuple[int, Tensor]] = []

    def is_last(node: _torch.GradFn) -> bool:
        if _torch.sequence_number(node) < model_ended:
            return True
        if (target := _torch.saved_target(node)) is not None and _torch.is_ordinary(target):
            found.append((_torch.sequence_number(node), target))
        return target is not None

    for _ in itertools.islice(_torch.walk(map(_torch.node_of, roots), is_last), _MOST_NODES):
        pass
    found.sort(key=lambda pair: pair[0])
    return [Target(tensor.detach(), _torch.version(tensor)) for _, tensor in found]


def by_name(targets: list[Target]) -> dict[str, Tensor]:
    """Those that are still as the loss had them."""
    names = ["loss.target", *(f"loss.target{place}" for place in range(1, len(targets)))]
    pairs = zip(names, targets, strict=False)
    return {name: target.tensor for name, target in pairs if _torch.version(target.tensor) == target.version}
