"""What the graph holds for the backward, read without unpacking any of it."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradtap._torch.internals import GradFn, private
from gradtap._torch.nodes import READS_RAW, function_of, is_checkpoint, saved_items, saved_names
from gradtap._torch.python_stack import checkpoint_of, frames, is_engine_frame
from gradtap._torch.tensors import is_functorch, is_wrapper

_SavedTensor = private("_C._autograd.SavedTensor")
_top_hooks = private("_C._autograd._top_saved_tensors_default_hooks")
_CHECKPOINT_MODULE = "torch.utils.checkpoint"
_OPAQUE = ("torch::autograd::CppNode", "torch::jit::")  # nodes of C++ Functions, and of TorchScript's fused graphs
_DEEPEST = 4  # levels of containers and attributes around a packed tensor
# By a Python number's dtype: a narrower one of its kind, which it does not promote.
_NARROWER = {torch.float64: torch.float16, torch.int64: torch.int8, torch.complex128: torch.complex64}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def pack_hook() -> object | None:
    """The hook through which tensors are saved now, if there is one."""
    hooks = _top_hooks(True)
    return None if hooks is None else hooks[0]


def is_of_checkpointing(hook_or_packed: object) -> bool:
    """Non-reentrant checkpointing's hook keeps nothing, and gives the graph an empty placeholder."""
    return getattr(hook_or_packed, "__module__", None) == _CHECKPOINT_MODULE


def held_by(node: GradFn, *, may_be_packed: bool) -> list[object] | None:
    """The tensors that a node keeps, or what hooks packed them into. None if that can't be read.

    PyTorch 2.9 shows a saved tensor only by unpacking it, which would run the user's hook.
    """
    if is_write_to_view(node) or node.name().startswith(_OPAQUE):
        return None
    if may_be_packed and not READS_RAW and saved_names(node.__class__):
        return None
    held = [item for item in saved_items(node) if not (_is_python_number(item) or is_of_checkpointing(item))]
    return [*held, *kept_on_context(node)]


def saved_target(node: Any) -> Tensor | None:
    """What the node of a loss function compares with. None if a hook has packed it, which PyTorch 2.9 does not tell."""
    name = _target_name(node.__class__) if READS_RAW else None
    if type(node).__name__ == "MulBackward0" and READS_RAW:  # how `cross_entropy` takes probabilities
        (first, _), (second, _) = node.next_functions
        name = "_raw_saved_other" if type(first).__name__ == "LogSoftmaxBackward0" and second is None else None
    with contextlib.suppress(RuntimeError):  # it is freed
        if name is not None and (saved := getattr(node, name)).unpack_hook is None:
            return saved.data
    return None


@functools.cache
def _target_name(kind: type) -> str | None:
    return next((name for name in saved_names(kind) if name.startswith("_raw_saved_target")), None)


def kept_on_context(node: GradFn) -> list[Tensor]:
    """What a custom Function put on its ctx as attributes, past any hook. A checkpoint has only random state there."""
    function = function_of(node)
    if function is None or is_checkpoint(function):
        return []
    return tensors_in(list(vars(node).values()), attributes=False)


def is_write_to_view(node: GradFn) -> bool:
    """Such a node hides the write's own node, and what that saved."""
    return type(node).__name__ == "CopySlices"


def _is_python_number(item: object) -> bool:
    """The 2 of `x * 2` is saved as a tensor too, but no hook sees it."""
    if type(item) is not Tensor or item.dim() or item.dtype not in _NARROWER:
        return False
    narrower = _NARROWER[item.dtype]
    return torch.result_type(item, torch.empty((), dtype=narrower)) is narrower


def tensors_in(packed: object, *, attributes: bool = True, depth: int = _DEEPEST) -> list[Tensor]:
    """The tensors in containers, and with `attributes` in plain objects."""
    if isinstance(packed, Tensor):
        return [packed]
    if isinstance(packed, dict):
        parts = list(packed.values())
    elif isinstance(packed, list | tuple):
        parts = list(packed)
    elif attributes and not callable(packed):
        parts = list(getattr(packed, "__dict__", {}).values())
        parts += [getattr(packed, name, None) for name in getattr(packed, "__slots__", ())]
    else:
        return []
    if not depth:
        return []
    return [tensor for part in parts for tensor in tensors_in(part, attributes=attributes, depth=depth - 1)]


def stored_parts(tensor: Tensor) -> list[Tensor] | None:
    """The tensors with a storage that this one consists of. None if it doesn't tell."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        found = [stored_parts(part) for part in inner if isinstance(part, Tensor)]
        return None if None in found else [part for parts in found for part in parts or ()]
    if tensor.layout in _SPARSE_PARTS:
        return [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
    if tensor.layout is not torch.strided or is_wrapper(tensor) or is_functorch(tensor):
        return None
    return [tensor]


class RunningCheckpoint:
    """A non-reentrant checkpoint whose forward is under way. It keeps tensors beside the graph."""

    def __init__(self, frame: FrameType, names: dict[str, Any]) -> None:
        self.frame = frame
        self.state = names["new_frame"]
        self._cache = getattr(names.get("forward_context"), "storage", {})

    def input_node(self) -> GradFn | None:
        """PyTorch 2.9 keeps the inputs in a Function's node, outside the graph."""
        saver = getattr(self.state, "input_saver", None)
        return None if saver is None else saver.grad_fn

    def inputs(self) -> list[object]:
        """Where there is no `input_node`."""
        saved = [item.data for item in getattr(self.state, "saved_args", ()) if isinstance(item, _SavedTensor)]
        return [item for item in saved if not is_of_checkpointing(item)]

    def cache(self) -> "SelectiveCache":
        return SelectiveCache(self._cache)


class SelectiveCache:
    """The results that selective checkpointing keeps in place of computing them again."""

    def __init__(self, by_op: dict[object, Any]) -> None:
        self._by_op = by_op
        self._known: Counter[object] = Counter()

    def news(self) -> list[Tensor]:
        """Those that it has gained since the last call."""
        found = []
        for op, results in self._by_op.items():
            in_order = results.values() if isinstance(results, dict) else results
            found += tensors_in(list(itertools.islice(in_order, self._known[op], None)))
            self._known[op] = len(results)
        return found


def running_checkpoints(start: FrameType) -> Iterator[RunningCheckpoint]:
    """Innermost first."""
    for frame in itertools.takewhile(lambda frame: not is_engine_frame(frame), frames(start)):
        if (names := checkpoint_of(frame)) is not None:
            yield RunningCheckpoint(frame, names)


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator has an exception class of its own."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)
