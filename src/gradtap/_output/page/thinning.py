"""Fewer points and columns for a long run, with no spike, NaN or inf lost."""

import base64
import math
from collections.abc import Collection
from typing import NamedTuple, TypeVar

import numpy

from gradtap._store.reader import Floats, Key

MISSING = -1.0  # in a table's cell
_FLOAT32_RANGE = (1.2e-38, 3.4e38)
T = TypeVar("T")


class CurvePoint(NamedTuple):
    step: int
    value: float


def packed(table: Floats) -> str:
    """As float32, in which a number that is too small or too large stays neither zero nor infinite."""
    with numpy.errstate(invalid="ignore"):
        table = numpy.where((table > 0) & numpy.isfinite(table), table.clip(*_FLOAT32_RANGE), table)
    return base64.b64encode(table.astype("<f4").tobytes()).decode()


def stretches(items: list[T], most: int) -> list[list[T]]:
    """Cut into at most `most` stretches of nearly equal length."""
    if not items:
        return []
    most = max(1, min(most, len(items)))
    return [items[len(items) * k // most : len(items) * (k + 1) // most] for k in range(most)]


def span(keys: list[Key]) -> list[int]:
    """The first step and the last."""
    return [keys[0][0], keys[-1][0]]


def height(value: float | None) -> float:
    """For finding a peak: NaN and either infinity are highest."""
    if value is None:
        return -math.inf
    if not math.isfinite(value):
        return math.inf
    return value


class Thinner:
    """Thins curves, but keeps their points at the `marked` steps. It adds to `notes` when it does."""

    def __init__(self, marked: Collection[int], notes: list[str]) -> None:
        self.marked, self._notes = marked, notes

    def __call__(self, points: list[CurvePoint], most: int) -> list[CurvePoint]:
        """The two ends, and of each of `most` stretches its lowest and highest point and its first NaN or inf."""
        if len(points) <= 3 * most:
            return points
        self._notes.append("Thinned: long curves keep each stretch's highest and lowest point.")
        kept = [points[0], points[-1], *(point for point in points if point.step in self.marked)]
        for stretch in stretches(points, most):
            finite = [point for point in stretch if math.isfinite(point.value)] or stretch
            kept.append(min(finite, key=lambda point: point.value))
            kept.append(max(finite, key=lambda point: point.value))
            kept.append(max(stretch, key=lambda point: height(point.value)))
        by_step = {point.step: point for point in kept}
        return [by_step[step] for step in sorted(by_step)]
