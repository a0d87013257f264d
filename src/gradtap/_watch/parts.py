"""A step's gradient by term or by sample, gathered from its passes."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._analysis import split as analysis
from gradtap._measure.sketches import fold
from gradtap._records import SplitRecord
from gradtap._split import products
from gradtap._split.sums import ALL_SAMPLES, SplitPass, SplitSum
from gradtap._store.lines import FOLDED, SplitLine

if TYPE_CHECKING:
    from gradtap._watch.pending import WatchedPass

_TWICE = (
    "several backward passes went through one forward, so each sample has several parts. Add their losses up, and call "
    "backward once"
)


class Summary(NamedTuple):
    line: SplitLine
    folded: list[bytes]


@dataclass
class StepParts:
    sums: SplitSum = field(default_factory=SplitSum)
    accumulates: bool = False
    _forwards: set[int] = field(default_factory=set)  # their numbers

    def add(self, split: SplitPass, backward: "WatchedPass") -> None:
        """`autograd.grad` counts only where no `backward` ran."""
        if backward.accumulates and not self.accumulates:
            self.sums, self.accumulates = SplitSum(), True
        if backward.accumulates is self.accumulates:
            self.sums.add(split)
            numbers = {forward.number for forward in backward.forwards}
            if split.record.by == "samples" and numbers & self._forwards:
                self.sums.refusal = self.sums.refusal or _TWICE
            self._forwards |= numbers

    def summary(self, own: set[int] | None) -> Summary | None:
        """Over the parameters with these ids, or all."""
        sums, weights = self.sums, self.sums.weights(own)
        if sums.refusal or not weights:
            return None
        if sums.terms:
            line = _of_terms(sums.by_terms(weights))
        else:
            square = sum(float(products.gram([sums.gradients[weight][ALL_SAMPLES]])) for weight in weights)
            samples, squares = max(sums.samples[w] for w in weights), sum(sums.squares[w] for w in weights)
            line = SplitLine([[square]], 0, samples=samples, squares=squares)
        everyone = [weight for weight in sums.names if weight.requires_grad and (own is None or id(weight) in own)]
        line.numel = sum(weight.numel() for weight in everyone)
        parts = (line.terms or [ALL_SAMPLES]) if _torch.has_other_ranks() else []
        return Summary(line, [self._folded(part, everyone) for part in parts])

    def _folded(self, part: str, weights: list[Tensor]) -> bytes:
        """Each weight has its place, whether or not this rank's batch reached it."""
        sizes = (weight.numel() * (1 + weight.is_complex()) for weight in weights)
        total = torch.zeros(FOLDED, dtype=torch.float32, device="cpu")
        for weight, start in zip(weights, itertools.accumulate(sizes, initial=0), strict=False):
            if (gradient := self.sums.gradients.get(weight, {}).get(part)) is not None:
                total += fold(products.flat(gradient), start, FOLDED).float().cpu()
        return total.numpy().astype("<f4").tobytes()


def _of_terms(record: SplitRecord) -> SplitLine:
    pairs = analysis.pairs(record)
    shared = numpy.diag(pairs.diagonal())
    for (first, second), each in analysis.shared_pairs(record).items():
        shared[first, second], shared[second, first] = each.diagonal()
    with numpy.errstate(all="ignore"):
        overlap = numpy.nan_to_num(shared / pairs.diagonal()[:, None])
    names, plain_names = [term.name for term in record.terms], [term.plain_name for term in record.terms]
    return SplitLine(pairs.tolist(), 0, names, plain_names, overlap.tolist())
