"""Keeps each model's first call that is trained on, and runs the probes on it."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradtap import _torch
from gradtap._calls import entries, state
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._capture.results import Results
from gradtap._diagnose.errors import describe
from gradtap._diagnose.evidence import Verifying
from gradtap._diagnose.loop.training import Training
from gradtap._diagnose.probes import lookahead, mixing
from gradtap._diagnose.probes.rerun import CannotProbe, KeptCall, Probe, probing
from gradtap._ops import kinds
from gradtap._ops.event import OpEvent
from gradtap._ops.signature import Signature
from gradtap._records import FindingRecord
from gradtap._words import title

_MOST_MODELS = _MOST_TARGETS = 8
_PROBES: dict[str, Callable[[Probe, KeptCall, Training], FindingRecord | None]] = {
    "mixing": mixing.find,
    "lookahead": lookahead.find,
}


class Probes(Observer):
    needs = (Recorder, Training, Verifying)
    op_kinds = kinds.LOSSES | {"gather", "one_hot"}

    def __init__(self, recorder: Recorder, training: Training, _: Verifying) -> None:
        self._record, self._training = recorder.record, training
        self._waiting: dict[int, tuple[int, KeptCall]] = {}  # by the module's id: its latest call, until a backward
        self._sizes: dict[int, int] = {}  # of those calls' inputs
        self._ready: list[KeptCall] = []
        self._taken: set[int] = set()
        self._found: list[FindingRecord] = []

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        module = call.target
        if scope.current_call is not None or call.index is None or not isinstance(module, nn.Module):
            return
        if id(module) in self._taken or len(self._taken) >= _MOST_MODELS or not torch.is_grad_enabled():
            return
        size = sum(tensor.numel() for tensor in entries.tensors(arguments).values())
        if id(module) in self._waiting and size < self._sizes[id(module)]:  # as for one boundary point
            return
        if any(parameter.requires_grad for parameter in module.parameters()):
            self._sizes[id(module)] = size
            copies = state.Copies()
            args, kwargs = entries.copied(Signature.of(module.forward).unbind(arguments), copies.of)
            conditions = state.Conditions(module, copies.values(), copy_large=False)
            name = self._record.calls[call.index].name
            self._waiting[id(module)] = (call.index, KeptCall(name, module, args, kwargs, conditions, call.site, []))

    def after(self, scope: Scope, event: OpEvent) -> None:
        is_of_a_graph = event.op is not None or event.kind == "one_hot"
        targets = [tensor for tensor in event.inputs[:2] if not tensor.requires_grad and _torch.is_ordinary(tensor)]
        for _, kept in self._waiting.values() if is_of_a_graph else ():
            kept.targets[:] = [*kept.targets, *(target.clone() for target in targets[:1])][-_MOST_TARGETS:]
            if targets and not targets[0].is_floating_point():
                kept.loss_at = kept.loss_at or event.site

    def pass_ended(self, results: Results, error: BaseException | None) -> None:
        if not self._waiting or error is not None or results.record.function != "backward":
            return
        reached = {self._record.ops[step.op].call for step in results.record.steps}
        for key, (call, _) in list(self._waiting.items()):
            self._sizes[key] = 0  # any later call may take its place
            if not reached.isdisjoint(self._record.within(call)):
                self._ready.append(self._waiting.pop(key)[1])
                self._taken.add(key)

    def findings(self) -> list[FindingRecord]:
        while self._ready:
            kept = self._ready.pop(0)
            try:
                self._probe(kept)
            except CannotProbe as reason:
                self._give_up("mixing and lookahead", kept, str(reason))
            except Exception as error:  # the model's own code, in conditions that it has not met
                why = f"running it again, with its hooks off, raised {describe(error).rstrip('.')}"
                self._give_up("mixing and lookahead", kept, why)
        return self._found

    def _probe(self, kept: KeptCall) -> None:
        if _torch.has_other_ranks():
            raise CannotProbe("running it again on one rank alone could hang the job")
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore")
            probe = stack.enter_context(probing(kept))
            for kind, find in _PROBES.items():
                try:
                    self._found += filter(None, [find(probe, kept, self._training)])
                except CannotProbe as reason:
                    self._give_up(kind, kept, str(reason))

    def _give_up(self, what: str, kept: KeptCall, why: str) -> None:
        self._training.unchecked[f"{what} in {title(kept.name)}"] = why
