"""A comparison as a table."""

from gradtap._analysis.compare import SIDES, Difference, Pair
from gradtap._errors import listed
from gradtap._output.terminal import Lines, Part, fit
from gradtap._words import count, number, title, without_shared_start

_CONTEXT = 5  # rows before the first difference, in a table that is cut
_MOST_ROWS = 40
_NUMBERS_WIDTH = 48  # of a row without its name


def verdict(difference: Difference) -> str:
    if difference.first is None:
        tolerance = number(difference.tolerance)
        start = "The gradients agree"
        if difference.beyond:
            start = f"{difference.beyond} Where both sides have gradients, they agree"
        return f"{start}, to a relative tolerance of {tolerance}. {difference.coverage}{difference.why}"
    places = []
    if difference.step is not None:
        places.append(f"at step {difference.step:,}")
    # For a run, "" may mean that the layer is not known.
    if difference.first or (difference.step is None and difference.is_placed):
        places.append(f"{'at the tap' if difference.first_is_tap else 'in'} {title(difference.first)}")
    start = f"They first part {', '.join(places)}." if places else "They differ, but no call can be named."
    return " ".join(filter(None, [start, difference.why.strip(), difference.beyond, difference.coverage]))


def write_comparison(lines: Lines, difference: Difference) -> None:
    lines.wrap((verdict(difference), "bold"))
    lines.blank()
    pairs = difference.pairs
    has_forward = any(pair.forward is not None for pair in pairs)
    marked = next(iter(difference.at_first()), None)
    first = next((place for place, pair in enumerate(pairs) if pair is marked), 0)
    start = 0
    if len(pairs) > _MOST_ROWS:
        start = max(0, first - _CONTEXT)
    shown = pairs[start : start + _MOST_ROWS]
    room = lines.width - _NUMBERS_WIDTH - 9 * has_forward
    names = [title(pair.address) + " (tap)" * pair.is_tap for pair in shown]
    names = without_shared_start(names, [name for name in names if len(name) > room])
    width = min(max([4, *map(len, names)]), room)
    heads = ("norm in A", "in B", "grad out", "grad in", "params", *["output"] * has_forward)
    lines.add((f"  {fit('call', width)} " + "".join(f"{head:>9}" for head in heads), "bold"))
    for pair, name in zip(shown, names, strict=True):
        mark: Part = "  "
        if pair is marked and difference.is_placed:
            mark = ("> ", "bold red")
        cells = _cells(pair, difference.tolerance, has_forward=has_forward)
        lines.add(mark, fit(name, width, keep_end=True) + " ", *cells)
    tolerance = number(difference.tolerance)
    legend = f"In backward order. The columns after the norms are relative differences; = is under {tolerance}."
    if len(shown) < len(pairs):
        legend += f" {count(len(pairs) - len(shown), 'more row')} not shown."
    lines.wrap((legend, "dim"))
    for side, addresses in zip("AB", difference.only, strict=True):
        if addresses:
            lines.wrap(
                (f"Only in {side}: ", "bold"), listed([title(address) for address in addresses], 12, quote=False)
            )


def _cells(pair: Pair, tolerance: float, *, has_forward: bool) -> list[Part]:
    cells: list[Part] = [f"{'·' if norm is None else number(norm):>9}" for norm in pair.norms]
    for value in [*(pair.differences.get(side, 0.0) for side in SIDES), *[pair.forward] * has_forward]:
        if value is None:
            cells.append((f"{'·':>9}", "dim"))
        elif value <= tolerance:
            cells.append((f"{'=':>9}", "dim"))
        else:
            cells.append((f"{number(value):>9}", "red"))
    return cells
