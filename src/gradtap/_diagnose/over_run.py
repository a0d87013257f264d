"""The checks on a run as a whole: what shows only over time or across ranks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy

from gradtap._analysis import jumps
from gradtap._analysis.depth import EXPLODING
from gradtap._analysis.layer_depth import LayerDepth
from gradtap._analysis.ranks import Step, View
from gradtap._diagnose.along_depth import MENDS
from gradtap._diagnose.evidence import Earlier
from gradtap._errors import listed
from gradtap._records import FindingRecord
from gradtap._store.lines import FindingLine
from gradtap._words import count, number, title


class _Report(NamedTuple):
    rank: int
    line: FindingLine
    finding: FindingRecord


def recorded(view: View) -> Iterator[FindingRecord]:
    """Reduced gradients make every rank report an event. The one that knows most about its cause is shown."""
    events = defaultdict(list)
    for rank, log in view.store.ranks.items():
        for line, finding in log.findings:
            is_alarm = finding.kind in ("nonfinite", "spike") and finding.backward is None
            place = None if is_alarm else (finding.site, finding.where)
            events[finding.kind, line.step, line.optimizer, place].append(_Report(rank, line, finding))
    for reports in events.values():
        best = max(reports, key=lambda report: (report.line.evidence, -report.rank))
        alike = sorted({report.rank for report in reports if report.line.evidence == best.line.evidence})
        ranks = ""
        if len(view.store.ranks) > 1 and best.line.evidence:
            ranks = f"On rank{'s' * (len(alike) > 1)} {listed(list(map(str, alike)), 8, quote=False)}: "
        culprit = best.rank if ranks and len(alike) == 1 else best.finding.rank
        best = best._replace(finding=msgspec.structs.replace(best.finding, optimizer=best.line.optimizer, rank=culprit))
        if best.line.part is not None and (best.line.step, best.line.optimizer) in view.steps:
            yield from _whole_spike(view, reports, best, ranks)
        else:
            yield msgspec.structs.replace(best.finding, cause=ranks + best.finding.cause)


def _whole_spike(view: View, reports: list[_Report], best: _Report, ranks: str) -> Iterator[FindingRecord]:
    """Each rank saw only its shard or stage jump. It is a spike if the whole does."""
    step, optimizer, part = best.line.step, best.line.optimizer, best.line.part
    assert part is not None
    keys = [(earlier, optimizer) for earlier in range(step - jumps.HISTORY, step)]
    recent = [norm for key in keys if key in view.steps and (norm := view.steps[key].norm) and math.isfinite(norm)]
    norm = view.steps[step, optimizer].norm
    if not (norm and recent and norm > part.factor * (typical := statistics.median(recent))):
        return
    stages = {header.rank: header.stage for header in view.store.headers}
    found = [(stages[rank], jump) for rank, line, _ in reports if line.part for jump in line.part.jumps]
    sampled = [view.norms(key).layout for key in view.sampled[:1]]
    order = [name for layout in sampled for name, kind, _ in layout.series if kind == "activation"]
    prefixes = {stage: f"stage{stage}." * (f"stage{stage}" in order) for stage in stages.values()}
    whole = [msgspec.structs.replace(jump, name=prefixes[stage] + jump.name) for stage, jump in found]
    layer, about_layers = jumps.culprit(whole, order)
    where = layer or max(whole, key=lambda jump: jump.norm).name.rpartition(".")[0]
    if best.line.evidence and best.finding.where not in ("", "loss"):
        where = prefixes[stages[best.rank]] + best.finding.where
    cause = " ".join(filter(None, [jumps.headline(norm, typical), about_layers, ranks + part.clue]))
    yield msgspec.structs.replace(best.finding, cause=cause, where=where)


def skipped(view: View) -> Iterator[FindingRecord]:
    for (step, optimizer), record in view.steps.items():
        if record.skipped:
            cause = f"GradScaler skipped this step: at a scale of {number(record.loss_scale)} it was not finite."
            cause += " Now and then that is routine."
            yield FindingRecord("skipped", "note", "", None, cause, step=step, optimizer=optimizer)


def spoiled_losses(view: View, earlier: Earlier) -> Iterator[FindingRecord]:
    """A loss that is not finite, in a step whose gradient is."""
    steps = [key[0] for key, step in view.steps.items() if _has_only_a_spoiled_loss(step)]
    if steps and not any(finding.kind == "loss" and finding.step == steps[0] for finding in earlier):
        cause = f"The loss is NaN or inf in {count(len(steps), 'step')}, though the gradients are finite."
        mend = "Look for a mean over nothing, as when every label is ignored. gradtap check names the line."
        yield FindingRecord("loss", "error", "", None, cause, mend=mend, step=steps[0])


def _has_only_a_spoiled_loss(step: Step) -> bool:
    if step.loss is None or step.norm is None or step.skipped:
        return False
    return math.isfinite(step.norm) and not math.isfinite(step.loss)


def growing(view: View, earlier: Earlier) -> Iterator[FindingRecord]:
    """The whole gradient grows by orders of magnitude, and stays there."""
    if any(finding.kind == "exploding" for finding in earlier):
        return
    for optimizer in view.optimizers():
        steps = [(key[0], step) for key, step in view.steps.items() if key[1] == optimizer and not step.skipped]
        curve = [(place, step.norm) for place, step in steps if step.norm and math.isfinite(step.norm)]
        norms = [norm for _, norm in curve]
        start = max(norms[:2], default=0.0)
        high = next((i for i in range(len(norms) - 1) if min(norms[i : i + 2]) > EXPLODING * start), None)
        if high is None:
            continue
        last_ordinary = max(i for i in range(high) if norms[i] <= 10 * start)
        began = curve[last_ordinary + 1][0]
        cause = f"The gradient's norm grows from {number(start)} to {number(norms[high])} by step {curve[high][0]:,}."
        where = _grown_most(view, optimizer, began)
        if where is not None:
            cause += f" At the next sample it has grown most at {title(where)}."
        affects, mend = "every step after.", MENDS["exploding"]
        yield FindingRecord(
            "exploding", "warning", where or "", None, cause, affects, mend, step=began, optimizer=optimizer
        )


def _grown_most(view: View, optimizer: int | None, began: int) -> str | None:
    """The layer whose gradient has grown most, from the first sampled step to the first one since `began`."""
    sampled = view.sampled_by(next(team for team in view.teams() if optimizer in team))
    later = (view.joined_norms(keys) for step, keys in sampled.items() if step >= began)
    after = next((rows for rows in later if numpy.isfinite(rows.columns["norm"]).all()), None)
    if after is None or min(sampled) >= began:
        return None
    if (before := view.joined_norms(sampled[min(sampled)])).layout is not after.layout:
        return None
    old, new = LayerDepth(before), LayerDepth(after)
    if not new.names:
        return None
    return new.names[int((new.sizes / numpy.where(old.sizes > 0, old.sizes, numpy.inf)).argmax())]
