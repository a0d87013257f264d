"""`rank`: replicas whose weights drift apart, and ranks that are fed the same data.

Each rank leaves a few numbers in the job's key-value store, and rank 0 reads them. No rank ever waits for another
while the program runs.
"""

import datetime
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradtap import _torch
from gradtap._calls import entries, loop, source
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._diagnose import wording
from gradtap._diagnose.evidence import WholeJob
from gradtap._diagnose.loop.training import Training
from gradtap._errors import listed
from gradtap._measure.sketches import sketch
from gradtap._records import FindingRecord, Site
from gradtap._words import number

_FIRST_STEPS = 4  # then at each power of two
_PATIENCE = datetime.timedelta(seconds=10)  # at the end, for a rank that is behind
_APART = 1e-6  # of a weight's size. Replicas agree bit for bit, and their projections to rounding.
Report = dict[str, Any]


class Replicas(Observer, loop.LoopListener):
    needs = (Training, WholeJob)

    def __init__(self, training: Training, job: WholeJob) -> None:
        self._training = training
        self._store: Any = None
        self._rank, self._world = 0, 1
        self._reports: list[Report] = []  # this rank's own
        self._inputs: list[list[float]] = []  # of this step
        self._called_at: Site | None = None
        self._has_ddp = False

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        if not (_torch.has_other_ranks() and self._is_due()) or scope.current_call is not None or self._inputs:
            return
        if isinstance(call.target, nn.Module) and any(p.requires_grad for p in call.target.parameters()):
            self._has_ddp = any(isinstance(outer.target, DistributedDataParallel) for outer in scope.stack.calls)
            self._called_at = _line_in_the_loop()
            given = [tensor for tensor in entries.tensors(arguments).values() if _torch.is_ordinary(tensor)]
            self._inputs = [sketch(tensor.detach().float()) for tensor in given if not tensor.is_complex()]

    def _is_due(self) -> bool:
        steps = self._training.steps
        return steps < _FIRST_STEPS or steps.bit_count() == 1

    def before_update(self, step: loop.RunningStep) -> None:
        inputs, self._inputs = self._inputs, []
        if not (_torch.has_other_ranks() and self._is_due()):
            return
        self._store = self._store or _torch.job_store()
        self._rank, self._world = _torch.rank_and_world()
        names = self._training.names
        with _torch.unseen():
            whole = {name: p for name, p in names.parameters().items() if p.requires_grad and _torch.is_ordinary(p)}
            weights = {name: sketch(_head(parameter)) for name, parameter in whole.items()}
        part, _ = _torch.batch_place(module for _, module in names.modules())
        report = {"step": self._training.step_number(), "weights": weights, "inputs": inputs, "part": part}
        try:
            self._store.set(f"{self._rank}/{len(self._reports)}", json.dumps(report))
        except RuntimeError as error:  # rank 0 has ended, and its store with it
            self._training.unchecked["ranks"] = f"the job's store can't be reached ({str(error).splitlines()[0]})"
        self._reports.append(report)

    def findings(self) -> Iterator[FindingRecord]:
        if self._rank or not self._reports:
            return
        by_rank = {rank: self._reports_of(rank) for rank in range(1, self._world)}
        if silent := [str(rank) for rank, reports in by_rank.items() if not reports]:
            self._training.unchecked["ranks"] = f"rank {listed(silent, quote=False)} gave no report"
        else:
            self._training.unchecked.pop("ranks", None)
        drifts = filter(None, (self._drift(rank, reports) for rank, reports in by_rank.items()))
        twins = [rank for rank, reports in by_rank.items() if self._has_same_data(reports)]
        yield from filter(None, [next(drifts, None), self._same_data(twins) if twins else None])

    def _reports_of(self, rank: int) -> list[Report]:
        keys = [f"{rank}/{place}" for place in range(len(self._reports))]
        try:
            if self._training.is_over and not self._store.check(keys):
                self._store.wait(keys[:_FIRST_STEPS], _PATIENCE)
            return [json.loads(self._store.get(key)) for key in keys if self._store.check([key])]
        except RuntimeError:  # it timed out, or the store is gone; the caller says so
            return []

    def _drift(self, rank: int, reports: list[Report]) -> FindingRecord | None:
        """Weights that differ from the start are shards, or other models, unless DDP claims them."""
        if len(reports) < 2:
            return None
        gaps = [_gaps(ours, theirs) for ours, theirs in zip(self._reports, reports, strict=False)]
        replicated = [name for name, gap in gaps[0].items() if gap <= _APART]
        apart = [name for name in replicated if gaps[-1].get(name, 0) > _APART]
        since = next((place for place, gap in enumerate(gaps) if apart and gap.get(apart[0], 0) > _APART), None)
        if since is None or any(gap.get(apart[0], 0) <= _APART for gap in gaps[since:]):
            return None  # they agree, or are brought together again from time to time
        cause = (
            f"Ranks 0 and {rank} start with the same weights, which drift apart: {apart[0]} differs by about "
            f"{number(gaps[-1][apart[0]])} of its size after {self._training.steps:,} steps. "
        )
        if self._has_ddp:
            cause += "DistributedDataParallel does not average their gradients, or the ranks update them differently."
            mend = "Wrap every trained module, leave no_sync() before the last backward, and give all ranks one rate."
        else:
            cause += "This call does not go through DistributedDataParallel, so the gradients are never averaged."
            mend = "Call the wrapper itself, as ddp(x), and not ddp.module or one of its methods."
        places, affects = (
            [("", self._called_at), ("the backward is at", self._training.backward_at)],
            wording.parameters(apart),
        )
        found = wording.finding("rank", "error", f"rank {rank}", places, cause, affects=affects, mend=mend)
        found.step, found.rank, found.quantity = reports[since]["step"], rank, "weights"
        return found

    def _has_same_data(self, reports: list[Report]) -> bool:
        """Ranks that hold shards of one model see the same data by design."""
        pairs = list(zip(self._reports, reports, strict=False))
        if len(pairs) < 2 or pairs[0][0]["part"] == pairs[0][1]["part"]:
            return False
        if any(gap > _APART for gap in _gaps(*pairs[0]).values()):
            return False
        return all(ours["inputs"] and ours["inputs"] == theirs["inputs"] for ours, theirs in pairs)

    def _same_data(self, ranks: list[int]) -> FindingRecord:
        which = listed(list(map(str, [0, *ranks])), 8, quote=False)
        cause = (
            f"Ranks {which} were given exactly the same inputs in each of the {len(self._reports)} steps that were "
            "compared, so the extra ranks only repeat one rank's work."
        )
        places = [("the loader is made at", site) for site in list(self._training.loaders.values())[:1]]
        mend = "Give the DataLoader a DistributedSampler, or add the rank to the seed that the data is drawn with."
        places.append(("the batch goes in at", self._called_at))
        found = wording.finding("rank", "warning", "", places, cause, mend=mend)
        found.quantity = "loss"
        return found


def _head(parameter: Tensor) -> Tensor:
    return parameter.detach().reshape(-1)[:4096]


def _gaps(ours: Report, theirs: Report) -> dict[str, float]:
    """By parameter: the distance of two ranks' values, over their size."""
    gaps = {}
    for name, first in ours["weights"].items():
        second = theirs["weights"].get(name, [])
        if len(first) == len(second):
            size = max(math.hypot(*first), math.hypot(*second))
            gaps[name] = math.dist(first, second) / size if size else 0.0
    return gaps


def _line_in_the_loop() -> Site | None:
    """The nearest line that is no module's own method."""
    for frame in source.visible_frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), nn.Module)
        if not is_method:
            return source.locate(start=frame)
    return None
