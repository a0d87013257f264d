"""What follows from the products that a split keeps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy

from gradtap._records import SplitRecord
from gradtap._words import number

SWAMPED = 100  # times smaller than another term
OPPOSED = -0.5  # a cosine


def part_names(record: SplitRecord) -> list[str | int]:
    if record.by == "terms":
        return [term.name for term in record.terms]
    return [*range(record.samples), *["rest"] * record.has_rest]


def _summed(record: SplitRecord, names: Iterable[str] | None, field: str) -> numpy.ndarray:
    count = len(part_names(record))
    total = numpy.zeros((count, count) if field == "pairs" else count)
    with numpy.errstate(all="ignore"):
        for name in record.products if names is None else names:
            total += getattr(record.products[name], field)
    return total


def norms(record: SplitRecord, names: Iterable[str] | None = None) -> numpy.ndarray:
    """Of each part, over these parameters or all."""
    return numpy.sqrt(_summed(record, names, "squares"))


def shares(record: SplitRecord, names: Iterable[str] | None = None) -> numpy.ndarray:
    with_whole = _summed(record, names, "with_whole")
    with numpy.errstate(all="ignore"):
        return with_whole / with_whole.sum()


def ranked(record: SplitRecord) -> list[int]:
    """The samples, with the largest share first, whatever its sign. If the whole is not finite, by norm."""
    sizes = numpy.abs(shares(record))
    if not numpy.isfinite(sizes).all():
        sizes = numpy.nan_to_num(norms(record), nan=math.inf)
    return numpy.argsort(-sizes[: record.samples], kind="stable").tolist()


def largest_in(record: SplitRecord) -> list[str]:
    """For each part, the module in which its norm is largest; "" if it has no gradient."""
    layers = by_layer(record, len(record.products))
    sizes, names = numpy.array([norms(record, members) for members in layers.values()]), list(layers)
    return [names[place] if size else "" for place, size in zip(sizes.argmax(0), sizes.max(0), strict=True)]


def pairs(record: SplitRecord, names: Iterable[str] | None = None) -> numpy.ndarray:
    """Each term's product with each."""
    return _summed(record, names, "pairs")


def cosines(products: numpy.ndarray) -> numpy.ndarray:
    """NaN for a term that has no gradient."""
    sizes = numpy.sqrt(products.diagonal())
    with numpy.errstate(all="ignore"):
        return (products / sizes / sizes[:, None]).clip(-1, 1)


class Noise(NamedTuple):
    """Unbiased estimates from one batch (McCandlish et al., 2018, appendix A), for a loss that is a sum of parts."""

    spread: float  # the trace of the covariance of one sample's part
    signal: float  # the square of its mean

    @staticmethod
    def of(samples: int, sum_of_squares: float, square_of_sum: float) -> "Noise":
        spread = (sum_of_squares - square_of_sum / samples) / (samples - 1)
        return Noise(max(spread, 0.0), (square_of_sum - sum_of_squares) / (samples * (samples - 1)))

    @property
    def scale(self) -> float:
        """Infinite if no signal shows in the noise."""
        if not (math.isfinite(self.spread) and math.isfinite(self.signal)):
            return math.nan
        return self.spread / self.signal if self.signal > 0 else math.inf


def noise_scale_of(record: SplitRecord) -> float | None:
    if record.samples < 2:
        return None
    squares, with_whole = _summed(record, None, "squares").tolist(), _summed(record, None, "with_whole").tolist()
    square_of_sum = sum(with_whole)
    if record.has_rest:
        square_of_sum += squares[-1] - 2 * with_whole[-1]
    return Noise.of(record.samples, sum(squares[: record.samples]), square_of_sum).scale


def shared_pairs(record: SplitRecord) -> dict[tuple[int, int], numpy.ndarray]:
    """For each two terms, their products over the parameters that both reach: each has its own head, say."""
    found = {}
    for first in range(len(record.terms)):
        for second in range(first + 1, len(record.terms)):
            names = [name for name, each in record.products.items() if each.squares[first] and each.squares[second]]
            if names:
                found[first, second] = pairs(record, names)[numpy.ix_([first, second], [first, second])]
    return found


def remarks(names: Sequence[str], sizes: Sequence[float], shared: dict[tuple[int, int], numpy.ndarray]) -> list[str]:
    """On terms that have no gradient, are swamped, or are strongly opposed. `sizes` are their norms."""
    found = []
    for name, size in zip(names, sizes, strict=True):
        if not math.isfinite(size):
            found.append(f"The gradient of {name} is not finite.")
        elif not size:
            found.append(f"{name} has no gradient at any parameter.")
    swamped: dict[int, tuple[float, int]] = {}
    for pair, products in shared.items():
        (smaller, weak), (larger, strong) = sorted(zip(numpy.sqrt(products.diagonal()).tolist(), pair, strict=True))
        if not numpy.isfinite(products).all() or not smaller:
            continue
        if larger > SWAMPED * smaller:
            swamped[weak] = max(swamped.get(weak, (0.0, 0)), (larger / smaller, strong))
        elif (cosine := float(cosines(products)[0, 1])) < OPPOSED:
            found.append(
                f"{names[pair[0]]} and {names[pair[1]]} are strongly opposed: their cosine is {cosine:.2f} on the "
                "parameters that both reach, so each undoes much of the other."
            )
    for weak, (factor, strong) in swamped.items():
        found.append(
            f"{names[weak]} is swamped: on the parameters that both reach, the gradient of {names[strong]} is "
            f"{number(factor)} times as large. If it should shape them, raise its weight."
        )
    return found


def by_layer(record: SplitRecord, most: int) -> dict[str, list[str]]:
    """The parameters of each module, with names cut to the greatest depth that gives at most `most` of them."""
    owners = {name: name.split(".")[:-1] or [name] for name in record.products}
    groups: dict[str, list[str]] = {}
    for depth in range(max(map(len, owners.values()), default=1), 0, -1):
        finer, groups = groups, {}
        for name, path in owners.items():
            groups.setdefault(".".join(path[:depth]), []).append(name)
        if len(groups) <= most:
            return finer if len(groups) < 4 and finer else groups  # a model's one trunk says nothing
    return groups
