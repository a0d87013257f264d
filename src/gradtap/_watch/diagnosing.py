"""A watch's diagnosis: of the loop for the whole run, and of the ops in its first steps."""

import contextlib
import copy
from types import FrameType
from typing import TYPE_CHECKING

from torch import nn

from gradtap import _torch
from gradtap._calls import loop
from gradtap._calls.feeds import Args, remove_leftovers
from gradtap._calls.names import Model, Names
from gradtap._capture.recorder import Recorder
from gradtap._diagnose.diagnosis import Diagnosis
from gradtap._diagnose.evidence import FirstSteps
from gradtap._diagnose.loop.training import Training
from gradtap._records import FindingRecord
from gradtap._watch import news

if TYPE_CHECKING:
    from gradtap._watch.steps import Steps

_TRACED_STEPS = 2  # and a few more, if a check asks for them
_MOST_PASSES, _MOST_OPS = 32, 100_000  # that are traced, in a long accumulation
_FIRST_REVIEW, _LONGEST_WAIT = 8, 256  # steps; between them, findings are written at each power of two


class Diagnosing(loop.LoopListener):
    """`from_start` if the watch was opened before the program began."""

    def __init__(self, watch: "Steps", model: Model, *, from_start: bool) -> None:
        self._watch, self._model, self._from_start = watch, model, from_start
        self._recorder: Recorder | None = None
        self._has_traced = False
        self._first_step: int | None = None
        self._undecided_passes = 0  # that ran before an optimizer showed itself, and were each counted as a step
        self._written: set[object] = set()
        self._listening = contextlib.ExitStack()
        self._thread = None if from_start else loop.LoopThread()

    def attach(self) -> None:
        self._listening.enter_context(loop.listening(self, self._thread))
        names, watch = Names(self._model), self._watch
        self._training = Training(names, meter=watch.meter, from_start=self._from_start, step_number=watch.step_number)
        self.diagnosis = Diagnosis(self._training, thread=self._thread)
        if self._from_start:
            self._start_tracing()

    def forward_begins(self, module: nn.Module, args: Args, frame: FrameType | None) -> None:
        """The trace starts only now, when it is known that the model is not compiled."""
        if not (self._has_traced or self._watch.attachments.compiled or frame is None):
            self.follow_this_thread()
            self._start_tracing().enter(module, args, frame)

    def follow_this_thread(self) -> None:
        """The model may be trained on another thread than the one that opened the watch."""
        if self._thread is not None:
            self._thread.move_here()

    def _start_tracing(self) -> Recorder:
        self._has_traced = True
        self._recorder = Recorder(self._training.names, "**", "stats", on_failure=self._watch.fail, compiles=True)
        self.diagnosis.examine(self._recorder, FirstSteps())
        return self._recorder

    def stop_tracing(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return
        is_whole = recorder.context.active and not self._watch.attachments.compiled
        recorder.close()
        try:
            self.diagnosis.settle()
            if not is_whole:
                self.diagnosis.forget()
        finally:
            recorder.clear()

    def before_pass(self, backward: _torch.RunningPass) -> None:
        if self._first_step is None:
            self._first_step = self._watch.step_number()

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        recorder, training = self._recorder, self._training
        if recorder is None:
            return
        if self._watch.is_undecided():
            self._undecided_passes = len(recorder.record.passes)
        is_long = training.passes >= _MOST_PASSES or len(recorder.record.ops) > _MOST_OPS
        # With no optimizer, a pass comes before the update that belongs to it.
        has_no_optimizer = not (training.optimizers or _torch.any_optimizer_was_made())
        if (
            is_long
            or self._watch.attachments.compiled
            or (has_no_optimizer and self._has_seen_enough(training.passes - 1))
        ):
            self._watch.safely(self._end_first_steps)

    def after_step(self, step: loop.RunningStep) -> None:
        if self._recorder is not None and not step.in_backward and self._has_seen_enough(self._training.rounds):
            self._watch.safely(self._end_first_steps)

    def before_update(self, step: loop.RunningStep) -> None:
        """The watch has just collected its readings, so a review waits for no device."""
        steps = self._training.steps
        is_due = steps.bit_count() == 1 or steps % _LONGEST_WAIT == 0
        if steps >= _FIRST_REVIEW and is_due and self._recorder is None and not self._watch.paused:
            self._watch.safely(self._write_news)

    def _has_seen_enough(self, steps: int) -> bool:
        return steps >= _TRACED_STEPS and not self.diagnosis.needs_more_steps

    def _end_first_steps(self) -> None:
        self.stop_tracing()
        self._write_news()

    def close(self, *, has_ended: bool) -> None:
        self._listening.close()
        remove_leftovers()
        self._training.has_ended = has_ended
        self.diagnosis.close()
        self._end_first_steps()

    def _write_news(self) -> None:
        for finding in self.diagnosis.findings():
            if self._watch.libraries.has_scaler and finding.kind == "nonfinite":
                continue  # it may be a routine overflow. The alarms know the scale, and report what persists.
            is_of_the_loop = finding.backward is None and finding.step is not None  # its line may move
            key = (finding.kind, finding.severity, finding.where, finding.step if is_of_the_loop else finding.site)
            if key not in self._written and finding.kind != "skipped":  # the steps' own rows show those
                self._written.add(key)
                self._write(copy.copy(finding))

    def _write(self, finding: FindingRecord) -> None:
        was_undecided = finding.backward is not None and finding.backward < self._undecided_passes
        if finding.step is None or (was_undecided and self._watch.tracks.any_optimizer):
            finding.step = self._watch.step_number() if self._first_step is None else self._first_step
        # The alarms log a NaN by themselves, and the command prints all findings at its end.
        if finding.severity == "error" and finding.kind != "nonfinite" and not self._from_start:
            news.announce(finding)
        evidence = float(finding.kind == "nonfinite")  # with any, the report names the ranks that saw it
        news.write(self._watch.writer, finding, evidence=evidence)
