"""`nonfinite`: finds where a gradient first held a NaN or inf, and words the cause."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gradtap._analysis.explain import PassIndex
from gradtap._capture.context import Context
from gradtap._capture.recorder import Recorder
from gradtap._diagnose.births import Birth, MaskingOp
from gradtap._diagnose.masks import Masks
from gradtap._errors import listed
from gradtap._ops import hazards, kinds
from gradtap._records import FindingRecord, OpBackward, OpRecord, Site, Stats
from gradtap._words import count, number, share

_SQUARING = kinds.NORMALISATIONS | {"normalize", "std", "var"}
_TOO_LARGE_TO_SQUARE = 1e17  # for a sum of many, in float32
_ALREADY_LARGE = "Find what made them so large: an earlier spike, or a learning rate that is too high."
_LOW_PRECISION = "Compute this step in float32 or bfloat16, or scale its operands down."
_BRANCH = (
    "Make the input safe before the op too, not only its result: safe = torch.where(mask, x, 1), then "
    "torch.where(mask, op(safe), 0)."
)


def findings(recorder: Recorder, masks: Masks) -> list[FindingRecord]:
    context = recorder.context
    found: dict[object, FindingRecord] = {}
    for index, backward in enumerate(context.record.passes):
        if any(stats.nonfinite for stats in backward.totals.values()):
            for finding in _Pass(context, masks, index).findings():
                place = finding.site or finding.where  # a line that runs many times is one cause
                found.setdefault((finding.kind, place), finding)
    faults = [finding for finding in found.values() if finding.kind == "nonfinite"]
    return faults or list(found.values())[:1]


def _largest(dtype: str) -> str:
    return number(torch.finfo(getattr(torch, dtype)).max)


def _kinds_of(nans: int, infs: int) -> str:
    if nans and infs:
        return "NaN or inf"
    return "NaN" if nans else "inf"


class _Reason(NamedTuple):
    detail: str
    mend: str
    is_whole: bool = False  # it needs no sentence before it


def _singular(name: str, kind: str, facts: dict[str, float]) -> _Reason | None:
    if not facts.get("singular"):
        return None
    hazard = hazards.HAZARDS[kind]
    return _Reason(hazard.cause(name, facts), hazard.mend, is_whole=True)


def _overflow(how_large: str, dtype: str, mend: str) -> _Reason:
    if dtype == "float16":
        mend = _LOW_PRECISION
    return _Reason(f"It overflowed: {how_large}, and {dtype} ends at {_largest(dtype)}.", mend)


def _reason_in_forward(birth: Birth) -> _Reason:
    if birth.mask is not None and birth.kind in hazards.SOFTMAXES:
        rows = count(int(birth.facts.get("rows", 1)), "row")
        return _Reason(
            f"{rows} had every entry masked with -inf, so its softmax is 0/0.",
            "Leave one entry of each row unmasked, or mask with torch.finfo(dtype).min instead of -inf.",
        )
    if birth.mask is not None:
        return _Reason("It was given a mask's infinities.", "Mask with a large finite value, or after this op.")
    if singular := _singular(birth.name, birth.kind, birth.facts):
        return singular
    largest = number(birth.facts["largest"])
    if birth.kind in _SQUARING and birth.facts["largest"] > _TOO_LARGE_TO_SQUARE:
        return _Reason(f"Its operands reach {largest}, so the sum of their squares overflowed.", _ALREADY_LARGE)
    if birth.nans and birth.kind in hazards.OTHER_CAUSES:
        return _Reason(*hazards.OTHER_CAUSES[birth.kind])
    if birth.infs:
        return _overflow(
            f"its operands reach {largest}", birth.dtype, "Scale its operands down, or work with logarithms."
        )
    return _Reason(f"Its operands were finite, up to {largest}.", "Check its domain.")


def _reason_in_backward(op: OpRecord, what: str, received: list[Stats], sent: Stats) -> _Reason | None:
    if what == "NaN" and op.kind in hazards.OTHER_CAUSES:
        return _Reason(*hazards.OTHER_CAUSES[op.kind])
    if what == "inf" and op.kind != "Function":
        peak = max((stats.absmax for stats in received), default=0)
        mend = _ALREADY_LARGE if peak > _TOO_LARGE_TO_SQUARE else "Keep its operands away from zero, or smaller."
        return _overflow(f"it received entries up to {number(peak)}", sent.dtype, mend)
    return None


def _add_reason(finding: FindingRecord, reason: _Reason) -> None:
    finding.cause = reason.detail if reason.is_whole else f"{finding.cause} {reason.detail}"
    finding.mend = reason.mend


class _Pass:
    def __init__(self, context: Context, masks: Masks, index: int) -> None:
        self._context, self._masks, self._births, self._number = context, masks, masks.births, index
        self._record = context.record
        self._backward = context.record.passes[index]
        self._index = PassIndex(self._record, self._backward)

    def findings(self) -> Iterator[FindingRecord]:
        found = []
        for values, step in self._sources():
            if ends := self._ends(values):
                finding = self._from_step(step) if step else self._from_value(values[0])
                found.append((finding, ends))
        has_one_cause = len({finding.site for finding, _ in found}) == 1
        for finding, ends in found:
            finding.backward = self._number
            finding.affects = self._affected(ends, has_one_cause=has_one_cause)
            yield finding

    def _sources(self) -> list[tuple[list[int], OpBackward | None]]:
        """The values whose gradients turned bad first, each with the step that did it, if a step did."""
        consumers = self._index.consumers
        sources: list[tuple[list[int], OpBackward | None]] = []
        for step in self._backward.steps:
            spoiled = [flow.value for flow in step.sent if flow.stats.nonfinite]
            clean = not any(stats.nonfinite for stats in self._received(step))
            if spoiled and clean and self._record.ops[step.op].kind != "checkpoint":
                sources.append((spoiled, step))
        for value, stats in self._backward.totals.items():
            if stats.nonfinite and not any(flow.stats.nonfinite for _, flow in consumers.get(value, ())):
                if not sources or value in consumers or self._record.values[value].hooked:
                    sources.append(([value], None))
        return sources

    def _affected(self, ends: list[int], *, has_one_cause: bool) -> str:
        if has_one_cause:
            names = [name for name, stats in self._backward.params.items() if stats.nonfinite]
        else:
            names = [self._record.values[end].name for end in ends if self._record.values[end].parameter]
        if names:
            return f"the gradients of {count(len(names), 'parameter')}: {listed(names, 4, quote=False)}."
        return f"the gradient of {listed([self._index.name_of(end) for end in ends], 4, quote=False)}."

    def _received(self, step: OpBackward) -> list[Stats]:
        return [self._backward.totals[value] for value in step.received if value in self._backward.totals]

    def _ends(self, values: list[int]) -> list[int]:
        """The leaves, or the tensors that were asked for, which the bad entries reach."""
        ends, seen, pending = [], set(values), list(values)
        while pending:
            value = pending.pop()
            op = self._record.values[value].op
            step = None if op is None else self._index.step_of.get(op)
            if step is None:
                ends.append(value)
                continue
            fresh = {flow.value for flow in step.sent if flow.stats.nonfinite} - seen
            seen |= fresh
            pending += fresh
        return sorted(ends)

    def _finding(
        self, call: int | None, site: Site | None, cause: str, mend: str, op: int | None = None
    ) -> FindingRecord:
        where = "loss" if call is None else self._index.addresses[call]
        return FindingRecord("nonfinite", "error", where, site, cause, mend=mend, op=op)

    def _from_step(self, step: OpBackward) -> FindingRecord:
        op = self._record.ops[step.op]
        birth = self._births.by_op.get(step.op)
        if birth is not None and not birth.deliberate:
            return self._from_forward(birth)
        sent = next(flow.stats for flow in step.sent if flow.stats.nonfinite)
        what = "NaN" if math.isnan(sent.absmax) else "inf"
        cause = f"The backward of {op.name} gave {what} in {share(sent.nonfinite, sent.numel)}, from a finite gradient."
        finding = self._finding(op.call, op.site, cause, "", step.op)
        inner = self._births.in_backward.get(step.op)
        received = self._received(step)
        if birth is not None:
            finding.cause += " An operand holds a mask's infinities, and their zero gradient times inf is NaN."
            finding.mend = "Apply the mask after this op, or use a large finite value such as torch.finfo(dtype).min."
            if birth.site:
                finding.related.append(("the mask is set at", birth.site))
        elif singular := _singular(op.name, op.kind, op.facts):
            _add_reason(finding, singular)
            self._blame_branch(finding, self._masks.hiding.get(step.op))
        elif inner is not None and inner.facts.get("singular"):
            finding = self._from_forward(inner)
            finding.cause, finding.op = f"In the backward of {op.name}, {finding.cause}", step.op
            if op.site:
                finding.related.append(("applied at", op.site))
        elif self._backward.loss_scale > 1:
            return self._overflow_of_scaled(finding)
        elif op.kind == "gate":
            finding.cause = f"A hook returned {what} in {share(sent.nonfinite, sent.numel)}."
            finding.mend = "Check the hook."
            changes = [change for found in self._backward.replaced.values() for change in found]
            spoiled = (change for change in changes if change.after and change.after.nonfinite)
            finding.site = next((change.site for change in spoiled), None)
        elif reason := _reason_in_backward(op, what, received, sent):
            _add_reason(finding, reason)
        else:
            finding.mend = "Look for a division by zero or an overflow in its slope at these inputs."
        return finding

    def _overflow_of_scaled(self, finding: FindingRecord) -> FindingRecord:
        finding.kind, finding.severity = "skipped", "note"
        finding.cause = (
            f"The gradient overflowed under a loss scale of {number(self._backward.loss_scale)}. That is routine: "
            "the scaler skips this step and lowers the scale."
        )
        return finding

    def _from_value(self, value: int) -> FindingRecord:
        stats, found = self._backward.totals[value], self._record.values[value]
        call, site = None, self._backward.site
        if found.op is not None:
            op = self._record.ops[found.op]
            call, site = op.call, op.site
        bad = f"NaN or inf in {share(stats.nonfinite, stats.numel)}"
        if found.hooked:
            return self._finding(
                call, site, f"A native hook on this tensor gave its gradient {bad}.", "Check that hook."
            )
        if value in self._index.consumers:
            finding = self._finding(
                call, site, f"The shares of this tensor's gradient are finite, but their sum has {bad}.", _LOW_PRECISION
            )
            if self._backward.loss_scale > 1:
                return self._overflow_of_scaled(finding)
            return finding
        return self._finding(
            None, self._backward.site, f"The gradient that was passed to backward has {bad}.", "Check it."
        )

    def _from_forward(self, birth: Birth) -> FindingRecord:
        bad = f"{_kinds_of(birth.nans, birth.infs)} in {share(birth.nans + birth.infs, birth.numel)}"
        if birth.outside is not None:
            return self._from_outside(birth, bad)
        finding = self._finding(birth.call, birth.site, f"In the forward, {birth.name} gave {bad}.", "", birth.op)
        _add_reason(finding, _reason_in_forward(birth))
        if birth.mask is not None and birth.mask.site is not None:
            role = "the mask comes in at" if birth.mask.outside else "the mask is set at"
            finding.related.append((role, birth.mask.site))
        # A mask may hide what was NaN in the forward, and still let through a zero whose slope is infinite.
        op = next((op for op, other in self._births.by_op.items() if other is birth), None)
        if op in self._masks.hiding or op not in self._masks.leaking:
            self._blame_branch(finding, birth.hidden_by)
        return finding

    def _from_outside(self, birth: Birth, bad: str) -> FindingRecord:
        assert birth.outside is not None
        tensor = birth.outside()
        names = self._context.names
        buffers = {
            f"{path}.{key}".lstrip("."): buffer
            for path, module in names.modules()
            for key, buffer in module.named_buffers(recurse=False)
        }
        for role, tensors in (("parameter", names.parameters()), ("buffer", buffers)):
            for name in (name for name, other in tensors.items() if other is tensor):
                cause = f"The {role} {name} already held {bad} when {birth.name} used it."
                mend = (
                    "An earlier step spoiled it, or it was never initialised. gradtap.watch finds the first bad step."
                )
                return FindingRecord("nonfinite", "error", name, birth.site, cause, mend=mend, op=birth.op)
        cause = f"It came in with the data: a tensor made outside the trace had {bad} when {birth.name} first used it."
        finding = self._finding(
            birth.call, birth.site, cause, "Clean the batch first, as with torch.nan_to_num, or drop it.", birth.op
        )
        if birth.hidden_by and birth.hidden_by.site:
            finding.cause += " Masking the result is too late: a zero gradient times NaN is NaN."
            finding.related.append(("masked at", birth.hidden_by.site))
        return finding

    def _blame_branch(self, finding: FindingRecord, selector: MaskingOp | None) -> None:
        if selector is not None:
            finding.cause += f" They are in the unselected branch of {selector.name}, but zero times inf or NaN is NaN."
            finding.mend = _BRANCH
            if selector.site is not None and selector.site != finding.site:
                finding.related.append(("masked at", selector.site))
