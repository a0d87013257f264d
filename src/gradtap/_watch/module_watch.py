"""The pair of hooks on each watched module."""

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries
from gradtap._calls.feeds import Args, Attachment, Kwargs, counterpart
from gradtap._calls.session import muted
from gradtap._calls.stack import Ending, Running
from gradtap._watch import gates
from gradtap._watch.guard import KeptForward, on_gradient
from gradtap._watch.pending import Relu, Rows

if TYPE_CHECKING:
    from gradtap._watch.follower import Follower

_KEYS = itertools.count()
_REPLICAS = (
    "nn.DataParallel runs copies of the model on other threads, so its modules have no rows and its steps can't be "
    "replayed. The loss and the parameters' rows are whole. Use one device, or DistributedDataParallel."
)


@dataclass(eq=False, slots=True)
class WatchedCall(Running):
    watch: "ModuleWatch"
    is_quiet: bool = False  # an outermost forward, of whose inner calls nothing is needed
    forward: KeptForward | None = None
    is_gated: bool = False

    def finish(self, result: Any, ending: Ending) -> Any:
        return self.watch.finish(self, result)


class ModuleWatch(Attachment):
    def __init__(
        self, module: nn.Module, name: str, follower: "Follower", hook_key: int, *, selected: bool, root: bool
    ) -> None:
        self._follower = follower
        self.name, self.selected, self.root = name, selected, root
        self._was_outermost = False
        self._resumes: list[Callable[[], None]] = []
        gates.operator()
        super().__init__(module, hook_key=hook_key)
        self._key = next(_KEYS)
        with torch.inference_mode(False):
            self.handle = torch.tensor(self._key, device="cpu")
        gates.RECEIVERS[self._key] = functools.partial(follower.safely, self._receive, default=0)

    def rest(self, resting: bool) -> None:
        """Between sampled steps only the outermost modules need hooks."""
        if resting and not (self._resumes or self.root or self._was_outermost):
            self._resumes = self.suspend()
        while self._resumes and not resting:
            self._resumes.pop()()

    def remove(self) -> None:
        super().remove()
        gates.RECEIVERS.pop(self._key, None)

    def lift_modes(self) -> list[Callable[[], None]]:
        return self._follower.sampling.lift_modes()

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType) -> tuple[Args, Kwargs] | None:
        follower = self._follower
        outer = follower.running.innermost()
        if outer is not None and outer.is_quiet:
            return None
        follower.running.enter(call := WatchedCall(frame, self))
        if muted.depth or follower.is_paused() or _torch.in_transform():
            return None
        if module is not self.module():
            if _torch.is_replica(module):
                follower.leave_out(_REPLICAS, warns=True)
            return None
        if outer is None:
            follower.safely(self._enter_outermost, call, module, args, kwargs)
        return follower.safely(self._enter_measured, call, module, args, kwargs)

    def _enter_outermost(self, call: WatchedCall, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        follower, learning = self._follower, torch.is_grad_enabled()
        self._was_outermost = True
        if learning and _torch.graph_task() != -1:  # a checkpoint around the model recomputes it
            follower.in_backward()
        elif learning and not _torch.is_jit_tracing():
            call.forward = follower.begin_forward(self.name, module, args, kwargs)
        elif _torch.in_function_forward():
            follower.begin()
        call.is_quiet = follower.sampling.sampler is None and not (follower.gating and learning)

    def _enter_measured(
        self, call: WatchedCall, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        follower = self._follower
        if follower.sampling.sampler is not None and call.frame is not None:
            follower.sampling.sampler.capture.enter(module, args, kwargs, call.frame)
            follower.order.setdefault(self.name, len(follower.order))
        elif follower.gating and self.selected and torch.is_grad_enabled() and not _torch.may_be_recomputed():
            call.is_gated = True
            return self._enter_gates(args, kwargs, False)
        return None

    def leave(self, frame: FrameType, result: Any) -> Any:
        follower = self._follower
        if follower.sampling.sampler is not None:
            follower.sampling.sampler.capture.leave(frame, result)
        return follower.running.leave(frame, result)

    def finish(self, call: WatchedCall, result: Any) -> Any:
        if call.forward is None and not call.is_gated:
            return result
        return self._follower.safely(self._finish, call, result, default=result)

    def _finish(self, call: WatchedCall, result: Any) -> Any:
        if call.is_gated:
            result = self._leave_gates(result)
        if call.forward is not None:
            with _torch.unseen(grad=True):
                outputs = entries.entries({"output": result})
                call.forward.note_outputs(outputs)
                self._follower.model_ended = call.forward.ended
                for key, tensor in outputs.items():
                    on_gradient(tensor, functools.partial(self._follower.receive, call.forward, key))
        return result

    # Compiled code. Dynamo traces the first four.

    def enter_compiled(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        is_gated = torch.is_grad_enabled() and (self.selected or self.root)
        return self._enter_gates(args, kwargs, self.root) if is_gated else None

    def leave_compiled(self, module: nn.Module, result: Any) -> Any:
        is_gated = torch.is_grad_enabled() and (self.selected or self.root)
        return self._leave_gates(result) if is_gated else None

    def _enter_gates(self, args: Args, kwargs: Kwargs, keeps: bool) -> tuple[Args, Kwargs]:
        # A list or dict that the call may add to must stay the caller's own, so what is in one passes no gate.
        named = {key: t for key, t in self.signature.bind(args, kwargs).items() if isinstance(t, Tensor)}
        old = list(named.values())
        new = gates.enter(self.handle, list(named), old, gates.plain((args, kwargs)) if keeps else None)
        args = tuple([counterpart(arg, old, new) for arg in args])
        return args, {key: counterpart(arg, old, new) for key, arg in kwargs.items()}

    def _leave_gates(self, result: Any) -> Any:
        outputs = entries.entries({"output": result})
        old = list(outputs.values())
        new = gates.leave(self.handle, list(outputs), old)
        return entries.replace(result, lambda tensor: counterpart(tensor, old, new))

    def _receive(self, kind: str, text: str, tensors: list[Tensor], token: int) -> int:
        """What a gate's operator calls as the graph runs. For a forward that it keeps, it gives that one's number."""
        follower, module = self._follower, self.module()
        if follower.is_paused() or module is None or muted.depth:
            return 0
        follower.attachments.compiled = True
        if kind in ("forward", "activation") and _torch.graph_task() != -1:
            return 0  # a recomputation
        if kind == "forward":
            return self._keep(module, text, tensors) if follower.running.innermost() is None else 0
        if kind == "activation":
            follower.begin()
            rows = follower.unclaimed()
        elif (backward := follower.in_backward()) is not None:
            rows = backward.rows
        else:
            return 0
        forward = follower.compiled_forwards.get(token) if self.root and kind == "grad_output" else None
        if forward is not None:
            follower.receive(forward, json.loads(text)[0], tensors[0], is_lent=True)  # the graph reuses its buffers
        if follower.pending.sampled and self.selected:
            self._measure(rows, module, kind, json.loads(text), tensors[0])
        return 0

    def _measure(self, rows: Rows, module: nn.Module, kind: str, keys: list[str], tensor: Tensor) -> None:
        follower = self._follower
        if not rows.full:
            with _torch.unseen():
                reading = follower.meter.measure_real(tensor)
                if kind == "activation" and isinstance(module, nn.ReLU):
                    rows.relus += filter(None, [Relu.of(self.name, tensor, follower.meter, located=False)])
            follower.order.setdefault(self.name, len(follower.order))
            for key in keys:
                rows.add(self.name, kind, key, reading)

    def _keep(self, module: nn.Module, text: str, tensors: list[Tensor]) -> int:
        description, autocast = json.loads(text)
        try:
            args, kwargs = gates.rebuild(description, [tensor.detach() for tensor in tensors])
        except LookupError:
            args = kwargs = None
        forward: KeptForward = self._follower.begin_forward(self.name, module, args or (), kwargs or {})
        forward.compiled, forward.call = True, None if args is None else forward.call
        if forward.conditions is not None:
            forward.conditions.autocast = [(kind, getattr(torch, dtype), True) for kind, dtype in autocast]
        return self._follower.hold(forward)
