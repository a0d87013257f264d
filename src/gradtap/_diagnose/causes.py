"""One cause is one finding: what an earlier fault has brought about is left out."""

from collections.abc import Iterable

from gradtap._analysis.outliers import SUSPECT_SKIPS
from gradtap._records import FindingRecord

_ORDER = {"error": 0, "warning": 1, "note": 2}
DEPTH_KINDS = ("vanishing", "exploding", "dead")
_SOON = 20  # steps
_RUIN = frozenset({"nonfinite", "skipped", "spike", *DEPTH_KINDS})
# What each kind of error goes on to cause, in later passes.
_LEADS_TO = {
    "diverging": _RUIN | {"loss"},
    "stale": _RUIN | {"diverging", "loss"},
    "scaling": _RUIN | {"diverging", "loss"},
    "wrong_backward": _RUIN | {"diverging"},
    "loss": _RUIN | {"diverging"},
    "nonfinite": _RUIN - {"spike"},
}
# What each explains at any time.
_EXPLAINS = {
    "cut": {"discarded"},
    "discarded": {"untrained"},
    "untrained": {"unused"},
    "freed": {"leak", "unused"},
    "overwritten": {"leak"},
}


def _time(finding: FindingRecord) -> int:
    return (finding.backward if finding.step is None else finding.step) or 0


def _is_due_to(effect: FindingRecord, cause: FindingRecord) -> bool:
    if effect is cause:
        return False
    if (cause.kind, effect.kind) == ("unused", "freed"):  # a weight that was computed once, where it was made
        return any(site == cause.site for _, site in effect.related)
    if effect.kind in _EXPLAINS.get(cause.kind, ()):
        return (
            effect.kind != "unused"
            or effect.severity == "note"
            or (cause.kind, cause.site) == ("untrained", effect.site)
        )
    if effect.kind not in _LEADS_TO.get(cause.kind, ()):
        return False
    if cause.kind == "nonfinite" or (cause.kind == "loss" and cause.backward is not None):  # an event of one pass
        return _time(effect) > _time(cause)
    return effect.kind == "diverging" or _time(effect) > 0


def in_order(findings: Iterable[FindingRecord]) -> list[FindingRecord]:
    """Errors first, and then by their step."""
    return sorted(findings, key=lambda finding: (_ORDER[finding.severity], finding.step or 0))


def roots(findings: Iterable[FindingRecord]) -> list[FindingRecord]:
    findings = list(findings)
    errors = [finding for finding in findings if finding.severity == "error"]
    kept = []
    for effect in reversed(in_order(findings)):
        if any(_is_due_to(effect, cause) for cause in errors):
            errors = [error for error in errors if error is not effect]  # two must not explain each other away
        else:
            kept.append(effect)
    return kept[::-1]


def after_spikes(findings: list[FindingRecord]) -> list[FindingRecord]:
    """Of a run. A NaN that soon follows a spike says so, and the growth between them is no finding of its own."""
    spikes = [_time(finding) for finding in findings if finding.kind == "spike"]
    ruined: set[int] = set()
    for finding in (finding for finding in findings if finding.kind == "nonfinite"):
        if recent := [step for step in spikes if 0 < _time(finding) - step <= _SOON]:
            finding.cause += f" It follows the spike at step {min(recent):,}."
            ruined.update(range(min(recent), _time(finding) + 1))
    return [finding for finding in findings if not (finding.kind == "exploding" and finding.step in ruined)]


def without_repeats(findings: list[FindingRecord]) -> list[FindingRecord]:
    """Of a run. Several optimizers may each show one thing, and sampled steps repeat what a trace found."""
    traced = {finding.kind: finding for finding in reversed(findings) if finding.backward is not None}
    kept: dict[object, FindingRecord] = {}
    for finding in findings:
        twin = traced.get(finding.kind) if finding.backward is None else None
        if twin is None or not _is_folded_into(twin, finding):
            key = (finding.kind, finding.where, finding.step, finding.site)
            kept[key] = in_order([kept.get(key, finding), finding])[0]
    return list(kept.values())


def _is_folded_into(traced: FindingRecord, finding: FindingRecord) -> bool:
    """The trace knows the line. An alarm knows the batch, and the sampled steps know whether a thing has passed."""
    # Under a scaler the alarm comes a few steps late, and with no replay it has no line.
    is_late_alarm = finding.site is None and 0 <= _time(finding) - _time(traced) <= SUSPECT_SKIPS
    if finding.kind == "nonfinite" and (finding.step == traced.step or finding.site == traced.site or is_late_alarm):
        traced.saved = traced.saved or finding.saved
        if finding.origin and not traced.origin and (finding.step, finding.rank) == (traced.step, traced.rank):
            traced.origin, traced.cause = finding.origin, f"{traced.cause} {finding.origin}"
        return True
    if finding.kind not in DEPTH_KINDS or _time(finding) > _time(traced):
        return False
    if finding.severity == "note" and traced.severity != "note":
        traced.severity, traced.cause = "note", f"{traced.cause} It has passed since."
    return True
