"""Sets the observers on a trace, and gathers their findings."""

from typing import Any

from torch.optim import Optimizer

from gradtap import _torch
from gradtap._calls.stepping import StepListener
from gradtap._capture.observer import Observer
from gradtap._capture.state import State
from gradtap._diagnose import nonfinite
from gradtap._diagnose.births import Births
from gradtap._diagnose.lineage import Lineages
from gradtap._diagnose.lost import Lost
from gradtap._diagnose.memory import Memories
from gradtap._diagnose.stale import Stale
from gradtap._diagnose.verify import Verifier
from gradtap._records import FindingRecord


class Diagnosis(StepListener):
    def __init__(self, state: State, *, verify: bool) -> None:
        self._state = state
        self._births = Births(state)
        self._memories = Memories(state)
        self._lineages = Lineages(state, self._memories)
        self._stale = Stale(state, self._memories)
        self._verifier = Verifier(state) if verify else None
        self.observers: list[Observer] = [self._births, self._lineages, self._memories, self._stale]
        self.observers += [self._verifier] if self._verifier else []

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """An optimizer's own ops are many and tell nothing, so they are not followed one by one."""
        self._state.in_optimizer = True

    def after_step(self, optimizer: Optimizer) -> None:
        state = self._state
        state.in_optimizer = False
        scope = state.scope()
        if scope is None:
            return
        state.stepped_at = state.locate(scope)
        if state.record.passes:
            state.trained.add(frozenset(map(id, _torch.parameters_of(optimizer))))
        with _torch.unseen():
            for parameter in _torch.parameters_of(optimizer):
                state.stepped.add(id(parameter))
                memory = self._memories.known(parameter)
                if memory is not None and parameter.grad is not None:
                    self._memories.note_write(parameter, "optimizer.step()", state.stepped_at)

    def findings(self) -> list[FindingRecord]:
        checked = self._verifier.findings() if self._verifier else []
        wrong = {site for finding in checked if finding.severity == "error" for _, site in finding.related}
        lost = [finding for finding in Lost(self._state, self._lineages).findings() if finding.site not in wrong]
        return [*nonfinite.findings(self._state, self._births), *self._stale.findings.values(), *checked, *lost]

    def clear(self) -> None:
        self._memories.clear()
        self._lineages.clear()
