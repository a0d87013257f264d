"""Runs the functions that are hooked on one side of a call, in the order they were added."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradtap import _torch
from gradtap._calls import source
from gradtap._calls.session import muted
from gradtap._capture.recorder import Recorder
from gradtap._errors import warn
from gradtap._records import Replacement, Side, Site
from gradtap._rewrite import live
from gradtap._rewrite.live import Function, LiveCall, Scene


@dataclass(eq=False)
class Rewriter:
    """What one `hook` or `tap` asked for. The graph holds it, so it outlives `close()`."""

    functions: dict[Side, Function]
    save: bool = True
    site: Site | None = None
    count: int = 0
    gated: bool = False  # whether any call had a gradient on a hooked side
    graphless: set[str] = field(default_factory=set)  # calls meant to get a graph, with no output that can have one
    needs: set[str] = field(init=False)
    creates: bool = field(init=False)  # whether it may give a gradient to an input that had none

    def __post_init__(self) -> None:
        # A ready rule says what it reads; a user's function may read anything.
        self.needs = set()
        if self.save:
            for function in self.functions.values():
                self.needs.update(getattr(function, "forward_values", ("inputs", "outputs", "vjp")))
        self.creates = "grad_input" in self.functions and getattr(self.functions["grad_input"], "creates", True)


@dataclass(frozen=True, slots=True)
class Binding:
    """A rewriter on one call."""

    rewriter: Rewriter
    name: str
    index: int = 0
    runs: Counter[str] | None = None  # of this outermost forward, which is over by the time of the backward
    supplies: bool = False  # whether an output with no graph is given one

    @property
    def address(self) -> str:
        if self.runs and self.runs[self.name] > 1:
            return f"{self.name}#{self.index}"
        return self.name


def rewrite(side: Side, scene: Scene, bindings: Sequence[Binding], traces: Sequence[tuple[Recorder, int]]) -> None:
    """Update `scene.grads[side]`."""
    layout = scene.layouts[side]
    if not layout.groups:
        return
    is_extra = (running := _torch.running_pass()) is not None and running.is_extra
    for binding in bindings:
        function = binding.rewriter.functions.get(side)
        if function is None or (is_extra and not binding.rewriter.count):  # one that only looks sees the real pass
            continue
        with muted:
            call = LiveCall(scene, side, binding.name, binding.address, lend=not live.is_ready_rule(function))
            result = live.run(function, call, f"the {side} hook")
        if result is None:
            if call._edited_gradient():
                warn(f"{live.describe(function)} edited a gradient in place but returned None, which changes nothing.")
            continue
        before = scene.grads[side]
        changes = live.read_result(result, layout, functools.partial(_blame, side, function, call))
        changes = {key: new for key, new in changes.items() if new is not None or before[key] is not None}
        scene.grads[side] = layout.spread([changes.get(key, before[key]) for key in layout.firsts])
        if is_extra:
            continue
        binding.rewriter.count += len(changes)
        for recorder, traced in traces:
            for key, after in changes.items():
                _tell(recorder, traced, scene.target, binding, function, side, key, before[key], after)


def _blame(side: Side, function: Function, call: LiveCall) -> str:
    return f"The {side} hook {live.describe(function)} on {call.address!r} returned something that doesn't fit"


def _tell(
    recorder: Recorder,
    call: int,
    target: object,
    binding: Binding,
    function: Function,
    side: Side,
    key: str,
    before: Tensor | None,
    after: Tensor | None,
) -> None:
    if any(tensor is not None and _torch.is_functorch(tensor) for tensor in (before, after)):
        return
    if recorder.context.targets.get(call) is not target:  # a function's call, which the trace shows in its module's
        key = f"{binding.address}.{key}"
    site = binding.rewriter.site if live.is_ready_rule(function) else source.definition(function)
    change = Replacement(side, key, getattr(function, "__name__", None) or repr(function), site, None, None)
    recorder.note_replacement(call, change, before, after)
