"""The nodes of the autograd graph."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from gradtap._torch.internals import GradFn, private

READS_RAW = hasattr(private("_C._autograd.SavedTensor"), "data")
_PythonNode = private("autograd.function.BackwardCFunction")
_AccumulateGrad = private("_C._functions.AccumulateGrad")
_PARENTS, HELD = "gradtap.parents", "gradtap.held"
DEEP = 2000  # nodes, up to which a graph is freed safely as it is


def walk(roots: Iterable[GradFn | None], stops_at: Callable[[GradFn], bool] | None = None) -> Iterator[GradFn]:
    """Each node that a backward from `roots` leads to, once, short of those that it `stops_at`."""
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if stops_at is None or not stops_at(node):
            if len(seen) > DEEP:
                free_gently(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def free_gently(node: GradFn) -> None:
    """Keep a long chain of nodes from overflowing the C stack when it is freed.

    Torch frees a graph in a loop, but recursively where Python has seen the nodes. Python in turn defers freeing dicts
    that nest too deep, so the node's parents are given one more owner, in a dict that dies just after the node.
    """
    if (edges := node.next_functions) and HELD not in node.metadata:
        node.metadata[_PARENTS] = edges


def held_metadata(node: GradFn) -> dict[object, Any]:
    """For keeping it past the node's life, which must not keep the node's parents. Do so for at most `DEEP` nodes."""
    node.metadata.pop(_PARENTS, None)
    node.metadata[HELD] = True
    return node.metadata


def node_of(root: object) -> GradFn | None:
    """The node at which a backward from a tensor or a gradient edge starts. A leaf has none."""
    if isinstance(root, Tensor):
        return root.grad_fn
    return getattr(root, "node", None)


def leaves_behind(roots: Iterable[object]) -> list[Tensor]:
    """The leaves that a backward from these tensors or gradient edges reaches, but for those inside a Function."""
    return [leaf for node in walk(map(node_of, roots)) if (leaf := leaf_of(node)) is not None]


def sequence_number(node: GradFn) -> int:
    return node._sequence_nr()


def run_last(node: GradFn) -> None:
    """Of the nodes that are ready, the engine runs the highest number. A device's thread counts from 0 by itself."""
    if leaf_of(node) is None:
        node._set_sequence_nr(0)  # type: ignore[attr-defined]


def leaf_of(node: GradFn | None) -> Tensor | None:
    return node.variable if isinstance(node, _AccumulateGrad) else None


def function_of(node: object) -> Any:
    """The custom `autograd.Function` behind a node, or None for a built-in one."""
    return node._forward_cls if isinstance(node, _PythonNode) else None


def saved_tensors(node: GradFn) -> list[Tensor]:
    """What a node saved, read with no version check and no unpacking hook where PyTorch allows it (2.9 does not)."""
    return [item for item in saved_items(node) if isinstance(item, Tensor)]


def saved_items(node: GradFn) -> list[object]:
    """As `saved_tensors`, with whatever else hooks packed them into."""
    found = []
    for name in saved_names(node.__class__):
        if not READS_RAW:  # a Function has `saved_tensors`, and a built-in node `_saved_self`
            name = name.removeprefix("_raw_" if function_of(node) else "_raw")
        try:
            raw = getattr(node, name)
        except RuntimeError:  # it was freed, or overwritten in place, which the engine will report
            continue
        if not isinstance(raw, tuple | list):
            raw = [raw]
        items = [item for item in raw if item is not None]
        if READS_RAW:
            items = [item.data for item in items]
        found += items
    return [item for item in found if item is not None]


@functools.cache
def saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def name_of(node: GradFn) -> str:
    """A node's name, nearer to what users write: `MulBackward0` gives `mul`."""
    name = re.sub(r"Backward\d*$", "", re.sub(r"^.*::", "", node.name()))
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_cast(node: GradFn) -> bool:
    return node.name() == "ToCopyBackward0"


def is_checkpoint(function: type) -> bool:
    return function.__name__ in ("CheckpointFunction", "_NoopSaveInputs")  # the second is in no graph


def is_compiled_function(function: type | None) -> bool:
    return function is not None and function.__name__ == "CompiledFunction"


def is_identity(function: type) -> bool:
    """Whether it hands each tensor on to the output at the same place: a hook's gate, or what DDP ends a model with."""
    is_gate = getattr(function, "gradtap_op", ("", ""))[1] == "gate"
    return is_gate or is_native_hook(function) or function.__name__ == "_DDPSink"


def is_native_hook(function: type) -> bool:
    """Whether it is the identity that PyTorch puts around a module with a full backward hook."""
    return function.__name__ == "BackwardHookFunction"
