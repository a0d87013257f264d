"""What an opened form leaves to the one who runs it."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from gradtap._torch import AnyFunction, Args

T = TypeVar("T")


class Parts:
    """These defaults use only ops that have attribution rules."""

    def fused(self, function: AnyFunction, args: Args, compute: Callable[[], T]) -> T:
        """Run a part that is a fused function itself, such as one time step. `compute` writes it out."""
        return compute()

    def masked_softmax(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Of the scores plus the mask, with zeros in a row that is masked throughout."""
        blind = mask.isneginf().all(-1, keepdim=True)
        return (scores + mask.masked_fill(blind, 0)).softmax(-1) * ~blind


PLAIN = Parts()
