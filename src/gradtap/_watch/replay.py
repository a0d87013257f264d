"""Runs a kept forward and its backward again under a full trace, where that can't affect a healthy run."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from gradtap import _torch
from gradtap._calls import entries, loop, names, state
from gradtap._capture import recorder
from gradtap._measure import stats
from gradtap._records import SplitRecord
from gradtap._split.splitter import SplitOptions, Splitter
from gradtap._trace import Trace, trace
from gradtap._watch import child
from gradtap._watch.guard import KeptForward, Outline, row_norms

T = TypeVar("T")
ReplayMode = Literal["safe", "always", "never"]
_LONGEST_MESSAGE = 200  # characters of an error that a finding quotes
_MOST_SAMPLES = 64  # where each needs a backward of its own
_NO_FORWARD = (
    "none of its forward was kept: it went through no call of the model, as for a regulariser or a compiled function, "
    "or was one of very many micro-batches"
)
_UNSAFE = "here that could change a healthy run, and replay='always' accepts that risk"


class CannotReplay(Exception):
    pass


class _NoAutogradInChild(Exception):
    """The engine refuses to run after a fork if it has threads for devices."""


@dataclass
class Replay:
    forward: KeptForward
    trace: Trace
    finite_outputs: bool = True
    finite_seeds: bool = True
    activations: dict[str, float] = field(default_factory=dict)  # by module, in order of exit: the typical entry

    @property
    def split(self) -> SplitRecord | None:
        return self.trace._record.passes[0].split


def is_finite(tensor: Tensor) -> bool:
    with _torch.unseen():
        return not stats.of(tensor.detach()).nonfinite


class Replayer:
    def __init__(self, mode: ReplayMode, batch_dim: int) -> None:
        self.mode = mode
        self.split = SplitOptions("samples", batch_dim, takes_seeds=True, most_passes=_MOST_SAMPLES)
        self._forks = child.can_fork()

    def study(self, forwards: list[KeptForward], scale: float, read: Callable[[list[Replay]], T], *, lost: bool) -> T:
        """Replay the forwards and `read` the results. `lost` if the run can't go on unharmed anyway."""
        if self.mode == "never":
            raise CannotReplay("the watch has replay='never'")
        if not forwards:
            raise CannotReplay(_NO_FORWARD)
        forwards = sorted(forwards, key=lambda forward: forward.number)
        for forward in forwards:
            _check(forward)

        @_torch.uncompiled
        def job(*, copies: bool) -> T:
            with _alone():
                return read([_replay(forward, scale, self.split, copies=copies) for forward in forwards])

        if self._forks and all(map(_is_on_host, forwards)):
            try:
                return child.in_child(lambda: job(copies=False))
            except child.ChildFailed as error:
                raise CannotReplay(str(error)) from None
            except _NoAutogradInChild:
                self._forks = False
        if not (lost or self.mode == "always"):
            raise CannotReplay(_UNSAFE)
        return job(copies=not lost)


def _check(forward: KeptForward) -> None:
    parameters = list(forward.module.parameters())
    is_sharded = any(_torch.is_dtensor(p) or _torch.is_flattened(p) or _torch.is_partitioned(p) for p in parameters)
    if is_sharded or any(map(_torch.is_fsdp, forward.module.modules())):
        raise CannotReplay("its parameters are sharded, and gathering them on one rank alone would hang the job")
    if forward.call is None:
        raise CannotReplay("compiled code was given an argument that is not a tensor, a number or a container of them")


def _is_on_host(forward: KeptForward) -> bool:
    module, given = forward.module, entries.tensors({"": (forward.call, forward.grad_outputs)}).values()
    return all(tensor.is_cpu for tensor in (*given, *module.parameters(), *module.buffers()))


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Out of sight of open traces. It stays on the caller's thread, which may hold locks that the forward takes."""
    with contextlib.ExitStack() as stack:
        for context in [open.context for open in recorder.OPEN if open.context.active]:
            stack.callback(state.put([(vars(context), "active", False)]))
        stack.enter_context(loop.silenced())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the forward gave them the first time
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _replay(forward: KeptForward, scale: float, split: SplitOptions, *, copies: bool) -> Replay:
    guard = _torch.NoCollectives() if _torch.is_distributed() else contextlib.nullcontext()
    try:
        with _as_before(forward, copies=copies), guard:
            return _execute_replay(forward, scale, split)
    except _torch.Collective as error:
        raise CannotReplay(str(error)) from None
    except Exception as error:
        if _torch.is_refusal_after_fork(error):
            raise _NoAutogradInChild from None
        raise CannotReplay(f"it raised {type(error).__name__}: {str(error).strip()[:_LONGEST_MESSAGE]}") from None


@contextlib.contextmanager
def _as_before(forward: KeptForward, *, copies: bool) -> Iterator[None]:
    """The model as before the forward, with stand-ins for its trained weights, so that no hook of theirs fires.

    With `copies`, a write to those or to a buffer doesn't last. Frozen weights are never copied.
    """
    assert forward.attributes is not None
    assert forward.conditions is not None
    parameters = list(forward.module.parameters())
    stand_ins = {
        id(param): nn.Parameter(param.detach().clone() if copies else param.detach())
        for param in parameters
        if type(param) is nn.Parameter and param.requires_grad
    }
    without_gradients = state.NoGradients(parameters)  # the forward may reach one by a reference of its own
    with (
        state.again(without_gradients, forward.attributes, state.StandIns(forward.module, stand_ins)),
        forward.conditions.lent(copies=copies),
        forward.default_device or contextlib.nullcontext(),
    ):
        yield


def _execute_replay(forward: KeptForward, scale: float, split: SplitOptions) -> Replay:
    assert forward.conditions is not None
    copies = {id(tensor): tensor.clone() for tensor in entries.tensors({"": forward.call}).values()}
    args, kwargs = entries.replace(forward.call, lambda tensor: copies[id(tensor)])
    called = {id(module): name for name, module in reversed(list(names.walk(forward.module, forward.name)))}
    result = Replay(forward, trace({forward.name: forward.module}, keep="stats"))
    assert result.trace._open is not None
    if not forward.outlines:  # stand-ins would give shares of their own
        Splitter(result.trace._open.recorder.context, split)

    def measure(module: nn.Module, _: object, output: object) -> None:
        with _torch.unseen():
            sizes = [stats.of(t.detach()).rms for t in entries.entries({"": output}).values()]
        if sizes and id(module) in called:
            result.activations.setdefault(called[id(module)], sizes[0])

    try:
        with register_module_forward_hook(measure):
            outputs = entries.entries({"output": forward.module(*args, **kwargs)})
        roots, seeds = _seeds(result, outputs, scale)
        with contextlib.ExitStack() as stack:
            for kind, _, _ in forward.conditions.autocast:
                stack.enter_context(torch.autocast(kind, enabled=False))
            torch.autograd.backward(roots, seeds)
    finally:
        result.trace._close(failed=True)
    return result


def _stand_in(outline: Outline, output: Tensor) -> Tensor:
    """For a gradient that was let go: random numbers with its norm in each row. A NaN's birth seldom needs more."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(output.shape, generator=generator, device="cpu").to(output.device)
    return noise.mul_((outline.row_norms / row_norms(noise)).view(-1, *[1] * (output.dim() - 1)))


def _seeds(result: Replay, outputs: dict[str, Tensor], scale: float) -> tuple[list[Tensor], list[Tensor]]:
    with _torch.unseen():
        grads = {key: _stand_in(outline, outputs[key]) for key, outline in result.forward.outlines.items()}
    kept = {id(outputs[key]): (outputs[key], grad) for key, grad in (grads | result.forward.grad_outputs).items()}
    inner = _feeding_others([output for output, _ in kept.values()])
    roots, seeds = [], []
    for output, grad in kept.values():
        with _torch.unseen():
            seed, finite = (grad / scale).to(output.dtype), is_finite(grad)
        if id(output) in inner:  # such as logits returned with their loss, whose kept gradient has the loss's share
            if finite:
                output.register_hook(lambda share, total=seed: total if is_finite(share) else share)
            continue
        spoiled = not is_finite(output)
        if not finite:
            result.finite_seeds = False
        if spoiled and not finite:
            result.finite_outputs = False
            # Use a stand-in loss that the bad entries spoil, so that the trace follows them back to their origin.
            output, seed = (output * output).abs().sum(), torch.ones((), device=output.device)
        elif not finite:
            seed = seed.nan_to_num(0, 0, 0)
        roots.append(output)
        seeds.append(seed)
    return roots, seeds


def _feeding_others(outputs: list[Tensor]) -> set[int]:
    """The ids of the outputs from which another is computed."""
    if len(outputs) <= 1:
        return set()
    nodes = _torch.walk(output.grad_fn for output in outputs)
    edges = {edge for node in nodes for edge in node.next_functions}
    return {id(output) for output in outputs if (output.grad_fn, output.output_nr) in edges}
