"""Where in a run the evidence for a finding lies."""

import math
import re
from collections.abc import Mapping, Sequence

from gradtap._analysis.ranks import OF_PARAMETERS, View
from gradtap._output.page.data import Data
from gradtap._records import FindingRecord
from gradtap._store.reader import Series
from gradtap._words import plain

# By the kind of finding: the kind of row and the statistic that show it, in the table of all layers.
_IN_THE_TABLE = {
    "dead": ("activation", "zeros"),
    "cut": ("grad_output", "norm"),
    "unused": ("grad_output", "norm"),
    "untrained": ("update", "norm"),
    "mode": ("update", "norm"),
    "hook": ("grad_input", "norm"),
    "wrong_backward": ("grad_input", "norm"),
}
_ALONG_THE_MODEL = frozenset({"vanishing", "exploding"})
_IN_THE_LOSS = frozenset({"loss", "diverging", "mixing", "lookahead", "mode", "untrained", "unused", "cut"})
Tracks = Mapping[int | None, Sequence[Series]]  # each optimizer's sampled series


def evidence(view: View, tracks: Tracks, finding: FindingRecord) -> Data | None:
    """Its `optimizers` are those on whose curves the finding is flagged."""
    if not tracks:
        return None
    optimizers = _optimizers(view, tracks, finding)
    selection: Data = {"view": "overview", "optimizers": optimizers, "step": finding.step, "rank": finding.rank}
    if finding.kind == "rank" and len(view.store.ranks) > 1:
        return selection | {"view": "ranks", "quantity": finding.quantity or "norm"}
    selection["quantity"] = "loss" if finding.kind in _IN_THE_LOSS else "norm"
    kind, measure = _IN_THE_TABLE.get(finding.kind, ("grad_output", "norm"))
    if found := _series(tracks[optimizers[0]], finding, kind):
        name, found_kind, _ = found
        selection |= {"call": plain(name), "kind": found_kind, "measure": measure if found_kind == kind else "norm"}
        if finding.kind in _IN_THE_TABLE:
            selection["view"] = "table"
        elif finding.kind in _ALONG_THE_MODEL:
            selection["view"] = "depth"
    return selection


def _optimizers(view: View, tracks: Tracks, finding: FindingRecord) -> list[int | None]:
    """The one that the finding records. Else those that its numbers or its names point to, or all."""
    if finding.optimizer is not None and finding.optimizer in tracks:
        return [finding.optimizer]
    if finding.kind in ("nonfinite", "loss") and finding.step is not None:
        steps = {optimizer: view.steps.get((finding.step, optimizer)) for optimizer in tracks}
        totals = {optimizer: (step.loss or 0) + (step.norm or 0) for optimizer, step in steps.items() if step}
        if spoiled := [optimizer for optimizer, total in totals.items() if not math.isfinite(total)]:
            return spoiled
    where = finding.where.partition("#")[0]
    affected = set(re.findall(r"[\w.]*\w", finding.affects))
    owners = []
    for optimizer, series in tracks.items():
        parameters = [name for name, kind, _ in series if kind in OF_PARAMETERS]
        if any(name == where or name.startswith(f"{where}.") or name in affected for name in parameters):
            owners.append(optimizer)
    seers = [optimizer for optimizer, series in tracks.items() if where and any(name == where for name, *_ in series)]
    return owners or seers or list(tracks)


def _series(track: Sequence[Series], finding: FindingRecord, kind: str) -> Series | None:
    """The row of what the finding names, or of the nearest module around it that was recorded."""
    name = re.sub(r"#\d+$", "", finding.where)
    if name == "loss" and not finding.in_module and not any(own == name for own, *_ in track):
        return None
    while name:
        own = [series for series in track if series[0] == name]
        if kind in OF_PARAMETERS:
            own += [series for series in track if series[1] == kind and series[0].startswith(f"{name}.")]
        for wanted in (kind, "param_grad", "tap"):
            if found := next((series for series in own if series[1] == wanted), None):
                return found
        if own:  # it ran, so the table lists it, if only to say that it got no gradient
            return (name, "grad_output", "")
        name = name.rpartition(".")[0]
    return None
