"""What the graph held for the backward: as rows, as a table by line and by module, and as a note on an error."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from gradtap._errors import listed
from gradtap._records import SavedStorage, Site, TraceRecord, Uncounted
from gradtap._words import count, percent, plain, size, title

if TYPE_CHECKING:
    from rich.text import Text

    from gradtap._output.terminal import Lines

Key = TypeVar("Key", bound=Hashable)

_MOST_LINES, _MOST_MODULES, _LINES_IN_A_NOTE = 10, 20, 5
_OUTSIDE = "loss"  # the address of what lies outside the model
_WHY_UNCOUNTED = {
    "hidden": "PyTorch doesn't show what these saved",
    "packed": "hooks packed what these saved into objects that hold no tensor",
}


class MemoryRows(list[dict[str, Any]]):
    """A list of rows that prints as a table."""

    def __init__(self, record: TraceRecord, saved: list[SavedStorage], *, of_one_pass: bool = False) -> None:
        addresses = record.addresses()
        super().__init__(_row(each, addresses) for each in saved)
        self._record, self._saved, self._of_one_pass = record, saved, of_one_pass

    def _lines(self, *, full: bool = False) -> "Lines":
        from gradtap._output.terminal import Lines

        lines = Lines()
        _write_totals(lines, self._record, self._saved, of_one_pass=self._of_one_pass)
        if self._saved:
            _write_by_line(lines, self._saved, None if full else _MOST_LINES)
            _write_by_module(lines, self._record, self._saved, None if full else _MOST_MODULES)
        for why in why_uncounted(self._record.memory.uncounted if self._record.memory else []):
            lines.wrap(("Not counted: ", "bold"), why)
        return lines

    def __repr__(self) -> str:
        return str(self._lines())

    def __rich__(self) -> "Text":
        return self._lines().__rich__()


def _row(saved: SavedStorage, addresses: list[str]) -> dict[str, Any]:
    return {
        "address": _OUTSIDE if saved.call is None else addresses[saved.call],
        "op": saved.op,
        "file": saved.site and saved.site.file,
        "line": saved.site and saved.site.line,
        "shape": saved.shape,
        "dtype": saved.dtype,
        "bytes": saved.bytes,
    }


def _total(saved: Iterable[SavedStorage]) -> int:
    return sum(each.bytes for each in saved)


def _largest_first(
    saved: list[SavedStorage], key: Callable[[SavedStorage], Key]
) -> list[tuple[Key, list[SavedStorage]]]:
    groups: dict[Key, list[SavedStorage]] = defaultdict(list)
    for each in saved:
        groups[key(each)].append(each)
    return sorted(groups.items(), key=lambda group: -_total(group[1]))


def by_line(saved: list[SavedStorage]) -> list[tuple[Site | None, list[SavedStorage]]]:
    """A library's line is one line, whoever called it."""
    groups = _largest_first(saved, lambda each: each.site and (each.site.file, each.site.line))
    return [(group[0].site, group) for _, group in groups]


def by_tensor(saved: list[SavedStorage]) -> list[tuple[tuple[str, str, tuple[int, ...], bool], list[SavedStorage]]]:
    return _largest_first(saved, lambda each: (each.op, each.dtype, each.shape, each.is_part))


def _contents(saved: list[SavedStorage]) -> str:
    """The kind of tensor that takes the most room: "gelu: 4 × float32 [16, 64, 1024]"."""
    (op, dtype, shape, is_part), group = by_tensor(saved)[0]
    text = f"{op}: "
    if len(group) > 1:
        text += f"{len(group):,} × "
    text += f"{dtype} {list(shape)}"
    if is_part:
        text += " in a larger storage"
    if len(saved) > len(group):
        text += f", and {len(saved) - len(group):,} more"
    return text


def _write_totals(lines: "Lines", record: TraceRecord, saved: list[SavedStorage], *, of_one_pass: bool) -> None:
    if not saved:
        lines.wrap("Nothing was counted as saved for the backward, parameters aside.")
        return
    headline = f"{size(_total(saved))} saved for the backward"
    lines.wrap((headline, "bold"), f", in {count(len(saved), 'storage')}, parameters aside.")
    if devices := devices_sentence(saved):
        lines.wrap(devices)
    if len(record.passes) > 1 and not of_one_pass:
        by_pass = [0] * len(record.passes)
        for each in saved:
            for index in each.passes:
                by_pass[index] += each.bytes
        most = max(by_pass)
        lines.wrap(
            f"That is over {count(len(by_pass), 'pass')}. The largest graph, of pass {by_pass.index(most)}, "
            f"held {size(most)}."
        )
    if unused := unused_sentence(record, saved):
        lines.wrap(unused)
    lines.blank()


def devices_sentence(saved: list[SavedStorage]) -> str:
    devices = _largest_first(saved, lambda each: each.device)
    if len(devices) < 2:
        return ""
    return "By device: " + ", ".join(f"{size(_total(group))} on {device}" for device, group in devices) + "."


def unused_sentence(record: TraceRecord, saved: list[SavedStorage]) -> str:
    unused = [each for each in saved if not each.passes]
    if not (record.passes and unused):
        return ""
    return f"No backward went through the ops that saved {size(_total(unused))} of it."


def _amount(part: int, whole: int) -> str:
    return f"{size(part):>9} {percent(part / whole):>5}  "


def _write_by_line(lines: "Lines", saved: list[SavedStorage], most: int | None) -> None:
    whole, groups = _total(saved), by_line(saved)
    lines.add((f"{'saved':>9} {'share':>5}  line", "bold"))
    for site, group in groups[:most]:
        amount = _amount(_total(group), whole)
        if site is None:
            lines.add(amount, "(no line)")
        else:
            lines.source(site, indent=0, label=amount)
        lines.wrap((_contents(group), "dim"), indent=len(amount) + 2)
    if most is not None and len(groups) > most:
        rest = sum(_total(group) for _, group in groups[most:])
        lines.add((f"{_amount(rest, whole)}{count(len(groups) - most, 'more line')}", "dim"))
    lines.blank()


class Holder:
    """All calls of one name under one parent, with those inside them."""

    def __init__(self, name: str, kind: str) -> None:
        self.name, self.kind = name, kind
        self.bytes = 0
        self.own: list[SavedStorage] = []  # saved by its own ops
        self.children: dict[str, Holder] = {}

    def child(self, name: str, kind: str) -> "Holder":
        return self.children.setdefault(name, Holder(name, kind))


def module_tree(record: TraceRecord, saved: list[SavedStorage]) -> Holder:
    top = Holder("", "")
    for call, group in _largest_first(saved, lambda each: each.call):
        path = []
        while call is not None:
            path.append((title(record.calls[call].name), record.calls[call].type))
            call = record.calls[call].parent
        module = top
        for name, kind in reversed(path or [("(outside the model)", "")]):
            module = module.child(name, kind)
            module.bytes += _total(group)
        module.own += group
        top.bytes += _total(group)
    order = {title(call.name): index for index, call in reversed(list(enumerate(record.calls)))}
    pending = [top]
    for module in pending:
        module.children = dict(sorted(module.children.items(), key=lambda item: order.get(item[0], len(record.calls))))
        pending += module.children.values()
    return top


def _listing(top: Holder) -> list[tuple[int, Holder, int]]:
    """Each module's depth and how many stand in its row: neighbours of one type and size are listed once."""
    rows = []
    pending = [(-1, top, 1)]
    while pending:
        depth, module, repeats = pending.pop()
        rows.append((depth, module, repeats))
        runs: list[list[Holder]] = []
        for child in module.children.values():
            if runs and (runs[-1][0].kind, runs[-1][0].bytes) == (child.kind, child.bytes) and child.children:
                runs[-1].append(child)
            else:
                runs.append([child])
        pending += [(depth + 1, run[0], len(run)) for run in reversed(runs)]
    return rows[1:]


def _write_by_module(lines: "Lines", record: TraceRecord, saved: list[SavedStorage], most: int | None) -> None:
    from gradtap._output.terminal import fit

    if not record.calls:
        return
    whole, rows = _total(saved), _listing(module_tree(record, saved))
    # A module holds no less than one inside it, so the largest rows still form a tree.
    largest = sorted(range(len(rows)), key=lambda at: (-rows[at][1].bytes, rows[at][0]))
    lines.add((f"{'saved':>9} {'share':>5}  module, with those inside it", "bold"))
    for depth, module, repeats in (rows[at] for at in sorted(largest[:most])):
        start = _amount(module.bytes, whole) + " " * min(2 * depth, 12)
        end = f"  {module.kind}"
        if repeats > 1:
            end += f", and {repeats - 1:,} more as large"
        name = fit(module.name, max(16, lines.width - len(start) - len(end)), keep_end=True).rstrip()
        lines.add(start + name, (end, "dim"))
    if most is not None and len(rows) > most:
        lines.add((f"{count(len(rows) - most, 'smaller module')} left out.", "dim"))
    lines.blank()


def why_uncounted(uncounted: list[Uncounted]) -> Iterator[str]:
    for why, reason in _WHY_UNCOUNTED.items():
        ops = [f"{each.op} at {each.site.label}" if each.site else each.op for each in uncounted if each.why == why]
        if ops:
            yield f"{reason}: {listed(list(dict.fromkeys(ops)), 4, quote=False)}."


def out_of_memory_note(record: TraceRecord, saved: list[SavedStorage]) -> str:
    if not saved:
        return "gradtap: the trace had counted nothing as saved for the backward, so the memory went elsewhere."
    text = [f"gradtap: {size(_total(saved))} had been saved for the backward, parameters aside. The largest lines:"]
    for site, group in by_line(saved)[:_LINES_IN_A_NOTE]:
        place = f"{site.file}:{site.line}: {site.source}" if site else "(no line)"
        text += [f"{size(_total(group)):>11}  {place}", f"{'':15}{_contents(group)}"]
    text.append("t.memory() has every line and module. Checkpointing, a smaller batch or autocast would save less.")
    return "\n".join(map(plain, text))
