"""What is kept of every outermost forward, so that its step can be replayed. The graph holds it until a backward."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries
from gradtap._calls.feeds import Args, Kwargs
from gradtap._calls.state import Attributes, Conditions, Copies
from gradtap._capture.views import Window
from gradtap._measure import device
from gradtap._measure.meter import on_host
from gradtap._ops.signature import Signature
from gradtap._records import Site
from gradtap._watch.pending import Rows

_SMALL = 1 << 20  # bytes of grad_outputs, which stay on the host in any case


class Outline(NamedTuple):
    """What stays of a gradient that was let go."""

    row_norms: Tensor
    dtype: torch.dtype


@dataclasses.dataclass(eq=False)
class KeptForward:
    name: str
    module: nn.Module
    site: Site | None
    number: int  # among the watch's forwards
    call: tuple[Args, Kwargs] | None = None  # None where it was not or could not be kept
    conditions: Conditions | None = None
    attributes: Attributes | None = None
    default_device: torch.device | None = None
    size: int = 0  # bytes of its copies
    grad_outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    outlines: dict[str, Outline] = dataclasses.field(default_factory=dict)
    compiled: bool = False
    rows: Rows = dataclasses.field(default_factory=Rows)  # they count once a backward comes
    # Where it returns a loss beside other outputs: by key, the numbers of their nodes and edges.
    edges: dict[str, set[tuple[int, int]]] = dataclasses.field(default_factory=dict)
    ended: int = 0  # the next node's number then

    def keep(self, args: Args, kwargs: Kwargs) -> None:
        copies = Copies()  # the model, or a loader that reuses its buffers, may overwrite the arguments
        self.call = args, kwargs = entries.replace((args, dict(kwargs)), copies.of)
        self.conditions = Conditions(self.module, copies.values(), copy_large=False)
        self.attributes = Attributes(self.conditions.members, [*args, *kwargs.values()], deep=False, copies=True)
        self.default_device = _torch.default_device()
        self.size = self.conditions.size + sum(map(_bytes, copies.values()))

    def inputs(self) -> dict[str, Any]:
        if self.call is None:
            return {}
        return Signature.of(self.module.forward).bind(*self.call)

    def note_outputs(self, outputs: dict[str, Tensor]) -> None:
        self.ended = _torch.next_sequence_number()
        if len(outputs) > 1 and any(output.dim() == 0 and output.requires_grad for output in outputs.values()):
            for key, output in outputs.items():
                tensors = [tensor for tensor in (output, _torch.base(output)) if tensor is not None]
                self.edges[key] = {(_torch.sequence_number(t.grad_fn), t.output_nr) for t in tensors if t.grad_fn}

    def is_used_outside(self, key: str, roots: Sequence[object]) -> bool:
        """False for an output, such as the logits, whose gradient comes only from the model's own loss."""
        if key not in self.edges:
            return True
        edges = [(_torch.node_of(root), getattr(root, "output_nr", 0)) for root in roots]
        later = _torch.walk((node for node, _ in edges), lambda node: _torch.sequence_number(node) < self.ended)
        edges += [edge for node in later for edge in node.next_functions]
        return any(node and (_torch.sequence_number(node), index) in self.edges[key] for node, index in edges)

    def release_grad_outputs(self) -> None:
        """A loss's is one number, and stays."""
        is_small = sum(map(_bytes, self.grad_outputs.values())) <= _SMALL
        for key, grad in list(self.grad_outputs.items()):
            if grad.dim() and not (is_small and on_host(grad)):
                del self.grad_outputs[key]
                if _torch.is_ordinary(grad):
                    self.outlines[key] = Outline(row_norms(grad), grad.dtype)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def row_norms(tensor: Tensor) -> Tensor:
    """One for each index of the first axis."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dim() < 2:
        tensor = tensor.reshape(-1, 1)
    return torch.linalg.vector_norm(tensor, dim=list(range(1, tensor.dim())), dtype=device.working_dtype(tensor))


def on_gradient(tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
    """Hand over the gradient of a tensor that has a node. A tensor hook would show in traces as the user's."""
    if tensor.grad_fn is None:
        return
    _torch.free_gently(tensor.grad_fn)  # a cell may be called a great many times
    last_task = [-1]  # shared by the two hooks, so that only one of them hands over in a backward
    tensor.grad_fn.register_prehook(functools.partial(hand_over, receive, last_task, tensor.output_nr, None))
    base = _torch.base(tensor)
    if base is not None and base.grad_fn is not None and (window := Window.of(tensor, base)) and not window.overlaps:
        # If the view is written in place, its own node never runs.
        base.grad_fn.register_prehook(functools.partial(hand_over, receive, last_task, base.output_nr, window))


def hand_over(
    receive: Callable[[Tensor], None],
    last_task: list[int],
    index: int,
    window: Window | None,
    grads: Sequence[Tensor | None],
) -> None:
    grad, task = grads[index], _torch.graph_task()
    if grad is not None and last_task[0] != task and not _torch.is_functorch(grad):
        last_task[0] = task
        with _torch.unseen():
            if window is None:
                receive(grad.detach())
            else:  # the view's part of its base's gradient
                receive(window.into(window.blank(grad).copy_(grad)))


def is_plain(tensor: Tensor) -> bool:
    return _torch.is_ordinary(tensor) and tensor.dtype is not torch.complex128
