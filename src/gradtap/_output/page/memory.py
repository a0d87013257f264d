"""What a trace's graphs held for the backward, by module and line, as the icicle needs it."""

from collections import defaultdict

from gradtap._output import memory
from gradtap._output.memory import Holder
from gradtap._output.page.data import Data, Numbering
from gradtap._records import SavedStorage, Site, TraceRecord
from gradtap._words import plain, size


def memory_data(
    record: TraceRecord, backward: int | None, most_modules: int, sites: Numbering[Site | None], texts: Numbering[str]
) -> Data | None:
    """Of one pass's graph. With at most one pass it is all that was saved, as in `t.memory()`."""
    if record.memory is None:
        return None
    saved = record.memory.saved
    remarks = [f"Not counted: {why}" for why in memory.why_uncounted(record.memory.uncounted)]
    if len(record.passes) > 1:
        if unused := sum(each.bytes for each in saved if not each.passes):
            remarks.append(f"Another {size(unused)} was saved by ops that no backward went through.")
        saved = [each for each in saved if backward in each.passes]
    remarks += [memory.devices_sentence(saved), memory.unused_sentence(record, saved)]

    parents = _parents(memory.module_tree(record, saved))
    # A module holds no less than one inside it, so the largest still form a tree.
    largest = set(sorted(parents, key=lambda module: -module.bytes)[:most_modules])
    if len(largest) < len(parents):
        remarks.append(f"Thinned: the {len(parents) - len(largest):,} smallest modules count in those around them.")
    modules: list[list[int | None]] = []
    places: dict[Holder | None, int | None] = {None: None}  # of each module, or of the nearest around it that is shown
    held: dict[int | None, list[SavedStorage]] = defaultdict(list)
    for module, parent in parents.items():
        places[module] = len(modules) if module in largest else places[parent]
        if module in largest:
            modules.append([texts(plain(module.name)), texts(plain(module.kind)), places[parent]])
        held[places[module]] += module.own

    line_of = {id(each): site for site, group in memory.by_line(saved) for each in group}
    tensors = []
    for place, storages in held.items():
        for _, on_line in memory.by_line(storages):
            for (op, dtype, shape, is_part), group in memory.by_tensor(on_line):
                kind = f"{dtype} {list(shape)}" + (" in a larger storage" if is_part else "")
                words = [sites(line_of[id(group[0])]), texts(plain(op)), texts(plain(kind))]
                tensors.append([place, *words, len(group), sum(each.bytes for each in group)])
    return {"modules": modules, "tensors": tensors, "remarks": [plain(remark) for remark in remarks if remark]}


def _parents(top: Holder) -> dict[Holder, Holder | None]:
    """Of every module, outermost first."""
    pairs: list[tuple[Holder, Holder | None]] = [(top, None)]
    for module, _ in pairs:
        pairs += [(child, module) for child in module.children.values()]
    return dict(pairs)
