"""Which of the loop's events are a watch's steps, and what is recorded of each.

A step is one step of an optimizer that holds parameters of the model. With no optimizer it is one pass. An optimizer
that was made before the watch shows itself only when it clears or steps, so the first passes may have to wait.
"""

import functools
import math
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtap import _torch
from gradtap._analysis.outliers import SPIKE
from gradtap._calls import loop
from gradtap._calls.feeds import Args, Kwargs
from gradtap._calls.names import Model
from gradtap._calls.selectors import Where
from gradtap._measure.changes import Changes
from gradtap._split.splitter import SplitOptions
from gradtap._store import lines
from gradtap._store.writer import Writer
from gradtap._watch.alarms import Alarms, Outcome
from gradtap._watch.diagnosing import Diagnosing
from gradtap._watch.follower import Follower
from gradtap._watch.guard import KeptForward
from gradtap._watch.libraries import Libraries
from gradtap._watch.logger import Log, Logger
from gradtap._watch.pending import Pending, WatchedPass
from gradtap._watch.readout import Readout, Update, factor
from gradtap._watch.replay import Replayer, ReplayMode
from gradtap._watch.samples import Row, SampledStep
from gradtap._watch.tracks import Track, Tracks
from gradtap._watch.weights import Held

_MOST_CLEARS = 2  # of gradients, with no optimizer in sight, after which the loop is taken to have none
_MOST_UNCLAIMED = 1024  # passes
_MOST_DISCARDS = 8  # that wait for a step's transfer
_NO_SHARD = (
    "Some gradients are not reduced over the ranks when the step comes, or lie in an FSDP wrapper that the watch was "
    "not given, so they have no rows and there is no whole norm. Pass the wrapped model."
)


@dataclass(frozen=True)
class WatchOptions:
    """`watch` has their meanings."""

    every: int
    raises: bool = False
    log: Log | None = None
    step: int | None = None
    spike: float = SPIKE
    replay: ReplayMode = "safe"
    split: SplitOptions | None = None
    batch_dim: int = 0
    from_start: bool = False  # it is opened before the program begins, and so before any trainer


class _Updating(NamedTuple):
    sample: SampledStep
    changes: Changes
    held: Held


class Steps(Follower):
    def __init__(self, model: Model, where: Where, path: str | os.PathLike[str], options: WatchOptions) -> None:
        super().__init__(model, where, keeps=options.replay != "never", split=options.split)
        self.writer = Writer(path, self._header)
        self.count = 0
        self.stage = (0, 1)  # this rank's place in a pipeline, and their number
        self.tracks = Tracks(self.names, self.writer.next_steps, options.step)
        self.libraries = Libraries(self, follows_trainers=options.from_start)
        self._every, self._raises, self._resumes_at = options.every, options.raises, options.step
        self._clock: Callable[[], int] | None = None
        self._last_step: int | None = None
        self._logger = None if options.log is None else Logger(options.log)
        replayer = Replayer(options.replay, options.batch_dim)
        self._alarms = Alarms(self.writer, replayer, raises=options.raises, spike=options.spike, failed=self.fail)
        self._unclaimed: list[WatchedPass] | None = []  # until it is known whether the loop has an optimizer
        self._clears = 0
        self._discarded: list[Pending] = []  # until their norms are known
        self._updating: _Updating | None = None
        self._stepping: weakref.ref[Optimizer] | None = None  # the optimizer of the latest update
        self._late: list[SampledStep] = []  # on a GPU their last numbers come with the next step's transfer
        self._unnamed: set[int] = set()  # ids of parameters that are guarded, and have no rows
        self._step = self.tracks.next_step(Track(None))  # the number of the one that is under way
        self.has_ended = False  # the program has run to its own end
        self.diagnosing = Diagnosing(self, model, from_start=options.from_start)

    def attach(self) -> None:
        super().attach()
        self.diagnosing.attach()
        self.libraries.wrap_loaded()

    def step_number(self) -> int:
        is_by_hand = self._clock is None and not self.tracks.any_optimizer
        return self.tracks.by_hand.next_step + len(self._unclaimed or ()) if is_by_hand else self._step

    def begin_forward(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> KeptForward:
        forward, call = super().begin_forward(name, module, args, kwargs), self.running.innermost()
        self.diagnosing.forward_begins(module, args, call.frame if call else None)
        return forward

    def close(self) -> None:
        try:
            self.safely(lambda: self.diagnosing.close(has_ended=self.has_ended))
            self.safely(self._step_unclaimed)
            self.safely(self.collect)
            self.safely(self._check_discarded)
        finally:
            self.libraries.close()
            self.detach()
            self.writer.close()
        if self._logger is not None:
            self._logger.close()

    def _header(self) -> lines.Header:
        header = lines.Header(lines.FORMAT, lines.VERSION, time=round(time.time(), 3), resumes_at=self._resumes_at)
        if _torch.is_distributed():
            header.rank, header.world_size = _torch.rank_and_world()
            header.stage, header.stages = self.stage
            header.batch, header.batches = _torch.batch_place((m for _, m in self.names.modules()), header.stages)
        return header

    def follow_clock(self, clock: Callable[[], int]) -> None:
        """Number the steps by a trainer's global step. A second training in one watch goes on from the first."""
        if self._last_step is None:
            offset = 0 if self._resumes_at is None else self._resumes_at - clock()
            self._resumes_at = clock() + offset
        else:
            offset = max(0, self._last_step + 1 - clock())
        self._clock = lambda: int(clock()) + offset
        self._step = self._clock()
        self.end_round()

    def next_pending(self) -> Pending:
        self.tracks.round = self.rounds
        if self._clock is not None:
            self._step = self._clock()
            return Pending(self._step % self._every == 0, self._step)
        self._step = self.tracks.next_step(self.tracks.latest() or self.tracks.by_hand)
        return Pending(self.is_undecided() or self.tracks.is_due(self._every))

    def usual_norm(self) -> float:
        return self.tracks.usual_norm()

    def find_parameters(self) -> dict[str, Tensor]:
        """With those that an optimizer has besides the model's, such as a loss's temperature."""
        found = super().find_parameters()
        named = set(map(id, found.values()))
        loose = {id(parameter): parameter for parameter in self.tracks.held_parameters() if id(parameter) not in named}
        self._unnamed = set() if self.names.open_ended else set(loose)
        return found | {f"parameter{place}": p for place, p in enumerate(loose.values()) if p.is_leaf}

    # With no optimizer

    def is_undecided(self) -> bool:
        """Whether an optimizer may still claim the passes so far as its first step."""
        is_open = self._unclaimed is not None and self._clock is None
        return is_open and not self.tracks.any_optimizer and _torch.any_optimizer_was_made()

    def may_be_a_step(self) -> bool:
        return not self.tracks.any_optimizer and self._clock is None and not self.pending.is_summed_up

    def before_pass(self, backward: _torch.RunningPass) -> None:
        super().before_pass(backward)
        self.safely(self.tracks.note_pass, backward)

    def pass_recorded(self, backward: WatchedPass) -> None:
        self.diagnosing.follow_this_thread()
        if self.tracks.any_optimizer or self._clock is not None:
            self._unclaimed = None
        elif not self.is_undecided():
            self._unclaimed = None
            self._finish(self._take_step(self.tracks.by_hand, None, self.pending))
        elif self._unclaimed is not None:
            self._wait_for_optimizer(self._unclaimed, backward)
        if self._discarded and (self.meter.is_free() or len(self._discarded) > _MOST_DISCARDS):
            self._check_discarded()
        if self.pending.is_long and (self._unclaimed is None or self.pending.is_summed_up):
            self.collect()
            self.pending.sum_up()

    def _wait_for_optimizer(self, unclaimed: list[WatchedPass], backward: WatchedPass) -> None:
        if not self.pending.is_summed_up:
            unclaimed.append(backward)
        is_full = len(unclaimed) >= _MOST_UNCLAIMED
        if self._must_raise(backward) or self._clears >= _MOST_CLEARS or (is_full and not backward.accumulates):
            self._step_unclaimed()
        elif is_full:  # gradients that are never cleared are being accumulated for one step
            self.collect()
            self.pending.sum_up()
            unclaimed.clear()

    def _must_raise(self, backward: WatchedPass) -> bool:
        """A NaN can't wait, since the loop may be about to apply it by hand."""
        if backward.gradients is None or backward.scale is not None:
            return False
        self.collect()
        if spoiled := backward.gradients.spoiled():
            with self.pausing():
                self._alarms.prepare(backward, spoiled)
        return bool(spoiled) and self._raises

    def _step_unclaimed(self) -> None:
        """No optimizer came for the passes so far, so each was a step."""
        passes, self._unclaimed = self._unclaimed or [], None
        if self.tracks.any_optimizer or self._clock is not None:
            return
        if self.pending.is_summed_up and self.pending.passes:
            self._finish(self._take_step(self.tracks.by_hand, None, self.pending))
        self.pending.stepped.append(self.tracks.by_hand)
        for backward in passes:
            backward.earlier = None
            self._finish(self._take_step(self.tracks.by_hand, None, Pending(True, passes=[backward])))

    def discarded(self, passes: Pending) -> None:
        self._clears += 1
        if self.tracks.latest() is not None:
            self._discarded.append(passes)

    def _check_discarded(self) -> None:
        """A loop that skips bad steps by itself still wants to know why they were bad."""
        self.collect()
        discarded, self._discarded = self._discarded, []
        for passes in discarded:
            gradients, track, scale = passes.gradients(), self.tracks.latest(), passes.scale()
            if gradients is not None and track is not None and (spoiled := gradients.spoiled()):
                step = self.tracks.next_step(track) if self._clock is None else self._clock()
                index = self.tracks.index_of(track)
                line = lines.StepLine(step, index, 0, loss_scale=factor(scale), skipped=scale is not None)
                self.count += 1
                with self.pausing():
                    self._alarms.check(track, Outcome(line, passes, spoiled))

    # With an optimizer

    def optimizer_seen(self, optimizer: Optimizer, *, made: bool) -> None:
        if not self.paused:
            self.safely(self._meet, optimizer, made)

    def _meet(self, optimizer: Optimizer, made: bool) -> None:
        if made:
            self.libraries.wrap_loaded()
            self.attachments.look_again()  # it may be for a layer that was just attached
        track = self.tracks.meet(optimizer, made=made)
        if track is not None and track.index is None:  # it may hold parameters besides the model's
            self.attachments.forget_weights()

    def before_update(self, step: loop.RunningStep) -> None:
        if not self.paused:
            self.safely(self._before_update, step)

    def _before_update(self, step: loop.RunningStep) -> None:
        if step.in_backward:  # the end of the pass is then the step's
            self.tracks.ignore(step.optimizer)
            self._unclaimed = None
            return
        track = self.tracks.of_step(step.optimizer, after_pass=bool(self.pending.passes))
        if track is not None:
            self._stepping = weakref.ref(step.optimizer)
            self.begin_update(track, Update(step.optimizer, step.scale, step.skipped, None, track.steps_copies))

    def begin_update(self, track: Track, update: Update) -> None:
        self._updating = None
        if track in self.pending.stepped or not self.rounds:  # no backward was seen since its last step
            self.begin()
        sample = self._take_step(track, update, self.pending)
        if sample is None:
            return
        with _torch.unseen():
            # Copies are written back to the model after the step, so their update can't be seen.
            moving = set() if sample.step.skipped or update.steps_copies else self._own(track, update) - self._unnamed
            held = self._held(moving, update)
            self._updating = _Updating(sample, Changes(held.named_weights(), self.meter), held)
            held.grads = []

    def after_step(self, step: loop.RunningStep) -> None:
        is_own = self._stepping is not None and self._stepping() is step.optimizer
        if is_own and not (step.in_backward or self.paused):  # another thread may step a model of its own meanwhile
            self.safely(self.end_update)

    def end_update(self, was_skipped: bool = False) -> None:
        updating, self._updating = self._updating, None
        if updating is not None:
            sample, changes, held = updating
            shards = dict(zip(held.names, held.shards, strict=True))
            with _torch.unseen():
                found = [] if was_skipped else list(changes.measure(held.named_weights()))
            for name, change in found:
                if (shard := shards[name]) is not None:
                    sample.rows.append(Row(name, "update", name.rpartition(".")[2], [change.reading], 1, shard, change))
            self._finish(sample)
        self.attachments.refresh_compiled()

    def gradients_divided(self, divisor: float) -> None:
        """By a pipeline's schedule, which has also reduced them by now."""
        self.pending.divisor = divisor
        self.pending.final = self.measure_gradients(in_full=self.pending.sampled)

    # Recording

    def _own(self, track: Track, update: Update) -> set[int]:
        """The ids of the parameters whose gradients the step applies."""
        own = self.tracks.parameters_of(track, update.optimizer)
        if own != track.own:  # the optimizer was given more, perhaps of a layer that was attached
            track.own = own
            if not own <= self.attachments.weights().ids:
                self.attachments.look_again()
        return own

    def _held(self, own: set[int] | None, update: Update | None) -> Held:
        engine = update and update.engine
        return self.attachments.weights().with_gradients(
            set() if engine and _torch.engine_swaps(engine) else own, engine
        )

    def _take_step(self, track: Track, update: Update | None, pending: Pending) -> SampledStep | None:
        """Before the update is applied. It returns the step's rows, if it is sampled."""
        number = self.tracks.next_step(track) if pending.step is None else pending.step
        is_sampled = number % self._every == 0
        own = None if update is None else self._own(track, update)
        self.sampling.release()
        with _torch.unseen():
            passes, held = pending if own is None else pending.of(own), self._held(own, update)
            readout = Readout(self.meter, passes, held, own, update, sampled=is_sampled)
        self._check_discarded()
        is_first = not pending.stepped
        self.tracks.count_step(track, number)
        self.count, self._last_step = self.count + 1, number
        pending.stepped.append(track)
        self.restless = self.restless or pending.gradients() is None
        passes = pending if own is None else pending.of(own)  # less any that turned out to be discarded
        readout.settle(passes)
        line = readout.line(number, track.index)
        sample = self._sampled(line, pending, readout, own) if is_sampled else None
        for sentence in [*readout.left_out, *[_NO_SHARD] * (None in readout.gradients.shards)]:
            self.leave_out(sentence)
        line.left_out = self.take_left_out()
        self.safely(self.writer.write, line)

        outcome = Outcome(line, passes, readout.spoiled, readout.spoils_weights, readout.norms)
        outcome.is_part = bool(line.parts) or self.stage[1] > 1
        outcome.activations = functools.partial(self._activations, sample)
        outcome.weight_norms = functools.partial(self._weight_norms, held)
        if is_first and not outcome.spoiled and update is not None and update.scale is None:
            # Another optimizer's NaN must be replayed before this one changes the weights.
            outcome.spoiled = [] if (whole := pending.gradients()) is None else whole.spoiled()
            if outcome.spoiled:
                outcome.pending, outcome.spoils_weights = pending, self._is_held(outcome.spoiled)
        with self.pausing():
            self.safely(self._alarms.check, track, outcome)
        if sample is not None and not (outcome.spoiled or track.spiking):
            sample.track = track
        return sample

    def _is_held(self, names: list[str]) -> bool:
        """Whether an optimizer has any of these parameters, and so is going to apply their gradients."""
        parameters, held = self.attachments.weights().parameters, set(map(id, self.tracks.held_parameters()))
        return any(id(parameters.get(name)) in held for name in names)

    def _activations(self, sample: SampledStep | None) -> dict[str, float]:
        return {} if sample is None else sample.activations()

    def _weight_norms(self, held: Held) -> dict[str, float]:
        with _torch.unseen():
            weights = held.named_weights()
            norms = self.meter.norms(list(weights.values()))
            self.meter.collect()
        return {name: norm for name, norm in zip(weights, norms.values.tolist(), strict=True) if math.isfinite(norm)}

    def _sampled(self, line: lines.StepLine, pending: Pending, readout: Readout, own: set[int] | None) -> SampledStep:
        rows = pending.take_rows()
        unit = 1 / (line.loss_scale * pending.divisor)
        sample = SampledStep.of(line, rows, self.order, unit) if readout.knows_passes else SampledStep(line)
        with _torch.unseen():
            sample.rows += readout.parameter_rows(self._unnamed)
            if readout.knows_passes:
                alone = pending.passes[0].alone if own is None and len(pending.passes) == 1 else None
                sample.split = alone or pending.parts.summary(own)
        if pending.parts.sums.refusal:
            self.refuse_split(pending.parts.sums.refusal)
        return sample

    def _finish(self, sample: SampledStep | None) -> None:
        if sample is not None:
            self._late.append(sample)
            if self.meter.is_free():
                self.collect()

    def collect(self) -> None:
        super().collect()
        late, self._late = self._late, []
        for sample in late:
            with _torch.no_collections:
                line = sample.line()
            if sample.track is not None:
                sample.track.usual = line
            self.safely(self.writer.write, line)
            if self._logger is not None:
                self._logger.send(sample.step, line)
