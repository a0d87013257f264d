"""Folds stretches of a path that repeat, such as a transformer's blocks or an RNN's time steps."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from gradtap._analysis.explain import Fold, Fork, Item, Move

_MOST_TRIES = 40  # periods tried from each place
_NUMBERS = re.compile(r"\d+")


def _signature(item: Item) -> Hashable:
    if isinstance(item, Move) and not item.born_here:
        return item.name, item.site, _NUMBERS.sub("", item.owner)
    return "fork" if isinstance(item, Fork) else id(item)  # a rewrite, or a NaN's birth, is never folded away


def repeats(signatures: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """Stretches that repeat, as (start, period, times), from the left."""
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    found, start = [], 0
    while start < len(keys):
        best = (0, 0)
        later = places[keys[start]]
        first = bisect.bisect_right(later, start)
        for place in later[first : first + _MOST_TRIES]:
            period, times = place - start, 1
            if period * 2 > len(keys) - start:
                break
            if best[0] and period % best[0] == 0 and period < best[0] * best[1]:
                continue
            while keys[start + period * times : start + period * (times + 1)] == keys[start : start + period]:
                times += 1
            if period * (times - 1) >= 6 and period * times > best[0] * best[1]:
                best = (period, times)
        if best[1]:
            found.append((start, *best))
        start += best[0] * best[1] or 1
    return found


def fold(items: list[Item]) -> list[Item]:
    folded: list[Item] = []
    done = 0
    for start, period, times in repeats([_signature(item) for item in items]):
        stretches = [items[start + period * k : start + period * (k + 1)] for k in range(1, times)]
        folded += [*items[done:start], *fold(items[start : start + period])]
        folded.append(Fold([_summary(stretch) for stretch in stretches], period))
        done = start + period * times
    return folded + items[done:]


def _summary(items: list[Item]) -> tuple[str, float | None, float | None]:
    moves = [item for item in items if isinstance(item, Move)]
    if not moves:
        return "", None, None
    last = items[-1]
    if isinstance(last, Fork):
        after = last.total.norm if last.total else None
    else:
        after = max((stats.norm for _, stats in moves[-1].sent), default=None)
    # Name it by the deepest module that holds most of its steps: a repeat may begin a step before its block.
    owners = sorted(move.owner.split(".") for move in moves)
    middle = owners[len(owners) // 4 : len(owners) - len(owners) // 4]
    name = ".".join(
        a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(middle[0], middle[-1], strict=False))
    )
    return name or " to ".join(dict.fromkeys([moves[0].owner, moves[-1].owner])), moves[0].received, after
