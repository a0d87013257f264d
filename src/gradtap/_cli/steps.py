"""Finds a script's steps among the loop's events, and traces one of them.

A step ends when each optimizer whose parameters took part has stepped, when one steps a second time, or when
`GradScaler` ends its round. With no optimizer, it ends with each outermost backward that builds no graph.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

from torch.optim import Optimizer

from gradtap import _torch
from gradtap._calls import loop
from gradtap._calls.names import Names
from gradtap._capture import omissions
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._cli.script import Script
from gradtap._diagnose.diagnosis import Diagnosis
from gradtap._diagnose.loop.training import Training
from gradtap._ops.event import OpEvent
from gradtap._records import Site, SplitRecord
from gradtap._split.splitter import SplitOptions, Splitter
from gradtap._split.sums import SplitPass, SplitSum
from gradtap._trace import Trace, trace_within


class StepCounter(loop.LoopListener):
    """It must listen from before the script makes its optimizers. `on_step` is called when `step` has gone up."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.step = 0
        self._on_step = on_step
        self._thread = threading.get_ident()
        self._has_optimizer = False
        self._steps_in_backward = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._leaves: set[int] = set()  # ids of those in this step's graphs
        self._passes = 0  # in this step
        self._complete_passes = 0  # that ran to their end with no create_graph

    def optimizer_seen(self, optimizer: Optimizer, *, made: bool) -> None:
        self._has_optimizer = True
        self._optimizers.add(optimizer)

    def before_pass(self, backward: _torch.RunningPass) -> None:
        if threading.get_ident() != self._thread:
            return
        self._passes += 1
        if len(self._optimizers) > 1:
            self._leaves.update(map(id, _torch.leaves_behind(backward.roots)))

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        if threading.get_ident() != self._thread or error is not None or backward.creates_graph:
            return
        self._complete_passes += 1
        if not self._has_optimizer or self._steps_in_backward:
            self._end_step()

    def after_step(self, step: loop.RunningStep) -> None:
        self._steps_in_backward = self._steps_in_backward or step.in_backward
        if step.in_backward or step.skipped or not self._passes:
            return
        is_again = step.optimizer in self._stepped
        self._stepped.update([step.optimizer, *step.inner])
        if is_again or not any(map(self._is_awaited, self._optimizers)):
            self._end_step()

    def _is_awaited(self, optimizer: Optimizer) -> bool:
        if any(optimizer is other or _torch.share_groups(optimizer, other) for other in self._stepped):
            return False
        held = set(map(id, _torch.parameters_of(optimizer)))
        # An optimizer that another has replaced takes no part, whether or not it is still alive.
        held.difference_update(*(map(id, _torch.parameters_of(other)) for other in self._stepped))
        return not self._leaves.isdisjoint(held)

    def after_scaler_update(self) -> None:
        if self._passes:
            self._end_step()

    def _end_step(self) -> None:
        self.step += 1
        self._stepped.clear()
        self._leaves.clear()
        self._passes = self._complete_passes = 0
        self._on_step()

    def why_no_step_ended(self) -> str:
        """Empty unless a backward ran, and the first step is still going."""
        if self.step or not self._passes:
            return ""
        if self._stepped:
            return "an optimizer whose parameters took part never stepped"
        if not self._complete_passes:
            return "no backward ran to its end without create_graph=True"
        return "the script made an optimizer, but never called its step()"


class StepTracer(Observer):
    """Traces the `wanted` step, and hands it to `report`. Its `diagnosis` follows the loop of the whole script.

    `stop` is called after that step and each later one, since a script may catch what it raises.
    """

    def __init__(
        self, wanted: int, report: Callable[[Trace], None], stop: Callable[[], None] | None, split: SplitOptions | None
    ) -> None:
        self._split = split
        self._terms: dict[Site | None, SplitSum] = defaultdict(SplitSum)  # by the line of the backward
        self.counter = StepCounter(self._after_step)
        self._wanted, self._report, self._stop = wanted, report, stop
        self._trace: Trace | None = None
        self._has_stopped = False
        self._events = 0
        self._most_events: int | None = None
        self._reported_ops = 0

    def run(self, script: Script) -> object:
        with loop.listening(self.counter):
            self.diagnosis = Diagnosis(Training(Names(None), from_start=True, step_number=lambda: self.counter.step))
            self._open()
            status = script.run()
        self.diagnosis.note_failure(script.error)
        self.diagnosis.training.has_ended = script.error is None and not (self._has_stopped or script.loop.has_ended)
        self.diagnosis.close()
        return status

    def _open(self) -> None:
        self._events = 0
        self.diagnosis.forget()
        self._trace = trace_within(self.diagnosis)
        assert self._trace._open is not None
        context = self._trace._open.recorder.context
        context.observe(self)
        if self._split is not None and self.counter.step == self._wanted:
            Splitter(context, self._split, self._add_terms if self._split.by == "terms" else None)

    def _add_terms(self, split: SplitPass) -> None:
        if self.counter.step == self._wanted:
            self._terms[split.site].add(split)

    def take_terms(self) -> dict[Site | None, SplitRecord]:
        """For each line of the traced step that ran several passes, the split of their sum."""
        sums, self._terms = self._terms, defaultdict(SplitSum)
        with _torch.unseen():
            return {site: each.by_terms(each.weights()) for site, each in sums.items() if each.passes > 1}

    def after(self, scope: Scope, event: OpEvent) -> None:
        self._events += 1
        if self._most_events is not None and self._events > self._most_events:
            self.finish()

    def _after_step(self) -> None:
        step, traced = self.counter.step, self._trace
        if step == self._wanted + 1 and traced is not None and traced._open is not None:
            # A graph that is carried over fails only in the next step, so the trace stays open for that one.
            self._most_events = 2 * self._events + 1000
            self._reported_ops = len(traced._record.ops)
            with _torch.unseen():
                omissions.review(traced._open.recorder)
            self._report(traced)
        elif step > self._wanted and traced is not None and self.diagnosis.needs_more_steps:
            self._most_events = 2 * self._events + 1000
        else:
            self.finish()
            if step == self._wanted:
                self._open()
        if self._stop is not None and step > self._wanted:
            self._has_stopped = True
            self._stop()

    def is_in_a_step(self) -> bool:
        """Whether a graph was seen being built since the last step ended."""
        return self._trace is not None and len(self._trace._record.ops) > self._reported_ops

    def finish(self) -> Trace | None:
        """Close the trace that is open, and give it."""
        traced, self._trace = self._trace, None
        if traced is not None:
            traced._close(failed=True)
        return traced
