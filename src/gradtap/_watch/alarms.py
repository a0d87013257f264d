"""Decides after each step's backward whether something happened, and records what."""

import copy
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from gradtap import _torch
from gradtap._analysis.outliers import SUSPECT_SKIPS, is_spike
from gradtap._calls import entries
from gradtap._errors import GradtapError
from gradtap._findings import Finding
from gradtap._store import lines
from gradtap._store.files import write_whole
from gradtap._store.traces import save_trace
from gradtap._store.writer import Writer
from gradtap._watch import blame, news, origin, spikes, targets
from gradtap._watch.guard import KeptForward, is_plain
from gradtap._watch.pending import Pending, WatchedPass
from gradtap._watch.replay import Replayer
from gradtap._watch.tracks import Track

_MOST_REPLAYS = 3  # of each kind
_HOPELESS = 12  # skipped steps in a row, after which a run whose scale has fallen below 1 is lost


class NonFiniteStep(GradtapError):
    """What `on_nonfinite="raise"` raises. Unlike gradtap's own failures, it does stop the training."""


@dataclass
class Outcome:
    """A step's backward, as the alarms need it."""

    line: lines.StepLine
    pending: Pending
    spoiled: list[str]  # parameters
    spoils_weights: bool = False  # whether the optimizer is about to apply a NaN
    norms: dict[str, float] = field(default_factory=dict)  # by parameter
    is_part: bool = False  # other ranks have the rest of the gradient
    # These two wait for the device, so only a spike asks for them.
    activations: Callable[[], dict[str, float]] = dict
    weight_norms: Callable[[], dict[str, float]] = dict


class Alarms:
    def __init__(
        self, writer: Writer, replayer: Replayer, *, raises: bool, spike: float, failed: Callable[[Exception], None]
    ) -> None:
        self._writer, self._raises, self._factor, self._failed = writer, raises, spike, failed
        self._replayer = replayer
        self._replays = {"nonfinite": 0, "spike": 0}
        self._largest_spike = 0.0
        self._was_lost = False
        self._prepared: tuple[WatchedPass, WatchedPass, blame.Blame | None] | None = None

    def prepare(self, backward: WatchedPass, spoiled: list[str]) -> None:
        """Replay a spoiled pass now, while the weights are its own, for a step whose number is not known yet."""
        if self._prepared is None:
            found = blame.nonfinite(backward, spoiled, 1.0, self._replayer, lost=self._raises)
            self._prepared = (backward, copy.copy(backward), found)  # it may soon forget its batch

    def check(self, track: Track, outcome: Outcome) -> None:
        if outcome.spoiled:
            return self._not_finite(track, outcome)
        track.spoiled, track.reported = 0, None
        norm = outcome.line.grad_norm
        if not norm:
            return None
        recent = sorted(track.norms)
        track.norms.append(norm)
        was_spiking, track.spiking = track.spiking, is_spike(norm, recent, track.peak, self._factor)
        if not track.spiking:
            track.peak = max(track.peak, norm)
            track.by_parameter.append(outcome.norms)
        elif not was_spiking:
            self._spike(track, outcome, norm, statistics.median(recent))
        return None

    def _spike(self, track: Track, outcome: Outcome, norm: float, typical: float) -> None:
        most = _MOST_REPLAYS
        if norm > 10 * self._largest_spike:  # small spikes must not use up the replays before a large one comes
            most *= 2
        replays = self._replays["spike"] < most
        if replays:
            self._replays["spike"] += 1
        self._largest_spike = max(self._largest_spike, norm)
        jumps = [
            lines.Jump(name, size, statistics.median(norms.get(name, 0.0) for norms in track.by_parameter))
            for name, size in outcome.norms.items()
        ]
        backward, scale = outcome.pending.suspect(), outcome.line.loss_scale * outcome.pending.divisor
        known = (outcome.activations(), outcome.weight_norms())
        spike = spikes.Spike(backward, norm, typical, scale, jumps, track.usual, *known)
        found = spikes.blame(spike, self._replayer if replays else None)
        told = [origin.micro_batch(outcome.pending, backward), origin.of_spike(backward.split or found.split)]
        found.finding.cause, found.clue = _joined(found.finding.cause, *told), _joined(found.clue, *told)
        part = lines.PartOfSpike(self._factor, found.clue, jumps) if outcome.is_part else None
        self._record(found, backward, outcome.line, part, is_announced=replays)

    def _not_finite(self, track: Track, outcome: Outcome) -> None:
        step = outcome.line
        track.spoiled += 1
        is_hopeless = step.skipped and track.spoiled >= _HOPELESS and step.loss_scale < 1
        lost = outcome.spoils_weights or is_hopeless or (self._raises and not step.skipped)
        # Where a replay was not safe at first, it is once the run is lost.
        if track.reported in (("for good",) if lost else ("for good", "so far")) and not self._raises:
            return
        # Replay only after 3, 6, 12, ... skips in a row.
        if step.skipped and not _is_power_of_two(track.spoiled / SUSPECT_SKIPS):
            return
        if self._replays["nonfinite"] >= _MOST_REPLAYS and not self._raises and (self._was_lost or not lost):
            return  # each step's row still shows it
        self._was_lost = self._was_lost or lost
        backward = outcome.pending.suspect()
        kept, found = backward, None
        if self._prepared is not None and self._prepared[0] is backward:
            (_, kept, found), self._prepared = self._prepared, None
        if found is None or (found.trace is None and lost and step.optimizer is not None):
            found = blame.nonfinite(backward, outcome.spoiled, step.loss_scale, self._replayer, lost=lost)
        if found is None:
            return
        is_news = track.reported is None or found.trace is not None or self._raises
        track.reported = "for good" if lost or found.trace is not None else "so far"
        if not is_news:
            return
        sample = origin.of_nonfinite(kept.forwards, [backward.split, found.split], self._replayer.split.batch_dim)
        found.finding.origin = _joined(origin.micro_batch(outcome.pending, backward), sample)
        found.finding.cause = _joined(found.finding.cause, found.finding.origin)
        if step.skipped:
            found.finding.cause += f" GradScaler has skipped {track.spoiled} steps in a row, but no scale mends this."
        self._replays["nonfinite"] += 1
        self._record(found, kept, step, None, is_announced=True)
        if self._raises:
            raise NonFiniteStep(
                f"The step was not applied, since its gradient is not finite.\n{Finding(found.finding)}"
            )

    def _record(
        self,
        found: blame.Blame,
        backward: WatchedPass,
        step: lines.StepLine,
        part: lines.PartOfSpike | None,
        *,
        is_announced: bool,
    ) -> None:
        """Whatever fails here, the caller must still get to raise."""
        finding = found.finding
        finding.step = step.step
        try:
            for forward in (forward for forward in backward.forwards if forward.number == found.forward):
                finding.saved = self._save(found, backward, forward, f"step{step.step}-{finding.kind}")
        except Exception as error:
            self._failed(error)
        if is_announced:
            news.announce(finding, is_part=part is not None)
        evidence = found.evidence if math.isfinite(found.evidence) else 0.0
        try:
            news.write(self._writer, finding, evidence=evidence, optimizer=step.optimizer, part=part)
        except Exception as error:
            self._failed(error)

    def _save(self, found: blame.Blame, backward: WatchedPass, forward: KeptForward, name: str) -> list[str]:
        from safetensors.torch import save

        stem, inputs = self._writer.free_stem(name), forward.inputs()
        tensors = entries.tensors({**inputs, "grad_outputs": forward.grad_outputs}) | targets.by_name(backward.targets)
        if forward.conditions is not None:
            tensors["random_state"] = forward.conditions.random.cpu
        others = {key: value for key, value in inputs.items() if isinstance(value, bool | int | float | str | None)}
        with _torch.unseen():
            tensors = {
                key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items() if is_plain(tensor)
            }
        metadata = {"format": "gradtap.batch", "version": "1", "module": forward.name, "arguments": json.dumps(others)}
        paths = [stem.with_suffix(".batch.safetensors")]
        write_whole(paths[0], save(tensors, metadata))
        if found.trace is not None:
            paths.append(stem.with_suffix(".trace.json"))
            save_trace(found.trace, paths[1])
        return [path.relative_to(self._writer.folder).as_posix() for path in paths]


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _is_power_of_two(ratio: float) -> bool:
    return ratio >= 1 and math.log2(ratio).is_integer()
