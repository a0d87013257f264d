"""A pass's gradient by term or by sample, as the page needs it."""

import numpy

from gradtap._analysis import split as analysis
from gradtap._output import split as words
from gradtap._output.page.data import Data, Numbering, short
from gradtap._records import Site, SplitRecord
from gradtap._words import count, plain

_MOST_SAMPLES = 256
_MOST_NORMS = 20_000  # of the listed samples, by layer


def split_data(record: SplitRecord | None, sites: Numbering[Site | None]) -> Data | None:
    if record is None:
        return None
    if record.refusal:
        return {"by": record.by, "parts": [], "layers": [], "remarks": [plain(words.refusal(record))], "notes": []}
    layers = analysis.by_layer(record, words.MOST_LAYERS)
    norms, shares = analysis.norms(record), analysis.shares(record)
    by_layer = numpy.array([analysis.norms(record, members) for members in layers.values()]).T
    parts = [
        {"name": plain(str(name)), "norm": short(norms[at]), "share": short(shares[at]), "norms": _listed(by_layer[at])}
        for at, name in enumerate(analysis.part_names(record))
    ]
    if record.by == "terms":
        data = _of_terms(record, parts, layers, sites)
    else:
        data = _of_samples(record, parts, by_layer)
    if record.note:
        data["notes"].append(plain(record.note))
    return {"by": record.by, "layers": list(map(plain, layers)), **data}


def _listed(values: numpy.ndarray) -> list[float | None]:
    return [short(value) for value in values.tolist()]


def _of_terms(
    record: SplitRecord, parts: list[Data], layers: dict[str, list[str]], sites: Numbering[Site | None]
) -> Data:
    cosines = analysis.cosines(analysis.pairs(record)).round(4)
    by_layer = numpy.stack([analysis.cosines(analysis.pairs(record, members)) for members in layers.values()], -1)
    for at, (part, term) in enumerate(zip(parts, record.terms, strict=True)):
        part |= {"site": sites(term.site), "value": short(term.value), "cosines": cosines[at].tolist()}
        part["layerCosines"] = by_layer[at].round(4).tolist()
    names = [part["name"] for part in parts]
    remarks = analysis.remarks(names, analysis.norms(record).tolist(), analysis.shared_pairs(record))
    return {"parts": parts, "remarks": remarks, "notes": []}


def _of_samples(record: SplitRecord, parts: list[Data], by_layer: numpy.ndarray) -> Data:
    for part, layer in zip(parts, analysis.largest_in(record), strict=True):
        part["largestIn"] = plain(layer)
    ranked, notes = analysis.ranked(record), list(words.on_samples(record))
    most = max(1, min(_MOST_SAMPLES, _MOST_NORMS // by_layer.shape[1]))
    if others := ranked[most:]:
        together = analysis.shares(record)[others].sum()
        notes.append(
            f"Thinned: the smallest shares, of {count(len(others), 'sample')}, are not listed."
            + (f" Together they are {together:.1%}." if numpy.isfinite(together) else "")
        )
    # A NaN sorts last, so one spoiled sample leaves the others their median.
    ordered = numpy.sort(by_layer[: record.samples], axis=0)
    median = (ordered[(record.samples - 1) // 2] + ordered[record.samples // 2]) / 2
    listed = [*(parts[at] for at in ranked[:most]), *parts[record.samples :]]
    return {"parts": listed, "median": _listed(median), "remarks": [], "notes": notes}
