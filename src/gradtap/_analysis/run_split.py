"""A run's terms and noise scale over time, merged over ranks.

A rank stores its own products exactly. Those between ranks come from folded gradients: a watch runs no collective.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy

from gradtap._analysis import split as analysis
from gradtap._analysis.split import Noise
from gradtap._store import reader
from gradtap._store.lines import FOLDED, Header, SplitLine
from gradtap._store.reader import Floats, Key, Stored

_DECAY = 0.95  # with each sampled step
_OUTLIER = 4  # times the last step's mean square, beyond which a step gains no weight


@dataclass
class StepSplit:
    terms: list[str]
    plain_names: list[str]
    pairs: Floats  # for samples, only the square of their sum
    overlap: Floats
    numel: int
    samples: int = 0
    squares: float = 0.0
    is_estimate: bool = False
    noise_scale: float = math.nan  # smoothed

    @staticmethod
    def of(line: SplitLine) -> "StepSplit":
        pairs, overlap = numpy.array(line.pairs, float), numpy.array(line.overlap, float)
        squares = math.nan if line.squares is None else line.squares
        return StepSplit(line.terms, line.plain_names, pairs, overlap, line.numel, line.samples, squares)

    def norms(self) -> dict[str, float]:
        return dict(zip(self.terms, numpy.sqrt(self.pairs.diagonal()).tolist(), strict=False))

    def conflicts(self) -> dict[tuple[str, str], float]:
        """The cosine of each two terms that have one."""
        cosines, numbered = analysis.cosines(self.pairs).tolist(), list(enumerate(self.terms))
        found = {(a, b): cosines[i][j] for (i, a), (j, b) in itertools.combinations(numbered, 2)}
        return {pair: cosine for pair, cosine in found.items() if not math.isnan(cosine)}

    def shared_pairs(self) -> dict[tuple[int, int], Floats]:
        """As `analysis.shared_pairs`."""
        squares = self.pairs.diagonal()[:, None] * self.overlap if self.terms else self.pairs
        return {
            (i, j): numpy.array([[squares[i, j], self.pairs[i, j]], [self.pairs[i, j], squares[j, i]]])
            for i, j in itertools.combinations(range(len(self.terms)), 2)
            if squares[i, j]
        }


@dataclass
class SmoothedNoise:
    """The ratio of two running means. Each step counts in units of the one before, since gradients shrink a lot."""

    _sums: Floats = field(default_factory=lambda: numpy.zeros(2))
    _last: float = 0.0

    def add(self, split: StepSplit) -> float:
        """The noise scale so far. NaN if this step says nothing of it."""
        if split.samples < 2:
            return math.nan
        noise = numpy.array(Noise.of(split.samples, split.squares, float(split.pairs[0, 0])))
        mean_square = split.squares / split.samples
        if not (mean_square > 0 and numpy.isfinite(noise).all()):
            return math.nan
        unit = max(self._last, mean_square / _OUTLIER) if self._last else mean_square
        self._sums, self._last = _DECAY * self._sums + noise / unit, mean_square
        return Noise(*self._sums.tolist()).scale


def summed(splits: Sequence[StepSplit]) -> StepSplit:
    """The products and the samples of all, added up. Terms of one name are one term."""
    names = {name: plain for split in splits for name, plain in zip(split.terms, split.plain_names, strict=True)}
    size = len(names) or 1
    whole = StepSplit(list(names), list(names.values()), numpy.zeros((size, size)), numpy.zeros((size, size)), 0)
    with numpy.errstate(all="ignore"):
        for split in splits:
            places = numpy.ix_(_places(split, whole), _places(split, whole))
            whole.pairs[places] += split.pairs
            whole.overlap[places] += split.overlap * split.pairs.diagonal()[:, None] if names else 0
            whole.numel, whole.samples = whole.numel + split.numel, whole.samples + split.samples
            whole.squares += split.squares
            whole.is_estimate |= split.is_estimate
        whole.overlap = numpy.nan_to_num(whole.overlap / whole.pairs.diagonal()[:, None])
    return whole


def _places(split: StepSplit, whole: StepSplit) -> list[int]:
    return [whole.terms.index(name) for name in split.terms] or [0]


def _over_ranks(by_rank: list[tuple[Header, Stored]]) -> StepSplit | None:
    """The whole batch's gradient is the mean of the ranks'."""
    splits = [StepSplit.of(stored.split) for _, stored in by_rank if stored.split is not None]
    if len(splits) < len(by_rank) or len({bool(split.terms) for split in splits}) > 1:
        return None
    if len(splits) == 1:
        return splits[0]
    whole = summed(splits)
    total = numpy.zeros((len(whole.pairs), FOLDED))
    with numpy.errstate(all="ignore"):
        for split, (_, stored) in zip(splits, by_rank, strict=True):
            own, places = reader.folded(stored), _places(split, whole)
            total[places] += own
            whole.pairs[numpy.ix_(places, places)] -= own @ own.T
        whole.pairs = (whole.pairs + total @ total.T) / len(splits) ** 2
    numpy.fill_diagonal(whole.pairs, numpy.maximum(whole.pairs.diagonal(), 0))
    whole.squares /= len(splits) ** 2
    whole.numel = max(split.numel for split in splits)
    whole.is_estimate = whole.numel > FOLDED
    return whole


def over_time(sampled: dict[Key, list[tuple[Header, Stored]]]) -> dict[Key, StepSplit]:
    """For the sampled steps that every rank has split."""
    found = {}
    noise: dict[int | None, SmoothedNoise] = defaultdict(SmoothedNoise)
    for key, by_rank in sampled.items():
        # Ranks that see the same data count once.
        distinct = {(header.batch, header.stage): (header, stored) for header, stored in by_rank}
        if (split := _over_ranks(list(distinct.values()))) is not None:
            split.noise_scale = noise[key[1]].add(split)
            found[key] = split
    return found


def numbers(split: StepSplit) -> Iterator[tuple[str, str, str, float]]:
    """The kind, name, key and value of each row."""
    yield from (("term", name, "", norm) for name, norm in split.norms().items())
    yield from (("conflict", *pair, cosine) for pair, cosine in split.conflicts().items())
    if math.isfinite(split.noise_scale):
        yield "noise_scale", "", "", split.noise_scale
