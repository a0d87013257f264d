"""A comparison as a table."""

from gradtap._analysis.compare import SIDES, Difference, Pair
from gradtap._errors import listed
from gradtap._output.terminal import Lines, Part, fit
from gradtap._words import count, number, title

_CONTEXT, _MOST_ROWS = 5, 40


def verdict(difference: Difference) -> str:
    if difference.first is None:
        return f"The gradients agree, to a relative tolerance of {number(difference.tolerance)}.{difference.why}"
    step = "" if difference.step is None else f" at step {difference.step:,},"
    place = f" in {title(difference.first)}" if difference.first or difference.step is None else ""
    return f"They first part{step if place else step.rstrip(',')}{place}. {difference.why.strip()}"


def write_comparison(lines: Lines, difference: Difference) -> None:
    pairs = difference.pairs
    first = next((place for place, pair in enumerate(pairs) if pair.address == difference.first), 0)
    start = max(0, first - _CONTEXT) if len(pairs) > _MOST_ROWS else 0
    shown = pairs[start : start + _MOST_ROWS]
    width = min(max([4, *(len(title(pair.address)) for pair in shown)]), lines.width - 48)
    heads = ("norm in A", "in B", "grad out", "grad in", "params")
    lines.add((f"  {fit('call', width)} " + "".join(f"{head:>9}" for head in heads), "bold"))
    for pair in shown:
        mark = ("> ", "bold red") if pair is pairs[first] and difference.first is not None else "  "
        lines.add(mark, fit(title(pair.address), width, keep_end=True) + " ", *_cells(pair, difference.tolerance))
    tolerance = number(difference.tolerance)
    legend = f"In backward order. The last three columns are relative differences; = is under {tolerance}."
    lines.wrap(
        (legend + f" {count(len(pairs) - len(shown), 'more row')} not shown." * (len(shown) < len(pairs)), "dim")
    )
    for side, addresses in zip("AB", difference.only, strict=True):
        if addresses:
            lines.wrap(
                (f"Only in {side}: ", "bold"), listed([title(address) for address in addresses], 12, quote=False)
            )
    lines.blank()
    lines.wrap((verdict(difference), "bold"))


def _cells(pair: Pair, tolerance: float) -> list[Part]:
    cells: list[Part] = [f"{'·' if norm is None else number(norm):>9}" for norm in pair.norms]
    for side in SIDES:
        value = pair.differences.get(side, 0.0)
        cells.append((f"{'=':>9}", "dim") if value <= tolerance else (f"{number(value):>9}", "red"))
    return cells
