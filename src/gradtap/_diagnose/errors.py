"""`raised`: a backward that raised, where no other finding says why."""

import traceback
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradtap._calls import source
from gradtap._capture.backward import Backward
from gradtap._capture.graph import Scope, Slot
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._diagnose import cuts, wording
from gradtap._diagnose.evidence import Earlier
from gradtap._diagnose.lineage import Lineages
from gradtap._diagnose.loop.modes import Freezing
from gradtap._diagnose.loop.training import Training
from gradtap._errors import add_note
from gradtap._ops.event import OpEvent
from gradtap._records import FindingRecord, Site
from gradtap._torch.tensor_table import TensorTable

# Parts of PyTorch's own messages.
_NO_GRAPH = "does not require grad and does not have a grad_fn"
_NOT_USED = "to not have been used in the graph"
_NO_SCALAR = "only for scalar outputs"
_TARGET_WITHOUT_GRAD = "does not require grad"
_LEGACY = "Legacy autograd function"

_FORCE = "To see the gradients in a frozen model, pass force_grad=True to gradtap.trace."


class _Why(NamedTuple):
    places: list[wording.Place]
    cause: str
    mend: str
    is_frozen: bool = False


class _Origin(NamedTuple):
    name: str
    site: Site | None
    is_constant: bool  # computed from no tensor


class Errors(Observer):
    needs = (Recorder, Lineages, Freezing)

    def __init__(self, recorder: Recorder, lineages: Lineages, freezing: Freezing) -> None:
        self._context, self._ops, self._lineages, self._freezing = recorder.context, recorder.ops, lineages, freezing
        self._origins: TensorTable[_Origin] = TensorTable()  # of single numbers with no graph
        self._sites: dict[Backward, tuple[Site | None, bool]] = {}  # and whether it is inside a custom backward
        self._found: dict[int, FindingRecord] = {}  # by pass
        self._last_error: int | None = None

    def findings(self, earlier: Earlier) -> list[FindingRecord]:
        explained = {finding.backward for finding in earlier.errors("overwritten", "freed")}
        cut_at = {finding.site for finding in earlier.errors("cut")}
        by_site = {found.site: found for index, found in reversed(self._found.items()) if index not in explained}
        return [found for site, found in by_site.items() if site not in cut_at]

    def after(self, scope: Scope, event: OpEvent) -> None:
        if event.op is not None or len(event.outputs) != 1:
            return
        result = event.outputs[0]
        if result.dim() <= 1 and not result.is_nested and result.numel() == 1 and result.is_floating_point():
            known = [origin for tensor in event.inputs if (origin := self._origins.get(tensor)) is not None]
            if not known:
                known = [_Origin(event.spelled.name, self._context.locate(scope), not event.inputs)]
            self._origins.set(result, min(known, key=lambda origin: origin.is_constant))

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        self._last_error = None
        self._sites[backward] = (self._context.locate(scope), scope.function is not None)

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        site, is_inner = self._sites.pop(backward, (None, False))
        index = backward.results.index
        if not isinstance(error, Exception) or id(error) == self._last_error:  # a nested backward has explained it
            return
        self._last_error = id(error)
        why = self._why(backward, error, site, is_inner=is_inner)
        if why.is_frozen:
            add_note(error, f"gradtap: {why.cause} {why.mend}")
        places = [*why.places, ("the backward is at", site)]
        self._found[index] = wording.finding(
            "raised",
            "error",
            "loss",
            places,
            why.cause,
            affects="the backward, which raised.",
            mend=why.mend,
            backward=index,
        )

    def _why(self, backward: Backward, error: Exception, site: Site | None, *, is_inner: bool) -> _Why:
        text = str(error)
        roots = [root for root in backward.request.roots if isinstance(root, Tensor)]
        bare = [root for root in roots if not root.requires_grad]
        if _NO_GRAPH in text and bare and is_inner:
            cause = (
                "Grad mode is off inside a Function's backward, so what is computed there has no graph to go back "
                "through."
            )
            return _Why(
                [("", site)],
                cause,
                "Build that graph inside `with torch.enable_grad():`, or use gradtap.custom_backward.",
            )
        if _NO_GRAPH in text and bare:
            return self._why_no_graph(bare[0])
        if _NOT_USED in text:
            return self._why_not_used(backward, site)
        if _NO_SCALAR in text and roots:
            cause = f"backward() needs one number, but the loss has shape {tuple(roots[0].shape)}."
            made = self._made_at(backward.wiring.seeds[0][0].slot) if backward.wiring.seeds else None
            return _Why([("", site), ("the loss is made at", made)], cause, "Reduce it first, as with loss.mean().")
        if _TARGET_WITHOUT_GRAD in text and backward.request.targets is not None:
            cause = "A gradient is asked for with respect to a tensor that does not require one."
            return _Why([("", site)], cause, "Call requires_grad_() on that tensor before the forward.")
        return self._why_else(backward, error)

    def _made_at(self, slot: Slot | None) -> Site | None:
        op = None if slot is None or slot.node is None else self._ops.op_of(slot.node)
        return None if op is None else self._context.record.ops[op].site

    def _why_no_graph(self, loss: Tensor) -> _Why:
        origin, lineage = self._origins.get(loss), self._lineages.of(loss)
        made = ("the loss is made at", origin and origin.site)
        for found in self._lineages.upstream((), filter(None, [lineage]))[1]:
            if found.cut is not None:
                why, mend = cuts.explain(found.cut)
                return _Why([("", found.cut.site), made], f"{why}. The loss is computed from it.", mend)
        if origin is not None and origin.is_constant:
            cause = f"The loss is a new constant, made by {origin.name}(), so it has no graph."
            return _Why([made], cause, "Skip the backward for this batch, or compute the value from the real loss.")
        frozen = [p for p in self._context.names.parameters().values() if not p.requires_grad]
        if frozen:
            cause = "The loss has no graph, since all the weights that it is computed from are frozen."
            places = [("they are frozen at", self._freezing.frozen_at.get(frozen[-1])), made]
            mend = "Call requires_grad_(True) on those that should learn. " + _FORCE
            return _Why(places, cause, mend, is_frozen=True)
        cause = "The loss has no graph: nothing that it is computed from requires a gradient."
        return _Why([made], cause, "Compute it from the model's output, with grad mode on.")

    def _why_not_used(self, backward: Backward, site: Site | None) -> _Why:
        wiring = backward.wiring
        unused = [slot for slot in wiring.targets if slot is not None and slot not in wiring.incoming]
        roots = [wire.slot for wire, _ in wiring.seeds]
        for cut, found in self._lineages.cuts_from(roots, ()).items():
            sources = {slot for lineage in found for slot in lineage.slots} | self._lineages.behind(found)
            if not sources.isdisjoint(unused):
                why, mend = cuts.explain(cut)
                return _Why(
                    [("", cut.site)], f"{why}. So no path leads back to the tensor whose gradient is asked for.", mend
                )
        made = next(filter(None, map(self._made_at, unused)), None)
        if made is not None:
            cause = (
                "The gradient is asked for with respect to this result, such as a slice or a copy, which the output "
                "does not use."
            )
            return _Why(
                [("", made)], cause, "Ask for the very tensor that the forward was given, and slice the gradient."
            )
        cause = "The output does not depend on a tensor whose gradient is asked for."
        mend = "Call requires_grad_() on it before the forward. If it may be unused, pass allow_unused=True."
        return _Why([("", site)], cause, mend)

    def _why_else(self, backward: Backward, error: Exception) -> _Why:
        """It was raised by the user's own code in the backward, or by the op that was to run next."""
        done = {step.op for step in backward.results.record.steps}
        waiting = [node for node in backward.wiring.nodes.values() if node.op is not None and node.op not in done]
        op = self._context.record.ops[max(waiting, key=lambda node: node.time).op or 0] if waiting and done else None
        cause = f"The backward raised {describe(error)}"
        places = [("", raised_at(error)), (f"it had come as far as {op.name} at", op.site) if op else ("", None)]
        return _Why(places, cause, "")


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {text}" if text else f"{type(error).__name__}."


def raised_at(error: BaseException) -> Site | None:
    """The innermost line of its traceback outside torch, with the user's nearest if that is a library's."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not source.is_hidden(frame)]
    sites = [source.site_at(frame.f_code, line) for frame, line in lines]
    if not sites or source.is_users(sites[-1]):
        return sites[-1] if sites else None
    caller = next((site for site in reversed(sites) if source.is_users(site)), None)
    return source.site_at(lines[-1][0].f_code, lines[-1][1], caller)


def failure(training: Training, earlier: Earlier) -> Iterator[FindingRecord]:
    """So that no findings is never taken for good news about a program that died."""
    failed = training.failure
    if failed is None:
        return
    if _LEGACY in failed.text:  # PyTorch refuses it in the forward already
        cause = "This autograd.Function is called as an instance, in a style that PyTorch no longer runs."
        mend = "Make forward and backward static methods that take ctx, and call the class's .apply(...)."
        yield wording.finding("raised", "error", "", [("", failed.site)], cause, mend=mend)
    elif not any(finding.severity == "error" for finding in earlier):
        cause = f"The program failed here, so only what ran before it was checked. {failed.text}"
        yield wording.finding("raised", "note", "", [("", failed.site)], cause, step=training.step_number())
