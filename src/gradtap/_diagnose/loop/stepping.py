"""`untrained`: an optimizer that never steps, has nothing to apply, is made anew at each step, or has a rate of 0."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from gradtap._calls import loop
from gradtap._diagnose import wording
from gradtap._diagnose.evidence import Earlier
from gradtap._diagnose.loop.accounts import MOST_PASSES, Accounts, Contribution
from gradtap._diagnose.loop.training import KnownOptimizer, Training
from gradtap._records import FindingRecord, Severity
from gradtap._words import count, number

_A_FEW = 3  # repeats make a rule
LONG_ACCUMULATION = 500  # passes with no step, after which none is expected
_LONG_WAIT = 50  # steps of other optimizers
_AS_GOOD_AS_ZERO = 1e-6  # of the highest rate so far


def _all_of(known: KnownOptimizer, training: Training) -> str:
    return wording.parameters(training.names_of(known.live_parameters()))


def never_steps(training: Training, accounts: Accounts, earlier: Earlier) -> Iterator[FindingRecord]:
    if earlier.errors("nonfinite"):  # a loop may skip such steps by itself
        return
    stepped = frozenset().union(*(known.held for known in training.optimizers if known.steps))
    for known in training.optimizers:
        if known.steps or not known.is_ours:
            continue
        waiting = known.held - stepped
        fed = [contribution for contribution in accounts.contributions if not waiting.isdisjoint(contribution.reached)]
        severity = _how_sure(fed, known, training, accounts)
        if severity is None:
            continue
        stepped |= known.held  # one finding for optimizers that replace each other
        passes = "at least " * (len(fed) == MOST_PASSES) + count(len(fed), "backward pass")
        cause = f"This {known.name}'s step() is never called, though {passes} gave it gradients."
        places = [("the backward is at", fed[-1].site), ("the optimizer is made at", known.made_at)]
        mend = "Call optimizer.step() after the backward."
        if known.scheduler_steps > 1:
            cause += " Its scheduler's step() only changes the learning rate."
            places.insert(0, ("", known.scheduled_at[-1]))
            mend = "Call optimizer.step() before scheduler.step()."
        elif training.steps:
            places.reverse()
        affects = _all_of(known, training)
        yield wording.finding("untrained", severity, "", places, cause, affects=affects, mend=mend, step=fed[0].step)


def _how_sure(
    fed: list[Contribution], known: KnownOptimizer, training: Training, accounts: Accounts
) -> Severity | None:
    """An accumulation may be long, an update may be made by hand, and a GAN's generator may wait for its turn."""
    unused = [contribution for contribution in fed if not contribution.is_used]
    if sum(not contribution.holders for contribution in unused) >= _A_FEW and len(unused) > len(fed) / 2:
        return "error"
    if len(fed) < _A_FEW or known.held & accounts.ever_read:
        return None
    if training.has_ended and (training.from_start or not training.steps):
        return "error"
    has_waited = (len(fed) == MOST_PASSES and training.passes >= LONG_ACCUMULATION) or training.steps >= _LONG_WAIT
    return "warning" if has_waited and training.from_start else None


def nothing_to_apply(training: Training, accounts: Accounts, earlier: Earlier) -> Iterator[FindingRecord]:
    """Every step of an optimizer found no gradient."""
    for known in training.optimizers if not earlier.errors("cut", "raised") else ():
        if not known.steps or accounts.empty_steps.get(known, 0) < known.steps:
            continue
        if any(not known.held.isdisjoint(contribution.reached) for contribution in accounts.contributions):
            continue  # they were cleared
        unheld = [parameter for parameter in accounts.reached_lately() if not training.is_held(parameter)]
        # A step that comes first of all is an old way to silence a scheduler's warning.
        is_rule = known.steps >= _A_FEW or (training.has_ended or not training.from_start)
        if is_rule and (known.is_ours or (unheld and not any(other.is_ours for other in training.optimizers))):
            yield _why_nothing(known, unheld, training)
            return


def _why_nothing(known: KnownOptimizer, unheld: list[Tensor], training: Training) -> FindingRecord:
    made, stepped = ("the optimizer is made at", known.made_at), ("it steps at", known.stepped_at)
    places, affects = [made, stepped], _all_of(known, training)
    steps = "its step" if known.steps == 1 else f"any of its {known.steps:,} steps"
    cause = f"No parameter of {known.name} had a gradient at {steps}: "
    if not any(parameter.requires_grad for parameter in known.live_parameters()):
        cause += "they are all frozen."
        mend = "Call requires_grad_(True) on those that should learn."
    elif training.backward_at is None and training.passes:
        cause += "autograd.grad returns gradients, and does not put them in .grad."
        places, mend = [stepped, made], "Call loss.backward(), or assign each gradient to its parameter's .grad."
    elif training.backward_at is None:
        cause += "backward() is never called."
        places, mend = [stepped, made], "Call loss.backward() between the forward and the step."
    elif unheld:
        cause += "it holds other weights than those that the loss is computed from."
        places.append(("the weights that get gradients are made at", training.made_at(unheld[0])))
        affects = wording.parameters(training.names_of(unheld))
        mend = "Make the optimizer from the model that you train, after the last line that replaces or copies it."
    else:
        cause += "no backward reaches them."
        places.append(("the backward is at", training.backward_at))
        mend = "Check that the loss is computed from these weights, and that the backward comes before the step."
    return wording.finding("untrained", "error", "", places, cause, affects=affects, mend=mend)


def made_anew(training: Training) -> Iterator[FindingRecord]:
    alike: dict[object, list[KnownOptimizer]] = defaultdict(list)
    for known in training.optimizers:
        if known.is_ours and known.has_state and known.made is not None:
            alike[known.made_at, known.held, known.first_birth].append(known)
    for group in alike.values():
        last = group[-1]
        if len(group) < _A_FEW or not last.live_parameters():
            continue
        most = max(known.steps for known in group)
        lost = "so it starts with no momentum or moments each time"
        if most == 1:
            severity: Severity = "error"
            cause = f"{last.name} is made anew for every step ({len(group):,} times so far), {lost}."
        else:
            severity, cause = "note", f"{last.name} is made anew after {count(most, 'step')}, again and again, {lost}."
        places = [("", last.made_at), ("it steps at", last.stepped_at)]
        mend = "Make it once, before the loop. To change the rate, set group['lr'] in its param_groups."
        yield wording.finding("untrained", severity, "", places, cause, affects=_all_of(last, training), mend=mend)


@dataclass
class _Rate:
    highest: float = 0.0
    latest: float = 0.0
    steps_at_zero: int = 0  # in a row, up to now
    zero_since: int | None = None


class Rates(loop.LoopListener):
    """Each optimizer's highest rate among its groups. A group that is held at 0 beside others is frozen on purpose."""

    needs = (Training,)

    def __init__(self, training: Training) -> None:
        self._training = training
        self._rates: weakref.WeakKeyDictionary[KnownOptimizer, _Rate] = weakref.WeakKeyDictionary()

    def of(self, known: KnownOptimizer) -> float | None:
        return self._rates[known].latest if known in self._rates else None

    def before_update(self, step: loop.RunningStep) -> None:
        rates = [group.get("lr", "none") for group in step.optimizer.param_groups]
        if not all(isinstance(rate, int | float) or (isinstance(rate, Tensor) and rate.is_cpu) for rate in rates):
            return
        rate = self._rates.setdefault(self._training.of(step.optimizer), _Rate())
        rate.latest = max(map(float, rates), default=0.0)
        rate.highest = max(rate.highest, rate.latest)
        if rate.latest > _AS_GOOD_AS_ZERO * rate.highest:
            rate.steps_at_zero = 0
            return
        if not rate.steps_at_zero:
            rate.zero_since = self._training.step_number()
        rate.steps_at_zero += 1

    def findings(self) -> Iterator[FindingRecord]:
        for known in self._training.optimizers:
            rate = self._rates.get(known)
            if rate is not None and known.is_ours and rate.steps_at_zero:
                found = self._fallen(known, rate) if rate.highest else self._never_above_zero(known, rate)
                yield from filter(None, [found])

    def _fallen(self, known: KnownOptimizer, rate: _Rate) -> FindingRecord | None:
        """A schedule may end at 0, or touch it before a restart."""
        if rate.steps_at_zero < max(5, known.steps / 5):
            return None
        cause = (
            f"The learning rate has fallen from {number(rate.highest)} to {number(rate.latest)}, and the last "
            f"{rate.steps_at_zero:,} of {known.steps:,} steps changed next to nothing."
        )
        mend = "Check the schedule's length, and whether it should step once an epoch and not once a batch."
        return self._finding(known, rate, "error", cause, mend)

    def _never_above_zero(self, known: KnownOptimizer, rate: _Rate) -> FindingRecord | None:
        cause = f"The learning rate was 0 in {count(known.steps, 'step')} of {known.steps:,}, so nothing changed."
        # A warm-up starts at 0, and may be stepped once an epoch.
        could_be_warm_up = bool(known.scheduler_steps) or known.made is None
        if not could_be_warm_up and known.steps >= _A_FEW:
            return self._finding(known, rate, "error", cause, "Give the optimizer a rate above 0.")
        if known.scheduler_steps > _A_FEW and known.steps >= 5:
            mend = "Check the schedule: its factor is 0 at every step, as with an integer division."
            return self._finding(known, rate, "error", cause, mend)
        if known.steps >= _A_FEW and (self._training.has_ended or known.steps >= _LONG_WAIT):
            severity: Severity = "error" if self._training.has_ended else "warning"
            return self._finding(known, rate, severity, cause, "Call scheduler.step(), so that the warm-up begins.")
        return None

    def _finding(self, known: KnownOptimizer, rate: _Rate, severity: Severity, cause: str, mend: str) -> FindingRecord:
        labels = ("the scheduler is made at", "the scheduler steps at")
        places = [*zip(labels, known.scheduled_at, strict=False)][::-1]
        places += [("the optimizer is made at", known.made_at), ("it steps at", known.stepped_at)]
        affects = _all_of(known, self._training)
        return wording.finding(
            "untrained", severity, "", places, cause, affects=affects, mend=mend, step=rate.zero_since
        )
