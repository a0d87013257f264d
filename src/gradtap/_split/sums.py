"""Adds up the parts of several passes, as their gradients are added up for one step.

Norms can't be added, so this holds one gradient for each term, or one for all samples.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass

from torch import Tensor

from gradtap import _torch
from gradtap._records import Products, Site, SplitRecord, TermRecord
from gradtap._split import products

ALL_SAMPLES = ""  # the name of their one part


@dataclass
class SplitPass:
    record: SplitRecord
    site: Site | None
    names: dict[Tensor, str]  # of all the weights, in the model's order
    gradients: dict[Tensor, list[Tensor | None]]  # by weight and part, with the loss scale
    scale: float


class SplitSum:
    """In true units. Terms of one name are one term."""

    def __init__(self) -> None:
        self.passes = 0
        self.refusal = ""  # of any pass, which leaves the sum unknown
        self.names: dict[Tensor, str] = {}
        self.terms: dict[str, TermRecord] = {}
        self.gradients: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)  # by weight and part
        self.samples: Counter[Tensor] = Counter()  # in the passes that reached each weight
        self.squares: dict[Tensor, float] = defaultdict(float)  # of the samples' parts, summed

    def add(self, split: SplitPass) -> None:
        """It takes the gradients out of `split`."""
        record = split.record
        self.passes += 1
        self.refusal = self.refusal or record.refusal
        self.names |= split.names
        for term in record.terms:
            self._add_term(term)
        parts = [term.name for term in record.terms] or [ALL_SAMPLES]
        while split.gradients:  # each is freed as soon as it is added
            weight, gradients = split.gradients.popitem()
            sums = self.gradients[weight]
            for part, gradient in zip(parts, gradients, strict=True):
                if gradient is not None:
                    own = _torch.widened(gradient.detach().to_dense()) / split.scale
                    sums[part] = sums[part].add_(own) if part in sums else own
            self.samples[weight] += record.samples
            self.squares[weight] += sum(record.products[self.names[weight]].squares[: record.samples])

    def _add_term(self, term: TermRecord) -> None:
        known = self.terms.get(term.name)
        if known is None:
            self.terms[term.name] = copy.copy(term)
        else:
            known.value = None if known.value is None or term.value is None else known.value + term.value

    def forget(self, weights: Iterable[Tensor]) -> None:
        """Their gradients were cleared."""
        for weight in weights:
            for table in (self.gradients, self.samples, self.squares):
                table.pop(weight, None)

    def weights(self, ids: Container[int] | None = None) -> list[Tensor]:
        """Those that have a gradient, among these or all."""
        return [weight for weight in self.names if self.gradients.get(weight) and (ids is None or id(weight) in ids)]

    def by_terms(self, weights: list[Tensor]) -> SplitRecord:
        """As the split of one pass over all the micro-batches would be."""
        terms = [term for name, term in self.terms.items() if any(name in self.gradients[w] for w in weights)]
        record = SplitRecord("terms", terms, refusal=self.refusal)
        for weight in weights:
            pairs = products.gram([self.gradients[weight].get(term.name) for term in terms]).tolist()
            squares = [row[place] for place, row in enumerate(pairs)]
            record.products[self.names[weight]] = Products(squares, list(map(sum, pairs)), pairs)
        return record
