"""`spike`, in steps that are traced as they run. A watch finds its later ones by a replay."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradtap._analysis.outliers import SPIKE, is_spike
from gradtap._calls import loop
from gradtap._capture.recorder import Recorder
from gradtap._diagnose import wording
from gradtap._diagnose.loop.training import Training
from gradtap._ops import kinds
from gradtap._records import FindingRecord, PassRecord, Site, joint_norm
from gradtap._words import number

_HISTORY = 50  # steps
_SURELY_HARMFUL = 100  # times the usual norm. Smaller spikes are common in a run's first steps.


@dataclass
class _Course:
    steps: list[range] = field(default_factory=list)  # the passes of each
    norms: list[float] = field(default_factory=list)  # of the steps that were judged
    spikes: list[tuple[float, int]] = field(default_factory=list)  # each one's ratio, and its place among the steps

    def judge(self, norm: float) -> None:
        """The next step's."""
        recent = sorted(filter(math.isfinite, self.norms[-_HISTORY:]))
        if math.isfinite(norm) and any(recent) and is_spike(norm, recent, recent[-1], SPIKE):
            self.spikes.append((norm / (statistics.median(recent) or recent[-1]), len(self.norms)))
        self.norms.append(norm)


class TracedSpikes(loop.LoopListener):
    needs = (Recorder, Training)

    def __init__(self, recorder: Recorder, training: Training) -> None:
        self._record = recorder.record
        self._seen = 0  # passes
        self._courses: dict[object, _Course] = defaultdict(_Course)  # by optimizer
        self._training = training

    def before_update(self, step: loop.RunningStep) -> None:
        passes, self._seen = range(self._seen, len(self._record.passes)), len(self._record.passes)
        if passes and not step.skipped and not step.in_backward:
            self._courses[self._training.of(step.optimizer)].steps.append(passes)

    def findings(self) -> Iterator[FindingRecord]:
        """The largest of each optimizer."""
        for course in self._courses.values():
            for passes in course.steps[len(course.norms) :]:
                course.judge(self._norm(passes[-1]))
            if course.spikes:
                ratio, place = max(course.spikes)
                yield self._finding(course.steps[place], course.steps[place - 1], ratio)

    def _norm(self, index: int) -> float:
        return joint_norm(self._record.passes[index].params.values())

    def _finding(self, passes: range, earlier: range, ratio: float) -> FindingRecord:
        rises = {index: self._norm(index) - (self._norm(index - 1) if index > passes[0] else 0) for index in passes}
        index = max(rises, key=rises.__getitem__)
        backward = self._record.passes[index]
        usual, sizes = self._sizes(self._record.passes[earlier[-1]]), self._sizes(backward)
        grown = (
            key for key, (size, _) in sizes.items() if key in usual and size > math.sqrt(ratio) * usual[key][0] > 0
        )
        key = next(grown, None)
        op = None if key is None else self._record.ops[sizes[key][1]]
        cause = f"The gradient's norm is {number(self._norm(passes[-1]))}, {number(ratio)} times its recent median."
        if op is not None and (op.call is None or op.kind in kinds.LOSSES):
            cause += f" The loss already sends that much back, from {op.name}, so look at the batch and its targets."
        elif op is not None:
            cause += f" Going backward, it is first unusual at {op.name}."
        return wording.finding(
            "spike",
            "warning" if ratio >= _SURELY_HARMFUL else "note",
            "" if op is None else wording.address(self._record, op.call),
            [("", op.site if op else None), ("the backward is at", backward.site)],
            cause,
            affects="this step's update, unless it is clipped.",
            mend="Look at this step's batch. If it is sound, lower the learning rate or clip the gradient.",
            backward=index,
        )

    def _sizes(self, backward: PassRecord) -> dict[tuple[Site | None, str], tuple[float, int]]:
        """By line and name, in backward order: the largest typical entry that such an op sent, and that op."""
        sizes: dict[tuple[Site | None, str], tuple[float, int]] = {}
        for step in backward.steps:
            op = self._record.ops[step.op]
            size = max((sent.stats.rms for sent in step.sent), default=0.0)
            sizes[op.site, op.name] = max(sizes.get((op.site, op.name), (0.0, step.op)), (size, step.op))
        return sizes
