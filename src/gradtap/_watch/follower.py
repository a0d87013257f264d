"""Follows forwards and backward passes, and gathers them for the step that they belong to."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtap import _torch
from gradtap._calls import entries, loop, source
from gradtap._calls.feeds import Args, Kwargs
from gradtap._calls.names import Model, Names
from gradtap._calls.selectors import Selector, Where
from gradtap._calls.stack import CallStack, ThreadCallStack
from gradtap._errors import GradtapError, warn
from gradtap._measure.meter import Meter, on_host
from gradtap._ops.signature import Signature
from gradtap._split.splitter import SplitOptions
from gradtap._split.sums import SplitPass
from gradtap._watch import targets
from gradtap._watch.alarms import NonFiniteStep
from gradtap._watch.attachments import Attachments
from gradtap._watch.guard import KeptForward, hand_over, on_gradient
from gradtap._watch.module_watch import WatchedCall
from gradtap._watch.parts import StepParts
from gradtap._watch.pending import Pending, Rows, WatchedPass
from gradtap._watch.sampler import Sampler
from gradtap._watch.sampling import Sampling
from gradtap._watch.weights import Gradients

_MOST_HELD = 64  # compiled forwards that wait for theirs
_MOST_IN_FULL = 8  # passes of a step, from the one that is expected to be its last, that are measured in full
_FEW_FORWARDS = 8  # in a pass, for each of which the graph behind it may be searched
_CAPTURED = "A CUDA graph is being captured. The steps that it replays run no Python, so the watch does not see them."


class Follower(loop.LoopListener, abc.ABC):
    """A subclass says which steps are sampled, and where each ends."""

    def __init__(self, model: Model, where: Where, *, keeps: bool, split: SplitOptions | None) -> None:
        """It `keeps` what a replay needs."""
        self.names = Names(model)
        self.selector = Selector(where, self.names)
        self.meter = Meter(picks_entries=True)
        self.running: CallStack[WatchedCall] = ThreadCallStack(WatchedCall.finish)
        self.pending = Pending(sampled=False)
        self.rounds = 0  # how many have begun
        self.attachments = Attachments(self)
        self.sampling = Sampling(lambda: Sampler(self.names, self.selector, self.meter, self.fail, split))
        self.order: dict[str, int] = {}  # of the modules, as they first ran
        self.paused = False
        self.gating = False  # whether the eager parts of a compiled model must pass gates in this step
        self.compiled_forwards: dict[int, KeptForward] = {}
        self.restless = False  # whether a backward came with no forward, as from an inner module whose hooks rested
        self.failed = False
        self.notices_clears = True  # not under DeepSpeed, which moves gradients away between micro-batches
        self.model_ended = 0  # the number of the first node after the last forward
        self._keeps, self._split = keeps, split
        self._targets: list[targets.Target] = []  # of the running pass
        self._cleared: set[int] = set()  # ids of parameters whose `zero_grad` has run since the last pass
        self._micro_batches = 1  # the fewest that a step has had
        self._has_stepped = self._has_refused_split = False
        self._left_out: dict[str, bool] = {}  # by sentence: whether it is on record
        self._numbers = itertools.count(1)
        self._passes: dict[_torch.RunningPass, WatchedPass | None] = {}  # None until one reaches the model
        self._latest: KeptForward | None = None
        self._loose_rows = Rows()
        self._settings = contextlib.ExitStack()

    def attach(self) -> None:
        self._settings.enter_context(_torch.room_for_hooks)
        self._settings.enter_context(_torch.visible_backward)
        self._settings.enter_context(loop.listening(self))
        _torch.never_compile_alone(Follower.safely, Follower.receive, Follower.accumulated, hand_over)
        self.attachments.attach()

    def detach(self) -> None:
        self.paused = True
        self.running.innermost()
        self.attachments.detach()
        self._settings.close()
        self.sampling.close()
        self.pending, self.compiled_forwards = Pending(sampled=False), {}

    def safely(self, job: Callable[..., Any], *args: object, default: object = None) -> Any:
        """A failure of the watch's own must not stop the training."""
        try:
            return job(*args)
        except NonFiniteStep:
            raise
        except Exception as error:
            self.fail(error)
            return default

    def fail(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            what = str(error) if isinstance(error, GradtapError) else f"{type(error).__name__}: {error}"
            warn(f"gradtap.watch failed, so its records may have gaps. Training goes on. {what}")

    def leave_out(self, why: str, *, warns: bool = False) -> None:
        """Have the run's report say, once, what it lacks."""
        if why not in self._left_out:
            self._left_out[why] = False
            if warns:
                warn(f"gradtap.watch: {why}")

    def refuse_split(self, why: str) -> None:
        """Only the first reason is given."""
        if self._split is not None and not self._has_refused_split:
            self._has_refused_split = True
            self.leave_out(f"A step could not be split by {self._split.by}: {why}.", warns=True)

    def take_left_out(self) -> list[str]:
        new = [why for why, is_on_record in self._left_out.items() if not is_on_record]
        self._left_out.update(dict.fromkeys(new, True))
        return new

    def is_paused(self) -> bool:
        if not self.paused and _torch.is_capturing():
            self.leave_out(_CAPTURED, warns=True)
            return True
        return self.paused or loop.in_line_search()

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        was, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = was

    # What a subclass decides

    @abc.abstractmethod
    def next_pending(self) -> Pending:
        """A round begins: the work from one step to the next."""

    @abc.abstractmethod
    def usual_norm(self) -> float:
        """Of a step's gradient."""

    @abc.abstractmethod
    def may_be_a_step(self) -> bool:
        """Whether each pass may turn out to be a step of its own."""

    @abc.abstractmethod
    def discarded(self, passes: Pending) -> None:
        """Their gradients were cleared with no step."""

    @abc.abstractmethod
    def pass_recorded(self, backward: WatchedPass) -> None:
        """It is the last of the pending passes."""

    # Forwards

    def begin(self) -> None:
        """Something is computed for the next step."""
        if self.rounds and not self.pending.stepped:
            return
        if self.pending.accumulated and any(self.pending.stepped):
            fewest = self._micro_batches if self._has_stepped else self.pending.accumulated
            self._micro_batches, self._has_stepped = min(fewest, self.pending.accumulated), True
        self.rounds += 1
        self.pending.end()
        self.pending = self.next_pending()
        sampled = self.pending.sampled
        if sampled:
            self.attachments.look_again()
            self.attachments.look_for_compiled()
        compiled = self.attachments.compiled
        self.gating = sampled and compiled
        if self.gating and self._split is not None:
            self.refuse_split("its forward is compiled, which hides its ops. Split a step under gradtap.trace")
        self.attachments.rest(self.rounds > 1 and not (sampled or compiled or self.restless))
        if not sampled or compiled:
            self.sampling.stop()
        elif _torch.graph_task() == -1:  # a mode that is entered inside a backward doesn't last
            self.sampling.start()

    def end_round(self) -> None:
        """What was computed so far belongs to no step."""
        self.pending.stepped.append(None)

    def begin_forward(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> KeptForward:
        self.begin()
        self.sampling.renew_if_full()
        forward = KeptForward(name, module, source.locate(), next(self._numbers))
        with _torch.unseen():
            self._make_room()
            if self._keeps:
                forward.keep(args, kwargs)
            if self.pending.sampled:
                for key, tensor in entries.entries(Signature.of(module.forward).bind(args, kwargs)).items():
                    forward.rows.add(name, "input", key, self.meter.measure_real(tensor))
        self._latest = forward if self.pending.sampled and self.attachments.compiled else None
        return forward

    def _make_room(self) -> None:
        if self.pending.passes:
            self.pending.make_room(usual_norm=self.usual_norm(), is_known=self.meter.is_free())

    def unclaimed(self) -> Rows:
        """Where gates put activations until a backward shows that their forward was not an evaluation."""
        return self._loose_rows if self._latest is None else self._latest.rows

    def hold(self, forward: KeptForward) -> int:
        """A compiled graph can hold only a number for it."""
        self.compiled_forwards[forward.number] = forward
        for number in list(self.compiled_forwards)[:-_MOST_HELD]:
            del self.compiled_forwards[number]
        return forward.number

    def tap(self, tensor: Tensor, name: Callable[[], str]) -> None:
        if self.is_paused() or not torch.is_grad_enabled() or _torch.in_transform():
            return
        if _torch.graph_task() == -1:
            self.begin()
        if self.sampling.sampler is not None:
            self.sampling.sampler.capture.tap(tensor, name())
        gated_name = name() if self.gating else None

        def receive(grad: Tensor) -> None:
            backward = self.in_backward()
            if backward is not None and gated_name is not None:
                backward.rows.add(gated_name, "tap", "output", self.meter.measure_real(grad))

        if gated_name is not None or self.running.innermost() is None:
            with _torch.unseen(grad=True):
                on_gradient(tensor, lambda grad: self.safely(receive, grad))

    # Backward passes

    def before_clear(self, owner: Optimizer | nn.Module) -> None:
        if self.pending.passes and not (self.pending.stepped or self.paused):
            cleared = list(owner.parameters() if isinstance(owner, nn.Module) else _torch.parameters_of(owner))
            self._cleared.update(map(id, cleared))
            self.pending.parts.sums.forget(cleared)

    def second_loop_began(self) -> None:
        self.paused = self.failed = True
        warn("gradtap.watch has stopped, since two threads ran backward passes. Open a watch for each model.")

    def before_pass(self, backward: _torch.RunningPass) -> None:
        if not self.is_paused():
            self._passes[backward] = None
            if self._keeps:
                with _torch.unseen():
                    self._targets = self.safely(targets.of_loss, backward.roots, self.model_ended, default=[])

    def in_backward(self) -> WatchedPass | None:
        """The running pass, which has now reached the model."""
        running = _torch.running_pass()
        if running is None or self.paused or running not in self._passes:
            return None
        if self._passes[running] is None:
            with _torch.unseen():
                self._passes[running] = self._start_pass(running)
        return self._passes[running]

    def accumulated(self, parameter: Tensor) -> None:
        running = _torch.running_pass()
        backward = (running and self._passes.get(running)) or self.safely(self.in_backward)
        if backward is not None:
            backward.touched.add(id(parameter))

    def receive(self, forward: KeptForward, key: str, grad: Tensor, *, is_lent: bool = False) -> None:
        backward = self.safely(self.in_backward)
        if backward is None:
            return
        backward.forward_rows.append(forward.rows)
        if backward.accumulates and forward not in backward.forwards:
            backward.forwards.append(forward)
        if backward.accumulates and self._keeps and (running := _torch.running_pass()) is not None:
            is_one_of_many = len(backward.forwards) > _FEW_FORWARDS
            if not grad.dim() or is_one_of_many or self.safely(forward.is_used_outside, key, running.roots):
                forward.grad_outputs[key] = grad.clone() if is_lent else grad
                forward.outlines.pop(key, None)

    def _start_pass(self, running: _torch.RunningPass) -> WatchedPass:
        self.begin()
        self._make_room()
        backward = WatchedPass(source.locate(start=running.frame), running.accumulates, targets=self._targets)
        cleared, self._cleared = self._cleared, set()
        earlier = self.pending.gradients() if self.notices_clears else None
        if earlier is not None and (doubtful := earlier.written_since(cleared)) is not None:
            norms = self.meter.norms(doubtful)
            if not all(map(on_host, doubtful)):
                backward.start_norms = norms
            elif not norms.values.any():
                self.discarded(self.pending.discard())
        backward.earlier = self.pending.gradients()
        if running.accumulates or not running.creates_graph:
            backward.forward_rows.append(self._loose_rows)
            self._loose_rows, self._latest = Rows(), None
        if running.scale is not None:
            backward.scale = self.meter.fetch(running.scale.factor)
        if (loss := running.loss()) is not None:
            backward.loss = self.meter.fetch(loss)
        return backward

    def after_pass(self, backward: _torch.RunningPass, error: BaseException | None) -> None:
        watched, self._targets = self._passes.pop(backward, None), []
        self.safely(self._end_pass, watched if error is None and not self.paused else None)

    def _end_pass(self, backward: WatchedPass | None) -> None:
        split = None
        if self.sampling.sampler is not None:
            self.sampling.sampler.hand_rows_to(backward)
            split = self.sampling.sampler.take_split()
        if backward is None:
            return
        if backward.accumulates:  # now, since the loop may clip before it steps
            is_last = 0 <= self.pending.accumulated + 1 - self._micro_batches < _MOST_IN_FULL or self.may_be_a_step()
            backward.gradients = self.measure_gradients(in_full=self.pending.sampled and is_last)
            self.restless = self.restless or not backward.forwards
        for forward in backward.forwards:
            self.compiled_forwards.pop(forward.number, None)
        self.pending.add(backward)
        if split is not None and self.pending.sampled:
            self._add_split(split, backward)
        self.pass_recorded(backward)

    def _add_split(self, split: SplitPass, backward: WatchedPass) -> None:
        self.collect()  # which shows whether the loop had cleared the earlier passes' gradients by hand
        if split.record.by == "samples" and not split.record.refusal:
            backward.split = split.record
        with _torch.unseen():
            if self.may_be_a_step():
                alone = StepParts()
                alone.add(replace(split, gradients=dict(split.gradients)), backward)
                backward.alone = alone.summary(None)
            self.pending.parts.add(split, backward)

    def measure_gradients(self, *, in_full: bool) -> Gradients:
        with _torch.unseen():
            held = self.attachments.weights().with_gradients()
            return Gradients.of(held, self.meter, in_full=in_full, peaks=self.pending.sampled and not in_full)

    def collect(self) -> None:
        """Bring all numbers to the host."""
        with _torch.unseen():
            self.meter.collect()
        if (zeroed := self.pending.discard_zeroed()) is not None:
            self.discarded(zeroed)

    def find_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.names.parameters().items() if parameter.is_leaf}
