"""Runs one node of the graph by hand. No hook on it or on its tensors fires, and no `.grad` is written."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradtap._torch.internals import GradFn
from gradtap._torch.nodes import function_of, leaf_of, saved_names

Gradients = Sequence[Tensor | None]
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


def _outputs(node: Any) -> Sequence[Any]:
    """Something with the shape and dtype of each tensor that the node's op made."""
    return node._input_metadata


def output_count(node: GradFn) -> int:
    return len(_outputs(node))


def output_shape(node: GradFn, index: int) -> torch.Size:
    return torch.Size(_outputs(node)[index].shape)


def output_dtypes(node: GradFn) -> list[torch.dtype]:
    return [output.dtype for output in _outputs(node)]


def call_node(node: Any, received: Gradients) -> Gradients:
    """One gradient for each of `next_functions`. Where the op broadcast or cast an operand, it is not yet `fitted`."""
    if function_of(node) is None:
        sent = node(*received)
        return sent if isinstance(sent, tuple) else (sent,)
    zipped = zip(received, _outputs(node), strict=True)
    full = [torch.zeros(like.shape, dtype=like.dtype, device=like.device) if g is None else g for g, like in zipped]
    sent = node.apply(*full)
    # A Function returns a gradient for each argument, but has an edge only for each tensor.
    by_argument = zip(sent if isinstance(sent, tuple) else (sent,), node.needs_input_grad, strict=False)
    wanted = (gradient for gradient, is_needed in by_argument if is_needed)
    return [None if parent is None else next(wanted) for parent, _ in node.next_functions]


def fitted(gradient: Tensor, node: GradFn, index: int) -> Tensor:
    """With the shape, dtype and device of the node's output, as the engine hands it on."""
    like = _outputs(node)[index]
    if gradient.layout is torch.strided and list(gradient.shape) != like.shape:
        gradient = gradient.sum_to_size(like.shape)
    if gradient.is_complex() and not like.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(like.device, like.dtype)


def saved_field(node: GradFn, name: str) -> Any:
    """What a built-in node keeps under the name that its derivative's formula uses."""
    return getattr(node, f"_saved_{name}")


def saves_tensors(node: GradFn) -> bool:
    """Whether it may be unable to run once the engine has run it."""
    is_generated = node.name().rstrip("0123456789").endswith("Backward")  # others don't tell what they save
    return leaf_of(node) is None and (bool(saved_names(node.__class__)) or not is_generated)


def release_saved(node: GradFn) -> None:
    """Free what the node saved, as the engine does after running it. What other hooks have packed stays."""
    for name in saved_names(type(node)) if leaf_of(node) is None else ():
        with contextlib.suppress(RuntimeError):  # it is freed or packed already, or was None
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple | list) else [saved]:
                each.register_hooks(_drop, _refuse)


def _drop(tensor: Tensor) -> None:
    return None


def _refuse(packed: None) -> NoReturn:
    raise RuntimeError(_FREED)
