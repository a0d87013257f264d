"""`gradtap check`: runs a script's first steps under every check."""

import contextlib
import json
import sys
import time
from pathlib import Path

from gradtap import _torch
from gradtap._calls import loop
from gradtap._calls.feeds import remove_leftovers
from gradtap._calls.names import Names
from gradtap._capture.recorder import Recorder
from gradtap._capture.time_log import TimeLog
from gradtap._cli.run import say
from gradtap._cli.script import TWO_LOOPS, Script, own_path, rank
from gradtap._cli.steps import StepCounter
from gradtap._cli.verdict import Ending, verdict
from gradtap._diagnose.diagnosis import Diagnosis
from gradtap._diagnose.evidence import FirstSteps, Verifying, WholeJob
from gradtap._diagnose.loop.stepping import LONG_ACCUMULATION
from gradtap._diagnose.loop.training import Training
from gradtap._errors import GradtapError
from gradtap._findings import Finding
from gradtap._records import FindingRecord
from gradtap._store.files import write_whole

_FULL_STEPS = 3  # in which each call's gradient is measured too, and not only each op's
_MOST_OPS = 50_000  # in one recorder; then the next takes over
_STEPS_AFTER_A_PASS = 4  # by further optimizers, that may still belong to the step that has been counted
_SECONDS_TO_PROGRESS = 3


class CheckJob(loop.LoopListener):
    """Every step is traced, so whatever turns up has its line."""

    def __init__(self, most_steps: int, json_path: Path | None) -> None:
        self._most_steps = most_steps
        self._json_path = json_path and own_path(json_path.absolute())  # the script may change directory
        if self._json_path is not None and (self._json_path.is_dir() or not self._json_path.parent.is_dir()):
            raise GradtapError(f"Can't write {self._json_path}. --json takes a file in a folder that exists.")
        self._counter = StepCounter(self._end_step)
        self._training = Training(Names(None), from_start=True, step_number=lambda: self._step)
        self._step = 0
        self._counted = (0, 0)  # the passes and the optimizers' steps when the last step ended
        self._findings: list[FindingRecord] | None = None  # once the checks have ended
        self._shows_progress = rank() == "0" and sys.__stderr__ is not None and sys.__stderr__.isatty()
        self._shown_at = 0.0

    def run(self, script: Script) -> int:
        """The exit status."""
        if self._shows_progress:
            say(f"checking up to {self._most_steps:,} steps. Ctrl-C gives the findings so far.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(loop.listening(self))
            stack.enter_context(loop.listening(self._counter))
            stack.enter_context(_torch.eager)
            self._diagnosis = Diagnosis(self._training, WholeJob())
            self._open(FirstSteps(), Verifying())
            self._times = TimeLog(self._recorder.context, self._recorder.ops, self._training.unchecked)
            self._recorder.context.observe(self._times)
            status = script.run()
            ending = self._ending(script, status)
            if script.loop.has_ended:
                self._training.unchecked["the rest"] = TWO_LOOPS
            if self._findings is None:
                self._diagnosis.note_failure(script.error)
                self._training.has_ended = ending == "ended" and not script.loop.has_ended
            findings = self._finish()
        remove_leftovers()
        self._report(findings, ending)
        if ending == "failed" or any(finding.severity == "error" for finding in findings):
            return 1
        return 130 if ending == "interrupted" else 0

    def _ending(self, script: Script, status: object) -> Ending:
        if self._findings is not None:
            return "stopped"
        if isinstance(script.error, KeyboardInterrupt):
            return "interrupted"
        return "ended" if status in (0, None) else "failed"

    def _open(self, *given: object) -> None:
        self._recorder = Recorder(self._training.names, "**", "stats", on_failure=self._diagnosis.fail)
        self._diagnosis.examine(self._recorder, *given)

    def _close(self) -> None:
        if not self._recorder.context.active:
            self._training.unchecked.setdefault("some ops", "the trace stopped early")
        self._recorder.close()
        self._diagnosis.settle()
        self._recorder.clear()

    def _finish(self) -> list[FindingRecord]:
        if self._findings is None:
            self._diagnosis.close()
            models = self._training.names.roots()  # only the recorder may still hold them
            self._close()
            self._findings = self._diagnosis.findings()
            del models
        return self._findings

    # The loop

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        """A loop that never steps has no steps to count."""
        waiting = self._training.passes - self._counted[0]
        if error is not None or not waiting:
            return
        if self._findings is not None or waiting >= max(self._most_steps, LONG_ACCUMULATION):
            self._stop()
        if waiting == self._most_steps and any(f.severity == "error" for f in self._diagnosis.findings()):
            self._stop()
        if len(self._recorder.record.ops) > 4 * _MOST_OPS:
            self._renew()

    def after_step(self, step: loop.RunningStep) -> None:
        """A loop with no backward has steps all the same."""
        passes, steps = self._counted
        late_steps = _STEPS_AFTER_A_PASS if passes else 0
        is_idle = self._training.passes == passes and self._training.steps > steps + late_steps
        if self._findings is not None or (is_idle and not step.in_backward):
            self._end_step()

    def _end_step(self) -> None:
        if self._findings is not None:  # the script has caught the exit
            self._stop()
        self._step += 1
        self._counted = (self._training.passes, self._training.steps)
        if self._step >= self._most_steps:
            self._stop()
        if self._step in (1, _FULL_STEPS):
            self._diagnosis.findings()  # the probes run now, while the weights are still sound
        if self._step == _FULL_STEPS:
            self._recorder.context.dismiss(self._times)
            self._recorder.lighten()
        if len(self._recorder.record.ops) > _MOST_OPS and self._step >= _FULL_STEPS:
            self._renew()
        if self._shows_progress and time.monotonic() > self._shown_at + _SECONDS_TO_PROGRESS:
            self._shown_at = time.monotonic()
            say(f"step {self._step:,} of {self._most_steps:,}")

    def _renew(self) -> None:
        self._close()
        self._open()
        self._recorder.lighten()

    def _stop(self) -> None:
        self._finish()
        raise SystemExit(0)

    def _report(self, findings: list[FindingRecord], ending: Ending) -> None:
        sys.stdout.flush()
        if sys.__stderr__ is not None and (rank() == "0" or findings):
            print(file=sys.__stderr__)
            verdict(findings, self._training, self._step, ending).write(sys.__stderr__)
        if self._json_path is not None:
            content = {"findings": [Finding(finding)._columns() for finding in findings]}
            write_whole(self._json_path, json.dumps(content, indent=1).encode())
