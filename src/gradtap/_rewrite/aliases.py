"""Keeps the forward's result the same where a gate has put a copy in place of a tensor that is then written."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtap import _torch
from gradtap._calls import entries
from gradtap._calls.tracker import muted
from gradtap._errors import GradtapError


def copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same strides: other strides could make the call take other kernels, and round otherwise."""
    if tensor.is_contiguous() if _torch.is_ordinary(tensor) else True:
        return tensor.clone()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()


def pass_on(output: Tensor, shared: bool) -> Tensor:
    """What the exit gate returns for an output that does, or does not, share its memory with another tensor."""
    if not shared:
        return output.detach() if _torch.is_ordinary(output) else output.clone()
    # Compiled code can't be kept in step, but autograd refuses a write to a view that a Function made.
    return output.view_as(output) if _torch.is_symbolic(output) else copy_of(output)


def snapshot(value: Any) -> Any:
    """`value` with a copy of each tensor, still in the graph. A tensor with two names stays one."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()
        return copies[id(tensor)]

    return entries.replace(value, copy)


def shares_memory(tensor: Tensor, around: Sequence[Tensor]) -> bool:
    """`around` has `tensor` itself once too."""
    memory = _torch.memory(tensor)
    return sum(_torch.memory(other) == memory for other in around) > 1


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True
    gradtap_op = ("hook", "gate")

    @staticmethod
    def forward(message: str, tensor: Tensor, *anchors: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise GradtapError(ctx.message)


def refused(tensor: Tensor, message: str, anchors: Sequence[Tensor] = ()) -> Tensor:
    """The tensor's value; a backward through it, towards `anchors` or any leaf, raises."""
    return _Refusal.apply(message, tensor, *anchors, torch.zeros((), requires_grad=True))


class Copy:
    """An input, and the copy of it that the call was given."""

    __slots__ = ("_original_version", "_version", "original", "tensor")

    def __init__(self, original: Tensor, tensor: Tensor) -> None:
        self.original, self.tensor = original, tensor
        self._original_version, self._version = _torch.version(original), _torch.version(tensor)

    def write_back(self, gated: Tensor | None) -> None:
        """Do to the original what the call did to the copy. If the copy was returned, `gated` is that output."""
        if self.original.is_leaf and self.original.requires_grad and _torch.is_ordinary(self.original):
            function = _torch.function_of(self.tensor.grad_fn)
            with torch.set_grad_enabled(not hasattr(function, "gradtap_op")):  # raises as the call's write would have
                self.original.copy_(self.tensor)
        else:
            self.original.copy_(self.tensor if gated is None else gated)


def written(copies: Sequence[Copy], address: str) -> list[Copy]:
    """The copies that the call wrote to."""
    changed = [copy for copy in copies if _torch.version(copy.tensor) != copy._version]
    originals = [copy.original for copy in copies]
    if any(_torch.version(copy.original) != copy._original_version for copy in copies) or any(
        _overlaps(copy.original, originals) for copy in changed
    ):
        raise GradtapError(
            f"{address!r} can't be hooked: while it ran, one of its inputs was written in place through another "
            "tensor that shares its memory, and a hook gives the call a copy of each. Clone that input, or hook "
            "the module around this one."
        )
    for copy in copies:  # a write through `.data` or NumPy leaves no mark
        old, new = copy.original, copy.tensor
        if copy not in changed and _torch.is_ordinary(old) and 0 not in old.stride() and old.shape == new.shape:
            if not (old.is_cpu and torch.equal(old, new)):
                old.data.copy_(new.data)
    return changed


def _overlaps(tensor: Tensor, around: Sequence[Tensor]) -> bool:
    """Whether two of them have an entry in common; the halves of one buffer have none."""
    others = [other for other in around if other is not tensor and _torch.memory(other) == _torch.memory(tensor)]
    if not others or not _torch.is_ordinary(tensor) or any(other.dtype != tensor.dtype for other in others):
        return bool(others)
    marks = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool)
    marks.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)
    return any(marks.as_strided(other.shape, other.stride(), other.storage_offset()).any() for other in others)


def check_kept_outputs(
    node: Any, raw_outputs: Sequence[tuple[weakref.ref[Tensor], int] | None], sent: Sequence[Any], address: str
) -> None:
    """An output that the call also kept shares its memory with what the gate returned, but not its history."""
    for position, item in enumerate(raw_outputs):
        output = item and item[0]()
        if item is None or output is None or not _torch.is_ordinary(output) or _torch.version(output) == item[1]:
            continue
        producer, index = node.next_functions[position - len(raw_outputs)]
        if producer is not None:
            _refuse_other_shares(producer, index, sent[position], address)


def _refuse_other_shares(producer: Any, index: int, share: Tensor | None, address: str) -> None:
    def check(grads: Sequence[Tensor | None]) -> None:
        handle.remove()
        if (total := grads[index]) is not None and (share is None or total.data_ptr() != share.data_ptr()):
            raise GradtapError(
                f"{address!r} can't be hooked: it keeps its output, which is then both written in place and "
                "used through the kept reference. Keep a clone, or make the write out of place."
            )

    handle = producer.register_prehook(check)


@dataclass(eq=False, slots=True)
class _Link:
    """Two tensors that would be one memory without the hook."""

    source: Tensor
    copy: weakref.ref[Tensor]
    versions: tuple[int, int]
    address: str
    returned: bool


class _Links(TorchFunctionMode):
    """After each op, passes a write on from one end of a link to the other. It is on only while there are links."""

    def __init__(self) -> None:
        super().__init__()
        self.links: list[_Link] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not muted.depth and getattr(func, "__name__", "") != "__get__":
            self.sync()
        return result

    def sync(self) -> None:
        with muted:
            while any([self._sync(link) for link in self.links]):  # noqa: C419 (every link, in each round)
                pass
        self.links = [link for link in self.links if link.copy() is not None]

    def _sync(self, link: _Link) -> bool:
        copy = link.copy()
        if copy is None or link.versions == (_torch.version(link.source), _torch.version(copy)):
            return False
        if _torch.version(copy) != link.versions[1]:
            link.source.copy_(copy)
        elif link.returned and torch.is_grad_enabled():
            copy.copy_(refused(link.source, _WRITTEN_UNDER.format(link.address)))
        else:
            copy.copy_(link.source)
        link.versions = (_torch.version(link.source), _torch.version(copy))
        return True


_WRITTEN_UNDER = (
    "The hook on {!r} can't act: the call returned its input, or a view of it; that input was then written in "
    "place, and the returned tensor used afterwards. Make the write out of place, or hook another call."
)
_local = threading.local()


def link(outputs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Copy], address: str) -> None:
    """Keep each (raw, returned) pair in step, and the inputs that they are views of with their originals."""
    if not outputs:
        return
    mode = vars(_local).setdefault("links", _Links())
    memories = {_torch.memory(raw) for raw, _ in outputs}
    pairs = [(raw, returned, True) for raw, returned in outputs]
    pairs += [(copy.original, copy.tensor, False) for copy in inputs if _torch.memory(copy.tensor) in memories]
    for source, copy, returned in pairs:
        versions = (_torch.version(source), _torch.version(copy))
        mode.links.append(_Link(source, weakref.ref(copy), versions, address, returned))
    _torch.remove_mode(mode)
    _torch.push_mode_low(mode, lowest=False)


def unlink(result: Any = None) -> None:
    """At the end of an outermost forward: forget the links, unless its `result` still leads to one."""
    mode = vars(_local).get("links")
    if mode is None:
        return
    with muted:
        returned = {_torch.memory(tensor) for tensor in entries.tensors({"": result}).values()}
        if any((copy := link.copy()) is not None and _torch.memory(copy) in returned for link in mode.links):
            return
    mode.links.clear()
    if _torch.remove_mode(mode) is not None:
        del _local.links
