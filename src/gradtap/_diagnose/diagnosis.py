"""Gives the checks what a program, a trace or a run has."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from gradtap import _torch
from gradtap._analysis.layer_depth import SampledDepths
from gradtap._analysis.op_depth import PassDepths
from gradtap._analysis.ranks import View
from gradtap._calls import loop, setup
from gradtap._capture.backward import Backward
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._diagnose import causes, errors, over_run
from gradtap._diagnose.checks import Checks
from gradtap._diagnose.loop.training import Failure, Training
from gradtap._errors import GradtapError, warn
from gradtap._records import FindingRecord, TraceRecord

_FIRST_STEPS = 3  # whose depth is judged in full


class _Shielded:
    """Stands for a listener. A failure of a check's own must not stop the training."""

    def __init__(self, listener: object, fail: Callable[[Exception], None]) -> None:
        self._listener, self._fail = listener, fail

    def __getattr__(self, name: str) -> Callable[..., None]:
        method, fail = getattr(self._listener, name), self._fail

        def shielded(*args: Any, **kwargs: Any) -> None:
            try:
                method(*args, **kwargs)
            except Exception as error:
                fail(error)

        setattr(self, name, shielded)
        return shielded


class _Examination(Observer):
    """The checks on the ops of one recorder."""

    op_kinds = frozenset[str]()

    def __init__(self, recorder: Recorder, checks: Checks, training: Training) -> None:
        self.recorder, self.checks, self._training = recorder, checks, training
        self.listening = contextlib.ExitStack()
        self._first_step = training.steps
        self.steps: dict[int, int | None] = {}  # by pass
        self._early: list[int] = []

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        if backward.results.index not in self.steps:
            self.steps[backward.results.index] = self._training.step_number()
            if self._training.steps - self._first_step < _FIRST_STEPS and len(self._early) < 64:
                self._early.append(backward.results.index)

    def along_depth(self) -> list[FindingRecord]:
        """Gradients vanish by themselves as a model converges, so at the end only dead units count."""
        record = self.recorder.record
        found = Checks(PassDepths(record, self._early)).run()
        last = [index for index in list(self.steps)[-1:] if index not in self._early]
        if not any(finding.kind == "dead" and finding.severity != "note" for finding in found):
            found += [f for f in Checks(PassDepths(record, last)).run() if (f.kind, f.severity) == ("dead", "warning")]
        return found


class Diagnosis:
    """Follows a program's loop until it is closed, and its ops for as long as it is given a recorder.

    It follows the loop on one `thread`, or else on all, as for a whole script.
    """

    def __init__(self, training: Training, *given: object, thread: loop.LoopThread | None = None) -> None:
        self.training = training
        self._checks = Checks(training, *given)
        self._examination: _Examination | None = None
        self._settled: list[FindingRecord] = []  # of earlier recorders
        self._has_failed = False
        self._thread = thread
        self._listening = contextlib.ExitStack()
        if training.from_start:
            self._listening.enter_context(setup.listening_closely)
        self._listen(self._checks.pieces, self._listening)

    def _listen(self, pieces: list[object], stack: contextlib.ExitStack) -> None:
        for piece in pieces:
            shielded: Any = _Shielded(piece, self.fail)
            if isinstance(piece, loop.LoopListener):
                stack.enter_context(loop.listening(shielded, self._thread))
            if isinstance(piece, setup.SetupListener):
                stack.enter_context(setup.listening(shielded))

    def fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.training.unchecked["some of the checks"] = f"gradtap itself failed with {errors.describe(error)}"
            warn(f"A check of gradtap's failed, so findings may be missing. Training goes on. {errors.describe(error)}")

    def examine(self, recorder: Recorder, *given: object) -> None:
        checks = Checks(recorder, *given, beyond=self._checks)
        self._examination = examination = _Examination(recorder, checks, self.training)
        pieces = [*self._checks.pieces, *checks.pieces, examination]
        recorder.context.observe(*(piece for piece in pieces if isinstance(piece, Observer)))
        self._listen(checks.pieces, examination.listening)
        self.training.is_traced = True

    @property
    def needs_more_steps(self) -> bool:
        """Whether a check has seen the start of something in the ops, and can't yet say whether it goes on."""
        pieces = [*self._checks.pieces, *(self._examination.checks.pieces if self._examination else ())]
        return any(getattr(piece, "needs_more_steps", False) for piece in pieces)

    def settle(self) -> None:
        """Keep the findings of the recorder, which is about to be cleared."""
        if self._examination is not None:
            self._examination.listening.close()
            self._settled = self._of_ops(with_depth=True)
            self._examination, self.training.is_traced = None, False

    def forget(self) -> None:
        """Drop what the recorders so far have shown."""
        self._settled = []

    def note_failure(self, error: BaseException | None) -> None:
        """The program has ended with this. An exit or an interrupt is no failure."""
        if isinstance(error, Exception) and not isinstance(error, GradtapError):
            self.training.failure = Failure(errors.describe(error), errors.raised_at(error))

    def close(self) -> None:
        self._listening.close()
        if self._examination is not None:
            self._examination.listening.close()
        self.training.is_over = True

    def findings(self, *, with_depth: bool = True) -> list[FindingRecord]:
        """All so far. A trace's record is stored without those along the depth, which are found again from it."""
        with _torch.unseen():
            self.training.meter.collect()
            # Units that die are a sign of a rate that is too high.
            of_ops = self._of_ops(with_depth=with_depth or self.training.steps > 1)
            found = causes.roots([*of_ops, *self._checks.run(of_ops)])
        return found if with_depth else [finding for finding in found if finding.kind not in causes.DEPTH_KINDS]

    def _of_ops(self, *, with_depth: bool) -> list[FindingRecord]:
        examination = self._examination
        if examination is None:
            return self._settled
        with _torch.unseen():
            found = list(map(copy.copy, examination.checks.run()))
        found += examination.along_depth() if with_depth else []
        for finding in found:
            if finding.step is None and finding.backward is not None:
                finding.step = examination.steps.get(finding.backward)
        known = {(finding.kind, finding.site) for finding in self._settled}
        return [*self._settled, *(finding for finding in found if (finding.kind, finding.site) not in known)]


def of_trace(record: TraceRecord) -> list[FindingRecord]:
    return causes.roots([*record.findings, *Checks(PassDepths(record)).run(record.findings)])


def of_run(view: View) -> list[FindingRecord]:
    recorded = list(over_run.recorded(view))
    found = [*recorded, *Checks(view, SampledDepths(view)).run(recorded)]
    found = causes.after_spikes(causes.without_repeats(list(map(copy.copy, found))))
    # A run goes on for long, and may well meet a second NaN that has nothing to do with the first.
    independent = [finding for finding in found if finding.kind == "nonfinite" and finding.saved]
    is_diverging = any(finding.kind in ("diverging", "stale") for finding in found)
    kept = causes.roots(finding for finding in found if is_diverging or finding not in independent)
    return causes.in_order([*kept, *([] if is_diverging else independent)])
