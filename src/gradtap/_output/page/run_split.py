"""One optimizer's terms, their conflict, and the noise scale over time, as the page needs them."""

from collections import defaultdict

from gradtap._analysis import run_split, sourceless
from gradtap._analysis.ranks import View
from gradtap._output import run_split as words
from gradtap._output.page.data import Data
from gradtap._output.page.thinning import CurvePoint, Thinner
from gradtap._words import plain

_MOST_POINTS = 400  # of one curve
_MOST_IN_ALL = 12_000


def split_data(view: View, optimizer: int | None, thin: Thinner, aliases: sourceless.Aliases) -> Data | None:
    splits = {key[0]: sourceless.split(split, aliases) for key, split in view.splits.items() if key[1] == optimizer}
    if not splits:
        return None
    curves: dict[tuple[str, str, str], list[CurvePoint]] = defaultdict(list)
    for step, split in splits.items():
        for kind, name, other, value in run_split.numbers(split):
            curves[kind, plain(name), plain(other)].append(CurvePoint(step, value))
        if split.samples:
            curves["samples", "", ""].append(CurvePoint(step, split.samples))
    most = max(4, min(_MOST_POINTS, _MOST_IN_ALL // max(1, len(curves))))
    steps = [[split] for split in splits.values()]
    return {
        "curves": [[*about, thin(points, most)] for about, points in curves.items()],
        "remarks": [plain(remark) for remark in words.on_terms(steps)],
        "notes": list(words.notes(steps)),
    }
