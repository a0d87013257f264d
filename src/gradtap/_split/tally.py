"""Gathers each parameter's products, and vouches for them: the parts must sum to the gradient of the real pass."""

import math

import torch
from torch import Tensor

from gradtap._records import Products
from gradtap._split import products
from gradtap._split.products import Refusal

_NEGLIGIBLE = 1e-6  # of the whole's square: the gradient of a bias before a norm is all rounding


class Tally:
    def __init__(self, *, keeps_gradients: bool) -> None:
        self._keeps = keeps_gradients
        self.gradients: dict[Tensor, list[Tensor | None]] = {}  # of each term, or the one that all samples sum to
        self._of_samples: dict[Tensor, tuple[Tensor | None, Tensor]] = {}
        self._of_terms: dict[Tensor, Tensor] = {}
        self.has_rest = False

    def add_samples(self, weight: Tensor, rows: Tensor | None, rest: Tensor | None, whole: Tensor) -> None:
        """A row is a sample's square, and its product with `whole`."""
        self._of_samples[weight] = (rows, products.gram([rest, whole]))
        self.has_rest = self.has_rest or (rest is not None and bool(rest.to_dense().any()))
        if self._keeps and rows is not None:  # `whole` may become the weight's `.grad`
            self.gradients[weight] = [whole.clone() if rest is None else whole.to_dense() - rest]

    def add_terms(self, weight: Tensor, gradients: list[Tensor | None], whole: Tensor) -> None:
        self._of_terms[weight] = products.gram([*gradients, whole])
        if self._keeps:
            self.gradients[weight] = gradients

    def results(self, names: dict[Tensor, str], samples: int, scale: float, rounding: float) -> dict[str, Products]:
        """In true units. `rounding` is the relative error that the pass's narrowest dtype allows."""
        found, squares = {}, {}
        for weight, name in names.items():
            if weight in self._of_terms:
                *pairs, (*with_whole, squares[name]) = _listed(self._of_terms[weight], scale)
                pairs = [row[:-1] for row in pairs]
                found[name] = Products([row[n] for n, row in enumerate(pairs)], with_whole, pairs)
            elif weight in self._of_samples:
                of_samples, of_rest = self._of_samples[weight]
                rest, (_, squares[name]) = _listed(of_rest, scale)
                rows = [[0.0, 0.0]] * samples if of_samples is None else _listed(of_samples, scale)
                rows = [*rows, rest] if self.has_rest else rows
                found[name] = Products([row[0] for row in rows], [row[1] for row in rows])
        floor = _NEGLIGIBLE * sum(squares.values())
        for name, each in found.items():
            size = sum(map(math.sqrt, each.squares)) * math.sqrt(squares[name])
            if abs(sum(each.with_whole) - squares[name]) > rounding * size + floor:
                raise Refusal(
                    f"the parts of {name!r} do not sum to its gradient, so the backward is not linear, or does not "
                    "repeat itself. A hook or a custom Function that clips, draws noise or edits what it saved does "
                    "that. Split a step that runs without it"
                )
        return found


def _listed(squares: Tensor, scale: float) -> list[list[float]]:
    return (squares.cpu().to(torch.float64) / scale**2).tolist()
