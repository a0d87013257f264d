"""Finds the cause of a non-finite gradient, by replaying the backward pass in which it came."""

import math
from dataclasses import dataclass

import msgspec
import torch

from gradtap import _torch
from gradtap._calls import entries
from gradtap._errors import listed
from gradtap._measure import stats
from gradtap._records import FindingRecord, SplitRecord, TraceRecord
from gradtap._watch.guard import KeptForward
from gradtap._watch.pending import WatchedPass
from gradtap._watch.replay import CannotReplay, Replay, Replayer, is_finite
from gradtap._words import count, number, title

_EARLIER = (
    "Its gradients were finite until now, so an update or a write spoiled it. In float16, Adam's eps rounds to zero: "
    "keep the weights in float32."
)
_LOSS_MEND = "Check the targets, and look in the loss for log(0), sqrt(0) or a division by zero. A trace names the op."

# When several ranks report one NaN, the one with the most evidence is shown.
_BAD_LOSS, _BAD_INPUT, _REPLAYED = 1.0, 2, 3


@dataclass
class Blame:
    """Plain data, since it may come from another process."""

    finding: FindingRecord
    forward: int | None  # the number of the one whose batch is to be saved
    trace: TraceRecord | None = None
    evidence: float = 0.0
    clue: str = ""  # of a spike: what this rank's own batch shows
    split: SplitRecord | None = None  # of the replay, by sample

    @staticmethod
    def replayed(finding: FindingRecord, result: Replay, evidence: float = _REPLAYED) -> "Blame":
        return Blame(finding, result.forward.number, result.trace._complete_record(), evidence, split=result.split)


def _born(result: Replay, affects: str) -> FindingRecord | None:
    """The replay's first `nonfinite` finding inside the model."""
    findings = result.trace._record.findings
    found = (finding for finding in findings if finding.kind == "nonfinite" and finding.where != "loss")
    module, name = result.forward.module, result.forward.name
    held = {key for key, _ in (*module.named_parameters(name), *module.named_buffers(name))}  # spoiled before this step
    for finding in found:
        mend = _EARLIER if finding.where in held else finding.mend
        site = finding.site or result.forward.site
        # The replay saw only one module's parameters.
        return msgspec.structs.replace(finding, backward=None, site=site, mend=mend, affects=affects)
    return None


def nonfinite(
    backward: WatchedPass, spoiled: list[str], scale: float, replayer: Replayer, *, lost: bool
) -> Blame | None:
    """None if the loss scale alone may have made the gradient overflow."""
    affects = f"the gradients of {count(len(spoiled), 'parameter')}: {listed(spoiled, 4, quote=False)}."

    def read(results: list[Replay]) -> Blame | None:
        for result in results:  # a NaN from the forward spoils all that comes after it
            if not result.finite_outputs and (finding := _born(result, affects)):
                return Blame.replayed(finding, result)
        for result in reversed(results):
            if not result.finite_seeds and not _may_be_overflow(backward, scale):
                return Blame.replayed(_loss(backward, result.forward, affects, result.finite_outputs), result)
            if finding := _born(result, affects):
                return Blame.replayed(finding, result)
        if scale > 1:
            return None
        return _without_replay(backward, spoiled, scale, affects, _not_reproduced(results[0].forward))

    try:
        return replayer.study(backward.forwards, scale, read, lost=lost)
    except CannotReplay as reason:
        return _without_replay(backward, spoiled, scale, affects, f"The step could not be replayed: {reason}.")


def _not_reproduced(forward: KeptForward) -> str:
    why = "A replay gave finite gradients, so it came "
    if _torch.is_distributed():
        why += "from another rank, "
    why += (
        "from a term of the loss that uses parameters directly, from a second-order gradient, from code that changes "
        "the gradients before the step, or from state that a replay does not restore"
    )
    if forward.compiled:
        why += ", such as compiled code's random numbers"
    elif any(map(_torch.has_cudnn_dropout, forward.module.modules())):
        why += ", such as the dropout masks of cuDNN's recurrent layers"
    elif forward.outlines:
        why += ", such as this earlier micro-batch's own grad_outputs"
    return f"{why}."


def _spoiled_dtypes(forward: KeptForward) -> list[torch.dtype]:
    """Of its grad_outputs that are not finite."""
    grads = [(grad, grad.dtype) for grad in forward.grad_outputs.values()]
    return [dtype for values, dtype in (*grads, *forward.outlines.values()) if not is_finite(values)]


def _may_be_overflow(backward: WatchedPass, scale: float) -> bool:
    """A large scale can overflow half precision within the loss, and that can't be undone by dividing."""
    dtypes = [dtype for forward in backward.forwards for dtype in _spoiled_dtypes(forward)]
    finite_loss = backward.loss is None or math.isfinite(float(backward.loss))
    return scale > 1 and finite_loss and all(dtype.itemsize <= 2 for dtype in dtypes)


def _loss(backward: WatchedPass, forward: KeptForward, affects: str, finite_outputs: bool) -> FindingRecord:
    outputs = "are finite" if finite_outputs else "hold only a mask's infinities"
    cause = f"The outputs of {title(forward.name)} {outputs}, but the gradient that came back to them is not, so "
    cause += "the NaN or inf was born in the loss, or in other code after the model."
    if any(other.number > forward.number and not _spoiled_dtypes(other) for other in backward.forwards):
        mend = "Look at the code between this call and the next, and at the loss. A trace of one step names the op."
        return FindingRecord("nonfinite", "error", forward.name, forward.site, cause, affects, mend)
    if backward.loss is not None:
        cause += f" The loss is {number(float(backward.loss))}."
    return FindingRecord("nonfinite", "error", "loss", backward.site, cause, affects, _LOSS_MEND)


def _without_replay(backward: WatchedPass, spoiled: list[str], scale: float, affects: str, why: str) -> Blame | None:
    forward = max(backward.forwards, key=lambda forward: forward.number, default=None)
    bad_inputs = []
    if forward is not None:
        inputs = entries.entries(forward.inputs())
        bad_inputs = [key for key, tensor in inputs.items() if math.isnan(stats.of(tensor.detach()).absmax)]
    bad_loss = backward.loss is not None and not math.isfinite(float(backward.loss))
    bad_seeds = forward is not None and bool(_spoiled_dtypes(forward))
    if scale > 1 and not (bad_inputs or bad_loss):
        return None
    evidence = 0.0
    if bad_inputs:
        known, evidence = f"The input {listed(bad_inputs)} already held NaN.", _BAD_INPUT
    elif bad_loss:
        known, evidence = "The loss was not finite either.", _BAD_LOSS
    elif bad_seeds:
        known, evidence = "The gradient that the loss sent back was not finite either.", _BAD_LOSS
    elif forward is not None and (forward.grad_outputs or forward.outlines):
        known = f"The loss and its gradient were finite; the last parameter that is spoiled is {spoiled[-1]}."
    else:
        known = f"The last parameter that is spoiled is {spoiled[-1]}."
    if forward is None or forward.call is None:
        forward, mend = None, "Run this step in one process under gradtap.trace to get the line."
    else:
        mend = "Run the saved batch in one process under gradtap.trace, with the loss, to get the line."
    finding = FindingRecord("nonfinite", "error", spoiled[-1], None, f"{known} {why}", affects, mend)
    if backward.site:
        finding.related.append(("the backward is at", backward.site))
    return Blame(finding, None if forward is None else forward.number, evidence=evidence)
