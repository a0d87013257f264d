"""Measures how an optimizer's step changes weights, with no copy of the large ones.

Of a large weight only every n-th entry is kept. The stride is a prime that doesn't divide the size, so the subset runs
through all rows and columns. Its first entry follows from the weight's name, so it is the same in every step and run.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._measure import stats
from gradtap._measure.meter import Fetched, Meter, Reading, each_in_one_pass, on_host

# Weights with no more entries than this in all are copied whole.
WHOLE_ON_HOST, WHOLE_ON_DEVICE = 1 << 22, 1 << 18
# Else a weight keeps one entry in so many, within these bounds.
ONE_IN, FEWEST, MOST = 32, 1 << 12, 1 << 17


class Change(NamedTuple):
    reading: Reading
    weight_norms: Fetched  # as they were before the step
    place: int  # among those
    is_estimate: bool


class Changes:
    """Make it before the step, and call `measure` after it."""

    def __init__(self, weights: dict[str, Tensor], meter: Meter) -> None:
        self._meter = meter
        room = WHOLE_ON_HOST if all(map(on_host, weights.values())) else WHOLE_ON_DEVICE
        self._are_whole = sum(weight.numel() for weight in weights.values()) <= room
        self._norms = meter.norms(list(weights.values()))
        self._before = {name: self._subset(name, weight).clone() for name, weight in weights.items()}

    def _subset(self, name: str, weight: Tensor) -> Tensor:
        if self._are_whole or weight.numel() <= FEWEST or not _torch.is_ordinary(weight):
            return weight
        values = stats.stored_values(weight)[0]
        wanted = min(MOST, max(FEWEST, len(values) // ONE_IN))
        stride = stats.prime_from(-(-len(values) // wanted))
        while len(values) % stride == 0:
            stride = stats.prime_from(stride + 1)
        return values[zlib.crc32(name.encode(errors="replace")) % stride :: stride]

    def measure(self, weights: dict[str, Tensor]) -> Iterator[tuple[str, Change]]:
        """`weights` are looked up anew, since a step may put other tensors in their place."""
        pairs = {name: (self._subset(name, weights[name]), old) for name, old in self._before.items()}
        pairs = {name: (new, old) for name, (new, old) in pairs.items() if new.shape == old.shape}
        readings = dict(zip(pairs, each_in_one_pass(list(pairs.values())), strict=True))
        remaining = {name: pair for name, pair in pairs.items() if readings[name] is None}
        if remaining:
            news, olds = map(list, zip(*remaining.values(), strict=True))
            if all(type(old) is Tensor and old.layout is torch.strided for old in olds):
                _torch.subtract_from_each(olds, news)
                _torch.negate_each(olds)
            else:
                olds = [new - old for new, old in remaining.values()]
            readings.update(zip(remaining, self._meter.measure_all(olds), strict=True))
        for place, (name, old) in enumerate(self._before.items()):
            if (reading := readings.get(name)) is not None:
                is_estimate = old.numel() < weights[name].numel()
                if is_estimate:
                    reading.sample_of = reading.stands_for = weights[name].numel()
                yield name, Change(reading, self._norms, place, is_estimate)
