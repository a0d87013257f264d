"""The optimizers whose steps a watch counts, each with its own track."""

import math
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer

from gradtap import _torch
from gradtap._analysis.jumps import HISTORY
from gradtap._calls.names import Names
from gradtap._store import lines

_FEW = 7  # steps
_PATIENCE = 32  # rounds for which an optimizer that doesn't step is waited for


@dataclass(eq=False)
class Track:
    """One optimizer's count of steps, and what its steps are usually like."""

    index: int | None
    next_step: int = 0
    last_round: int = 0
    likeness: object = None  # its optimizer's class and parameters
    own: set[int] = field(default_factory=set)  # ids of the parameters of its last step
    steps_copies: bool = False  # it holds copies of the parameters, such as one flat float32 tensor
    norms: deque[float] = field(default_factory=lambda: deque(maxlen=HISTORY))
    by_parameter: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=_FEW))  # of ordinary steps
    usual: lines.SampleLine | None = None
    spoiled: int = 0  # steps in a row that were not finite
    reported: Literal["so far", "for good"] | None = None  # that stretch of them
    spiking: bool = False
    peak: float = 0.0  # of the ordinary norms so far


class Tracks:
    """A round is the work between two steps, of any optimizers."""

    def __init__(self, names: Names, next_steps: dict[int | None, int], first_step: int | None) -> None:
        """Steps go on from `first_step`, or else by optimizer from the `next_steps` of a run that is in the folder."""
        self._names = names
        self._resumed, self._first = (next_steps, 0) if first_step is None else ({}, first_step)
        self.by_hand = Track(None, self._resumed.get(None, self._first))  # for a loop with no optimizer
        self.any_optimizer = False
        self.round = 0
        self._tracks: weakref.WeakKeyDictionary[Optimizer, Track] = weakref.WeakKeyDictionary()
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # of other parameters, or inside the backward
        self._recent: list[Track] = []
        self._indices = 0
        self._leaves: set[int] = set()  # ids of those that a pass reached while an optimizer was looked for

    def meet(self, optimizer: Optimizer, *, made: bool = False) -> Track | None:
        """Its track, if it holds parameters of the model."""
        track = self._tracks.get(optimizer)
        if track is not None or optimizer in self._strangers:
            return track
        for other, track in list(self._tracks.items()):
            if _torch.share_groups(optimizer, other):
                self._tracks[optimizer] = track
                return track
        for track in self._recent if made else ():  # a loop that makes its optimizer anew goes on with its count
            if track.index is not None and track.likeness == _likeness(optimizer):
                self._tracks[optimizer] = track
                return track
        if self._names.open_ended or not _ids(optimizer).isdisjoint(self._model_ids()):
            return self._add(optimizer)
        return None

    def of_step(self, optimizer: Optimizer, *, after_pass: bool) -> Track | None:
        """As `meet`. Only at a step can an optimizer of copies be told from one of another model."""
        track = self.meet(optimizer)
        is_first = optimizer not in self._strangers and (track is None or track.index is None)
        if is_first and after_pass and self._steps_copies(optimizer):
            track = track or self._add(optimizer)
            track.steps_copies = True
        if track is None and after_pass:
            self._strangers.add(optimizer)
        return track

    def of_engine(self, optimizer: Optimizer) -> Track:
        """DeepSpeed hands its optimizer flat copies."""
        track = self.meet(optimizer) or self._add(optimizer)
        track.steps_copies = True
        return track

    def ignore(self, optimizer: Optimizer) -> None:
        track = self._tracks.pop(optimizer, None)
        self._strangers.add(optimizer)
        if track in self._recent:
            self._recent.remove(track)
        self.any_optimizer = bool(self._recent)

    def _add(self, optimizer: Optimizer) -> Track:
        track = self._tracks[optimizer] = Track(None, last_round=self.round, likeness=_likeness(optimizer))
        self._recent.append(track)
        self.any_optimizer = True
        return track

    def _steps_copies(self, optimizer: Optimizer) -> bool:
        """No backward reaches its parameters, so the loop hands them the model's gradients."""
        return bool(self._leaves) and _ids(optimizer).isdisjoint(self._leaves | self._model_ids())

    def note_pass(self, backward: _torch.RunningPass) -> None:
        if self._is_looking():
            self._leaves.update(map(id, _torch.leaves_behind(backward.roots)))

    def _model_ids(self) -> set[int]:
        return set(map(id, self._names.unnamed_parameters()))

    def _unheld(self) -> set[int]:
        """The ids of the model's trainable parameters that no known optimizer holds."""
        trainable = {id(parameter) for parameter in self._names.unnamed_parameters() if parameter.requires_grad}
        return trainable.difference(*map(_ids, list(self._tracks)))

    def _is_looking(self) -> bool:
        """Whether an optimizer that was made before the watch may be yet to show itself."""
        if self.round > _PATIENCE or any(track.steps_copies for track in self._recent):
            return False
        return _torch.any_optimizer_was_made() and bool(self._unheld())

    def parameters_of(self, track: Track, optimizer: Optimizer) -> set[int]:
        """The ids of those whose gradients its step applies."""
        return self._unheld() | (_ids(optimizer) & self._model_ids()) if track.steps_copies else _ids(optimizer)

    def held_parameters(self) -> list[Tensor]:
        holders = [optimizer for optimizer, track in self._tracks.items() if not track.steps_copies]
        return [parameter for optimizer in holders for parameter in _torch.parameters_of(optimizer)]

    def latest(self) -> Track | None:
        return max(self._recent, key=lambda track: track.last_round, default=None)

    def usual_norm(self) -> float:
        """Of a step. It is infinite until one is known."""
        return max((track.norms[-1] for track in self._recent or [self.by_hand] if track.norms), default=math.inf)

    def next_step(self, track: Track) -> int:
        if track.index is None and track is not self.by_hand:  # it has yet to step
            return self._resumed.get(self._indices, self._first)
        return track.next_step

    def index_of(self, track: Track) -> int:
        """The number that it has, or will get if it is the next to step."""
        return self._indices if track.index is None else track.index

    def count_step(self, track: Track, step: int) -> None:
        if track.index is None and track is not self.by_hand:
            track.index, self._indices = self._indices, self._indices + 1
        track.next_step, track.last_round = step + 1, self.round
        if track is not self.by_hand and track not in self._recent:
            self._recent.append(track)

    def is_due(self, every: int) -> bool:
        """Whether a sampled step may come out of this round."""
        self._recent = [track for track in self._recent if self.round - track.last_round < _PATIENCE] or self._recent
        steps = [self.next_step(track) for track in self._recent or [self.by_hand]]
        if self.any_optimizer and self._is_looking():
            steps.append(self._resumed.get(self._indices, self._first))
        return any(step % every == 0 for step in steps)


def _likeness(optimizer: Optimizer) -> object:
    return type(optimizer), _ids(optimizer)


def _ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, _torch.parameters_of(optimizer)))
