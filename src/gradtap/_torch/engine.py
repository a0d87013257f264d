"""The running pass, which a hook can ask for on any of the engine's threads."""

import contextlib
import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor

from gradtap._torch.distributed import shard_of
from gradtap._torch.internals import Args, Kwargs, graph_task, private
from gradtap._torch.scaling import LossScale, loss_scale
from gradtap._torch.tensors import is_functorch

# The engine hands this store, unlike Python's own, from the caller to a device's thread and into nested backwards.
_put_in_store = private("_C._stash_obj_in_tls")
_stashed = private("_C._get_obj_in_tls")
_is_stashed = private("_C._is_key_in_tls")
_unstash = getattr(torch._C, "_remove_obj_from_tls", lambda key: _stash(key, None))
_KEY = "gradtap.pass"


@functools.cache
def _store_takes_no_reference() -> bool:
    """That of PyTorch 2.9 takes none, and yet drops one when it lets go."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    _put_in_store("gradtap.probe", probe)
    takes_none = sys.getrefcount(probe) == before
    if hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._remove_obj_from_tls("gradtap.probe")
    return takes_none


def _stash(key: str, value: object) -> None:
    if _store_takes_no_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _put_in_store(key, value)


@dataclasses.dataclass(eq=False)
class RunningPass:
    """One outermost `backward` or `grad`."""

    roots: Sequence[object]  # tensors and gradient edges
    accumulates: bool  # `backward`, not `grad`
    creates_graph: bool
    is_batched: bool
    scale: LossScale | None
    frame: FrameType | None  # from which it was started, while it runs
    is_extra: bool = False  # gradtap's own, through a graph whose real pass is over
    run_nested: Callable[[Sequence[Tensor], Sequence[Tensor]], None] | None = None  # in place of a nested `backward`

    @staticmethod
    def of(frame: FrameType, args: Args, kwargs: Kwargs) -> "RunningPass":
        """From the engine's arguments."""
        roots, seeds, _, creates_graph = args[:4]
        is_batched = any(isinstance(seed, Tensor) and is_functorch(seed) for seed in seeds)
        accumulates = kwargs.get("accumulate_grad", True)
        return RunningPass(roots, accumulates, creates_graph, is_batched, loss_scale(roots), frame)

    def loss(self) -> Tensor | None:
        """The sum of the roots, with any loss scale, if each is one plain number. Call it inside `unseen`."""
        losses = [root for root in self.roots if isinstance(root, Tensor) and _is_plain_scalar(root)]
        if not losses or len(losses) != len(self.roots):
            return None
        return sum((loss.reshape(()) for loss in losses[1:]), losses[0])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _stash(_KEY, self)
        try:
            yield
        finally:
            _unstash(_KEY)
            self.frame = None


def is_refusal_after_fork(error: Exception) -> bool:
    """Where there is an accelerator, the engine has threads for it, and runs no backward at all in a forked child."""
    return isinstance(error, RuntimeError) and "fork-based multiprocessing" in str(error)


def running_pass() -> RunningPass | None:
    """The pass that this code runs in, also from inside a nested backward."""
    if graph_task() != -1 and _is_stashed(_KEY):
        return _stashed(_KEY)
    return None


def _is_plain_scalar(root: Tensor) -> bool:
    if root.numel() != 1 or root.is_complex() or root.is_meta:
        return False
    return shard_of(root) == "" and not is_functorch(root)
