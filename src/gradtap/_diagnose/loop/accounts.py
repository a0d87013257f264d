"""`Accounts`: what became of each pass's gradients. Did a step apply them, or other code read them?"""

import math
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtap import _torch
from gradtap._calls import loop, source
from gradtap._diagnose.loop.training import KnownOptimizer, Training, spread
from gradtap._measure import stats
from gradtap._measure.meter import Fetched
from gradtap._records import Site
from gradtap._torch.tensor_table import TensorTable

_FEW = 8  # parameters of each optimizer that are followed when no trace is open
MOST_PASSES = 128  # that are remembered


@dataclass(eq=False)
class Contribution:
    """What one pass added to the gradients."""

    site: Site | None
    steps_before: int
    step: int | None
    loss: Fetched | None
    scale: Fetched | None
    is_used: bool  # by a step, or by code that read it; always where no trace is open to see reads
    is_seen: bool  # a trace was open
    reached: frozenset[int] = frozenset()  # ids of parameters
    holders: int = 0  # gradients that still have it
    cleared_at: Site | None = None
    first_applied_by: object = None


@dataclass(eq=False)
class GradientLife:
    """One parameter's `.grad`, since it was last cleared."""

    tensor: "weakref.ref[Tensor]"
    version: int
    fresh: deque[Contribution] = field(default_factory=lambda: deque(maxlen=MOST_PASSES))
    applied_by: object = None  # the optimizer that last applied it, or `BY_HAND`
    applied_at: Site | None = None
    was_read: bool = False

    def is_still(self, grad: Tensor) -> bool:
        return self.tensor() is grad and self.version == _torch.version(grad)


BY_HAND = object()


@dataclass
class Reuse:
    """A step that applied gradients a second time."""

    names: list[str]
    norm: float  # of the old gradients
    applied_at: Site | None
    backward_at: Site | None  # of a pass that added to them; None if none ran
    step: int | None
    by: KnownOptimizer | None


class Borrowing(NamedTuple):
    """Steps that applied the gradient of another optimizer's loss with their own."""

    foreign_at: Site | None  # that loss's backward
    own_at: Site | None
    step: int | None
    times: int


class Accounts(loop.LoopListener):
    needs = (Training,)

    def __init__(self, training: Training) -> None:
        self._training = training
        self._gradients: TensorTable[GradientLife] = TensorTable()  # by parameter
        self._running: dict[_torch.RunningPass, list[tuple[Tensor, Tensor | None, int]]] = {}
        self._carried: TensorTable[float] = TensorTable()  # by parameter: the norm that a pass found there
        self._clears_unseen: set[object] = set()
        self.leaves: list[Tensor] = []  # a trace adds those of the running pass, whether or not a model has them
        self.is_next_used = False  # a trace says so of a pass whose hooks may have looked at it
        self.parameter_of: TensorTable[weakref.ref[Tensor]] = TensorTable()  # by gradient, while traced
        self.contributions: deque[Contribution] = deque(maxlen=MOST_PASSES)
        self.ever_read: set[int] = set()  # ids of parameters
        self.ever_updated: set[int] = set()  # by hand
        self._reached_lately: list[weakref.ref[Tensor]] = []
        self.reuses: dict[object, Reuse] = {}  # by who stepped
        self.borrowings: weakref.WeakKeyDictionary[KnownOptimizer, Borrowing] = weakref.WeakKeyDictionary()
        self.empty_steps: weakref.WeakKeyDictionary[KnownOptimizer, int] = weakref.WeakKeyDictionary()
        self._versions_before_step: list[tuple[Tensor, int]] = []

    @property
    def needs_more_steps(self) -> bool:
        """Whether an old gradient has been added to, and the update that would apply it again is still to come."""
        return bool(self._carried) and not self.reuses and self._training.passes < _FEW

    def followed(self, known: KnownOptimizer) -> list[Tensor]:
        if self._training.is_traced:
            return known.live_parameters()
        return [parameter for reference in spread(known.parameters, _FEW) if (parameter := reference()) is not None]

    def gradient_of(self, parameter: Tensor) -> GradientLife | None:
        return self._gradients.get(parameter)

    def pending(self, known: KnownOptimizer) -> list[Contribution]:
        """The passes whose gradients this optimizer's next step would be the first to apply."""
        gradients = filter(None, map(self._gradients.get, self.followed(known)))
        return list(dict.fromkeys(contribution for gradient in gradients for contribution in gradient.fresh))

    def reached_lately(self) -> list[Tensor]:
        """The parameters that the latest traced pass gave a gradient."""
        return [leaf for leaf in self._last_reached() if isinstance(leaf, nn.Parameter)]

    def updated_by_hand(self) -> list[Tensor]:
        return [leaf for leaf in self._last_reached() if id(leaf) in self.ever_updated]

    def _last_reached(self) -> list[Tensor]:
        return [leaf for reference in self._reached_lately if (leaf := reference()) is not None]

    def wasted(self) -> list[Contribution]:
        return [c for c in self.contributions if c.reached and not c.holders and not c.is_used]

    # What a trace tells

    def note_read(self, parameter: Tensor) -> None:
        """Other code has used this leaf's gradient."""
        gradient = self._gradients.get(parameter)
        if gradient is not None:
            gradient.was_read = True
            self.ever_read.add(id(parameter))
            for contribution in gradient.fresh:
                contribution.is_used = True

    def note_update_by_hand(self, parameter: Tensor, site: Site | None) -> None:
        gradient = self._gradients.get(parameter)
        if gradient is not None and gradient.was_read and not self._training.is_held(parameter):
            if self._carried.get(parameter):
                self._note_reuse(BY_HAND, self._last_reached(), site)
            self._apply(parameter, BY_HAND, site)
            gradient.was_read = False
            self.ever_updated.add(id(parameter))
            self._training.by_hand.stepped_at = site

    # The loop's events

    def before_pass(self, backward: _torch.RunningPass) -> None:
        leaves, self.leaves = self.leaves, []
        if not backward.accumulates:
            return
        held = [parameter for known in self._training.optimizers if known.is_ours for parameter in self.followed(known)]
        parameters = list({id(parameter): parameter for parameter in (*held, *leaves)}.values())
        with _torch.unseen():
            self._catch_up(parameters)
            self._note_carried(parameters)
            self._running[backward] = [(p, p.grad, _version(p.grad)) for p in parameters if p.is_leaf]

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        before = self._running.pop(backward, None)
        if before is None or error is not None:
            return
        training = self._training
        with _torch.unseen():
            reached = [p for p, grad, version in before if p.grad is not grad or _version(grad) != version]
            if not reached:
                return
            contribution = Contribution(
                training.backward_at,
                training.steps,
                training.step_number(),
                self._fetch(backward.loss()),
                self._fetch(None if backward.scale is None else backward.scale.factor),
                is_used=self.is_next_used or not training.is_traced or loop.in_line_search(),
                is_seen=training.is_traced,
                reached=frozenset(map(id, reached)),
            )
            self.contributions.append(contribution)
            if training.is_traced:
                self._reached_lately = list(map(weakref.ref, reached))
            for parameter in reached:
                self._add(parameter, contribution)

    def before_clear(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            parameters = self.followed(self._training.of(owner))
        elif self._training.is_traced:
            parameters = list(owner.parameters())
        else:
            return  # the next pass will notice
        site = source.locate() if self._training.is_traced else None
        for parameter in parameters:
            self._clear(parameter, site)

    def step_began(self, step: loop.RunningStep) -> None:
        """A step may do anything with the gradients that it finds, as SAM's does before it runs its closure."""
        self._mark_used(self._training.of(step.optimizer))

    def _mark_used(self, known: KnownOptimizer) -> None:
        for contribution in self.pending(known):
            contribution.is_used = True

    def before_update(self, step: loop.RunningStep) -> None:
        known = self._training.of(step.optimizer)
        if step.in_backward:
            return
        with _torch.unseen():
            self._catch_up(parameters := self.followed(known))
            self._mark_used(known)  # its closure has run by now
            self._note_reuse(known, parameters, known.stepped_at)
            self._note_borrowing(known)
            is_empty = not step.skipped and not any(map(self._has_gradient, known.live_parameters()))
            self._versions_before_step = [(p, _torch.version(p)) for p in parameters] if is_empty else []

    def after_step(self, step: loop.RunningStep) -> None:
        known = self._training.of(step.optimizer)
        with _torch.unseen():
            before, self._versions_before_step = self._versions_before_step, []
            needs_none = known.kind.__module__.split(".")[0] != "torch"  # such as an optimizer that takes no gradient
            if before and not (needs_none and any(_torch.version(p) != version for p, version in before)):
                self.empty_steps[known] = self.empty_steps.get(known, 0) + 1
            for parameter in self.followed(known):
                self._apply(parameter, known, known.stepped_at)

    # Each gradient's life

    def _fetch(self, scalar: Tensor | None) -> Fetched | None:
        return None if scalar is None else self._training.meter.fetch(scalar)

    def _add(self, parameter: Tensor, contribution: Contribution) -> None:
        gradient = self._mark(parameter)
        if gradient is not None:
            gradient.fresh.append(contribution)
            gradient.was_read = False
            contribution.holders += 1

    def _mark(self, parameter: Tensor) -> GradientLife | None:
        grad = parameter.grad if parameter.is_leaf else None
        if grad is None:
            return None
        gradient = self._gradients.get(parameter)
        if gradient is None:
            self._gradients.set(parameter, gradient := GradientLife(weakref.ref(grad), 0))
        gradient.tensor, gradient.version = weakref.ref(grad), _torch.version(grad)
        if self._training.is_traced:
            self.parameter_of.set(grad, weakref.ref(parameter))
        return gradient

    def _clear(self, parameter: Tensor, site: Site | None) -> None:
        self._carried.pop(parameter)
        gradient = self._gradients.pop(parameter)
        for contribution in gradient.fresh if gradient is not None else ():
            contribution.holders -= 1
            contribution.cleared_at = site

    def _apply(self, parameter: Tensor, by: object, site: Site | None) -> None:
        self._carried.pop(parameter)
        gradient = self._gradients.get(parameter)
        if gradient is None or self._mark(parameter) is None:
            self._clear(parameter, None)
            return
        while gradient.fresh:
            contribution = gradient.fresh.pop()
            contribution.is_used, contribution.first_applied_by = True, contribution.first_applied_by or by
        gradient.applied_by, gradient.applied_at = by, site

    def _catch_up(self, parameters: Iterable[Tensor]) -> None:
        """Notice what the loop has done to gradients by hand."""
        for parameter in parameters:
            gradient = self._gradients.get(parameter)
            grad = parameter.grad if gradient is not None else None
            if gradient is None or (grad is not None and gradient.is_still(grad)):
                continue
            # A loop that changes an applied gradient, as by decaying it, knows that it is there.
            if grad is None or not gradient.fresh or (self._training.is_traced and _is_zero(grad)):
                self._clear(parameter, None)
            else:
                self._mark(parameter)

    def _note_carried(self, parameters: list[Tensor]) -> None:
        """Measure the applied gradients that a pass is about to add to: a write through `.data` leaves no mark."""
        for parameter in parameters:
            gradient = self._gradients.get(parameter)
            if gradient is None or gradient.applied_by is None or gradient.fresh:
                continue
            by = gradient.applied_by
            is_settled = by in self.reuses or (by in self._clears_unseen and not self._training.is_traced)
            norm = 0.0 if is_settled else _norm(parameter.grad)
            if norm:
                self._carried.set(parameter, norm)
            else:
                self._clears_unseen.add(by)
                self._clear(parameter, None)

    def _has_gradient(self, parameter: Tensor) -> bool:
        """Zeros that a clear left in place are no gradient. They are told only in a trace, which may wait for that."""
        grad = parameter.grad if parameter.is_leaf else None
        if grad is None:
            return False
        return not self._training.is_traced or self._gradients.get(parameter) is not None or not _is_zero(grad)

    def _note_borrowing(self, known: KnownOptimizer) -> None:
        """Beside a pass of its own, a step has one that was run for another optimizer, which has applied it."""
        pending = self.pending(known)
        own = [contribution for contribution in pending if contribution.first_applied_by is None]
        for contribution in pending if own else ():
            other = contribution.first_applied_by
            if isinstance(other, KnownOptimizer) and other.held.isdisjoint(known.held):
                if all(c.site != contribution.site and other.held.isdisjoint(c.reached) for c in own):
                    known_so_far = self.borrowings.get(known)
                    times = 1 if known_so_far is None else known_so_far.times + 1
                    step = self._training.step_number() if known_so_far is None else known_so_far.step
                    self.borrowings[known] = Borrowing(contribution.site, own[0].site, step, times)
                    return

    def _note_reuse(self, by: object, parameters: list[Tensor], site: Site | None) -> None:
        known = by if isinstance(by, KnownOptimizer) else None
        if by in self.reuses or (known is not None and not known.is_ours):
            return
        old = [(p, g) for p in parameters if (g := self._gradients.get(p)) is not None and _is_same(g.applied_by, by)]
        if known is not None and by not in self._clears_unseen and not any(gradient.fresh for _, gradient in old):
            self._note_carried([parameter for parameter, _ in old])  # it steps twice on one gradient
        carried = [(p, gradient, norm) for p, gradient in old if (norm := self._carried.get(p))]
        if carried:
            names = self._training.names_of(parameter for parameter, _, _ in carried)
            added_at = self._training.backward_at if any(gradient.fresh for _, gradient, _ in carried) else None
            norm = math.hypot(*(norm for _, _, norm in carried))
            self.reuses[by] = Reuse(names, norm, site, added_at, self._training.step_number(), known)


def _is_same(first: object, second: object) -> bool:
    """An optimizer that is made anew on the same line is the same one. Two others may share a gradient on purpose."""
    if isinstance(first, KnownOptimizer) and isinstance(second, KnownOptimizer) and first.made_at is not None:
        return first.made_at == second.made_at
    return first is second


def _version(grad: Tensor | None) -> int:
    return -1 if grad is None else _torch.version(grad)


def _norm(grad: Tensor | None) -> float:
    if grad is None or grad.is_meta:
        return 0.0
    return stats.of(grad.detach()).norm


def _is_zero(grad: Tensor) -> bool:
    return not grad.is_meta and _norm(grad) == 0
