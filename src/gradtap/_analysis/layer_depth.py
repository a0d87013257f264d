"""The depth of a run's sampled steps, where only modules' rows are known."""

import functools
from collections.abc import Callable, Iterator

import numpy

from gradtap._analysis.depth import EXPLODING_BY_NORMS, Account, Depth, Depths, Firing, Trend
from gradtap._analysis.ranks import View
from gradtap._errors import listed
from gradtap._records import FindingRecord, Site
from gradtap._store.reader import RowLayout, SampledRows
from gradtap._words import count, title


@functools.lru_cache(maxsize=64)
def layers(layout: RowLayout) -> numpy.ndarray:
    """The `grad_output` rows of the innermost recorded modules that learn, in backward order."""
    rows = {name: row for row, (name, kind, _) in reversed(list(enumerate(layout.series))) if kind == "grad_output"}
    outer = {part for name in rows for part in _around(name)}
    owners = {part for name, kind, _ in layout.series if kind == "param_grad" for part in _around(name)}
    inner = sorted((row for name, row in rows.items() if name not in outer), reverse=True)
    return numpy.array([row for row in inner if layout.series[row][0] in owners] or inner, int)


def _around(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts))]


@functools.lru_cache(maxsize=64)
def layer_names(layout: RowLayout) -> list[str]:
    return [layout.series[row][0] for row in layers(layout)]


class LayerDepth(Depth):
    def __init__(self, rows: SampledRows, *, has_flowed: bool = False) -> None:
        """`has_flowed` if an earlier sampled step had a gradient at every layer."""
        self._rows, self._has_flowed = rows, has_flowed
        self.names = layer_names(rows.layout)
        self.sizes = rows.columns["norm"][layers(rows.layout)]
        self.top = float(self.sizes[:2].max(initial=0))

    def relus(self) -> list[Firing]:
        found = []
        for relu in self._rows.relus:
            if relu.samples * relu.units >= 8:
                site = Site(relu.file, relu.line, "", relu.source) if relu.file else None
                found.append(Firing("ReLU", relu.name, site, relu.units, relu.dead, relu.samples, relu.fired, None))
        return found

    def account(self, trend: Trend, beyond: list[int]) -> Account | None:
        if trend == "vanishing":
            place, end = self._vanishes_from(beyond), len(self.names) - 1
        else:
            place, end = self._explodes_from(beyond), int(self.sizes.argmax())
        if place is None:
            return None
        names = self.names
        return Account(
            (names[0], float(self.sizes[0])),
            (names[end], float(self.sizes[end])),
            names[place],
            None,
            f"It is out of bounds from {title(names[place])} back. A trace of one step names the ops.",
            f"{count(len(names) - place, 'layer')}: {listed(names[place:][::-1], 4, quote=False)}.",
        )

    def _vanishes_from(self, beyond: list[int]) -> int | None:
        """A small branch doesn't count while a larger gradient carries on to the layers before it."""
        sizes, layer_count = self.sizes, len(self.sizes)
        place = max(set(range(layer_count)).difference(beyond)) + 1
        if place == layer_count:
            return None
        last_sound = sizes[place - 1] / self.top
        starts_at_zero = not sizes[place:].any() and last_sound > 1e-3 and not self._has_flowed
        only_the_first = place == layer_count - 1 and last_sound > 1e-2 and layer_count > 4
        return None if starts_at_zero or only_the_first else place

    def _explodes_from(self, beyond: list[int]) -> int | None:
        reached = numpy.maximum.accumulate(numpy.maximum(self.sizes, self.top))
        gain, jump = reached[-1] / self.top, (reached[1:] / reached[:-1]).max()
        by_one_normalisation = jump * jump > gain and gain < EXPLODING_BY_NORMS
        return None if by_one_normalisation else beyond[0]


def _finite_depths(view: View, team: list[int | None]) -> Iterator[tuple[int, LayerDepth]]:
    has_flowed = False
    for step, keys in view.sampled_by(team).items():
        depth = LayerDepth(view.joined_norms(keys), has_flowed=has_flowed)
        if numpy.isfinite(depth.sizes).all():
            yield step, depth
            has_flowed = has_flowed or bool(depth.sizes.all())


class SampledDepths(Depths):
    def __init__(self, view: View) -> None:
        # Of optimizers that share a backward, each has the rows of only its own layers.
        self._by_team = [list(_finite_depths(view, team)) for team in view.teams()]

    def each(self, find: Callable[[Depth], FindingRecord | None]) -> Iterator[FindingRecord]:
        """For each team: at the start of the stretch that lasts to the end, or a note of the first that passed."""
        for depths in self._by_team:
            first, current, ended = None, None, 0
            for step, depth in depths:
                finding = find(depth)
                if finding is not None and current is None:
                    current, finding.step = finding, step
                    first = first or finding
                elif finding is None and current is not None:
                    ended, current = ended or step, None
            if current is not None:
                yield current
            elif first is not None:
                first.severity, first.cause = "note", f"{first.cause} By step {ended:,} it had passed."
                yield first
