"""`gradtap run`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gradtap._cli.report import report
from gradtap._cli.script import TWO_LOOPS, Script, own_path, rank
from gradtap._cli.steps import StepTracer
from gradtap._errors import GradtapError
from gradtap._findings import Finding
from gradtap._output.findings import write_findings
from gradtap._output.terminal import Lines
from gradtap._run import Run
from gradtap._split.splitter import SplitOptions
from gradtap._trace import Trace
from gradtap._watch.steps import Steps, WatchOptions
from gradtap._watch.watch import Watch
from gradtap._words import count, plain


def say(message: str) -> None:
    print(f"gradtap: {plain(message)}", file=sys.__stderr__, flush=True)


def watched(job: Callable[[], object], script: Script, folder: Path, options: WatchOptions, *, strict: bool) -> object:
    """Runs `job` under a watch, and gives its exit status."""
    steps = Steps(None, "**", folder, options)
    handle, writer = Watch(steps), steps.writer
    try:
        status = job()
        handle._note_failure(script.error)
        steps.has_ended = script.error is None and not (script.exited or script.loop.has_ended)
    finally:
        handle._close(failed=True)
    if writer.rank == 0 or strict:
        try:
            result = Run(writer.folder)
        except GradtapError as error:  # the script's own status matters more
            say(str(error))
            return status or int(strict)
        if writer.rank == 0 and sys.__stderr__ is not None:
            sys.stdout.flush()
            result._lines().write(sys.__stderr__)
        return status or int(strict and any(finding.severity == "error" for finding in result.findings))
    return status


@dataclass
class TraceJob:
    """Runs a script and reports on one of its steps."""

    step: int
    stop: bool
    strict: bool
    save: Path | None
    full: bool
    split: SplitOptions | None
    source: bool
    reported: bool = False
    failed: bool = False
    _exits: int = 0
    _known: set[object] = field(default_factory=set)  # the findings that were printed

    def run(self, script: Script) -> object:
        if self.save is not None:
            self.save = self.save.absolute()  # the script may change directory
        stop = self._exit if self.stop else None
        tracer = self._tracer = StepTracer(self.step, lambda traced: self._report(traced, self.step), stop, self.split)
        status = tracer.run(script)
        died = status not in (0, None) and (not script.exited or tracer.is_in_a_step())
        endless = tracer.counter.why_no_step_ended()
        last, step = tracer.finish(), tracer.counter.step
        if last is not None and not self.reported and (step == self.step or died):
            if last.passes or died or not self.step:
                self._report(last, step)
        heading = f"the script failed in step {step}" if died else f"in the script's {count(step, 'step')}"
        self._report_news(list(map(Finding, tracer.diagnosis.findings())), f"gradtap: {heading}")
        if not self.reported:
            say(f"step {self.step} was not traced: the script ended after {count(step, 'step')}.")
            self.failed = self.failed or self.strict
        if endless and not (died or script.loop.has_ended):
            say(f"no step ended, so the whole script counts as step 0: {endless}.")
        if script.loop.has_ended:
            say(f"it stopped following the script in step {step}, since {TWO_LOOPS}.")
        if died and last is None:
            say(f"the script failed in step {step}, which was not traced. To see it, add --step {step}.")
        return status or int(self.failed)

    def _exit(self) -> None:
        self._exits += 1
        if self._exits == 2:
            say("the script caught --stop's SystemExit, as a bare `except:` does. It is raised again at each step.")
        raise SystemExit(0)

    def _report(self, traced: Trace, step: int) -> None:
        self.reported = True
        sums = self._tracer.take_terms()
        sys.stdout.flush()
        save = self.save and own_path(self.save)
        footer = "To explain a call: add --save FILE, then gradtap report FILE --explain NAME"
        if save is not None:
            try:
                traced.save(save, source=self.source)
                footer = f"Saved to {save}."
                footer += "" if save.suffix == ".html" else " To explain a call: gradtap report FILE --explain NAME"
            except GradtapError as error:  # the training goes on
                footer, self.failed = str(error), True
        assert sys.__stderr__ is not None
        if rank() == "0":
            heading, footer = f"gradtap: step {step}. ", footer if traced.calls else ""
            report(traced, heading, footer, full=self.full, sums=sums).write(sys.__stderr__)
            self._note(traced.findings)
        else:
            self._report_news(traced.findings, f"gradtap: step {step} on rank {rank()}")

    def _note(self, findings: list[Finding]) -> None:
        self._known.update((finding.kind, finding.severity, finding.file, finding.line) for finding in findings)
        if self.strict and any(finding.severity == "error" for finding in findings):
            self.failed = True

    def _report_news(self, findings: list[Finding], heading: str) -> None:
        news = [f._record for f in findings if (f.kind, f.severity, f.file, f.line) not in self._known]
        self._note(findings)
        if news and sys.__stderr__ is not None:
            sys.stdout.flush()
            lines = Lines()
            lines.add((heading, "bold"))
            write_findings(lines, news)
            lines.write(sys.__stderr__)
