"""What the Python stack tells: custom Functions, checkpoints, and the module calls that run hooks."""

import contextlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager as ContextManager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradtap._errors import GradtapError
from gradtap._torch.internals import TORCH_DIRECTORY, AnyFunction, Args, GradFn, Kwargs, next_sequence_number, private
from gradtap._torch.nodes import function_of, sequence_number

_BOOKKEEPING_FILES = tuple(
    os.path.join(TORCH_DIRECTORY, *path.split("/"))
    for path in ("nn/utils/clip_grad.py", "nn/modules/module.py", "optim/optimizer.py", "amp/grad_scaler.py")
)
_DYNAMO_FILE = os.path.join(TORCH_DIRECTORY, "_dynamo", "eval_frame.py")
_CHECKPOINT_FILE = os.path.join(TORCH_DIRECTORY, "utils", "checkpoint.py")
_saved_tensor_hooks = private("_C._autograd._top_saved_tensors_default_hooks")
_forward_ad_enabled = private("_C._is_fwd_grad_enabled")
_OWN_REFERENCES = 3  # to a snapshot of variables: the frame's, a variable's, and the argument's


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, object]:
    """Before Python 3.13 a frame keeps the snapshot that it gives, and all that is in it. So that is emptied."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    code = frame.f_code
    is_ours_alone = type(snapshot) is dict and frame.f_trace is None and sys.getrefcount(snapshot) <= _OWN_REFERENCES
    if is_ours_alone and code.co_flags & inspect.CO_OPTIMIZED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def missing_frame(what: str) -> GradtapError:
    return GradtapError(
        f"gradtap can't find {what} in PyTorch {torch.__version__}. "
        "Upgrade gradtap, or use a PyTorch version that its README names."
    )


def is_running(frame: FrameType) -> bool:
    """Whether this thread is still inside `frame`. It is quick where that is near."""
    inner: FrameType | None = sys._getframe(1)
    while inner is not None and inner is not frame:
        inner = inner.f_back
    return inner is not None


def in_compiled_code() -> bool:
    return any(map(is_compiled_frame, frames(sys._getframe(1))))


def in_function_forward() -> bool:
    """`Function.apply` turns off forward-mode AD along with grad mode, which `no_grad` does not."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


class _Forwards:
    """The code of every custom Function's forward. From PyTorch 2.14 `apply` is not Python, and has no frame."""

    def __init__(self) -> None:
        self.classes: dict[int, list[weakref.ref[type[Function]]]] = {}  # by the id of the code: dynamo's has no hash
        self._known = 0

    def has(self, code: CodeType) -> bool:
        return any(reference() is not None for reference in self.classes.get(id(code), ()))

    def refresh(self, *, force: bool) -> None:
        found = Function.__subclasses__()
        # A cheap sign of change: new classes come last.
        signature = hash(tuple(map(id, found[-4:]))) + len(found)
        if force or signature != self._known:
            self._known, self.classes = signature, {}
            for function in found:
                found += function.__subclasses__()
                if code := getattr(inspect.unwrap(function.forward), "__code__", None):
                    self.classes.setdefault(id(code), []).append(weakref.ref(function))


_forwards = _Forwards()


def applying(start: FrameType) -> list[tuple[int, FrameType]]:
    """For each custom Function's forward under way, innermost first: its node's sequence number, and its frame."""
    for force in (False, True):
        _forwards.refresh(force=force)
        found = [frame for frame in frames(start) if _forwards.has(frame.f_code)]
        if found:
            break
    return [(_node_number(frame), frame) for frame in found]


def _node_number(forward: FrameType) -> int:
    node = _context(forward)
    if node is None:  # with `setup_context` the forward is not given the node; it is then the newest one
        return next_sequence_number() - 1
    return sequence_number(node)


def _arguments(frame: FrameType) -> Args:
    code, names = frame.f_code, frame.f_locals
    named = tuple(names.get(name) for name in code.co_varnames[: code.co_argcount])
    if code.co_flags & inspect.CO_VARARGS:
        rest = names.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if isinstance(rest, tuple):  # the forward may have bound the name to something else
            return (*named, *rest)
    return named


def _context(forward: FrameType) -> GradFn | None:
    """The node that a Function's forward was given as `ctx`."""
    arguments = _arguments(forward)
    if arguments and function_of(arguments[0]):
        return arguments[0]
    return None


def wrap_recomputations(start: FrameType, mark: object, around: Callable[[], ContextManager[object]]) -> bool:
    """Have each checkpoint and custom Function under way run its recomputation inside `around()`.

    Each is wrapped once for a `mark`. The answer is false if a Function's node was out of reach.
    """
    complete = True
    forwards = []
    if in_function_forward():
        forwards = [frame for _, frame in applying(start)]
    for frame in frames(start):
        if frame in forwards:
            if (context := _context(frame)) is not None:
                wrap_backward(context, mark, around)
            elif not hasattr(applied(frame)[0], "gradtap_op"):
                complete = False
        elif (names := checkpoint_of(frame)) is not None:
            checkpoint = names["new_frame"]
            _wrap(checkpoint, "recompute_fn", checkpoint.recompute_fn, mark, around)
        elif is_engine_frame(frame):
            break
    return complete


def checkpoint_of(frame: FrameType) -> Kwargs | None:
    """If the frame runs a non-reentrant checkpoint's forward: the variables of the generator that set it up."""
    if frame.f_code.co_filename != _CHECKPOINT_FILE or frame.f_code.co_name not in ("checkpoint", "_checkpoint_impl"):
        return None
    generator = frame.f_locals.get("gen")
    if generator and generator.gi_frame and generator.gi_frame.f_locals.get("new_frame"):
        return generator.gi_frame.f_locals
    return None


def wrap_backward(node: Any, mark: object, around: Callable[[], ContextManager[object]]) -> None:
    """The engine looks `apply` up on a custom Function's node, so one node's backward can be wrapped."""
    reference, apply = weakref.ref(node), type(node).apply
    _wrap(node, "apply", vars(node).get("apply") or (lambda *grads: apply(reference(), *grads)), mark, around)


def _wrap(
    owner: object, name: str, inner: AnyFunction, mark: object, around: Callable[[], ContextManager[object]]
) -> None:
    marks = vars(owner).setdefault("_gradtap_marks", [])
    if mark not in marks:
        marks.append(mark)

        def wrapped(*args: object, **kwargs: object) -> object:
            with around():
                return inner(*args, **kwargs)

        setattr(owner, name, wrapped)


def saves_through_hooks() -> bool:
    """Tensors that are saved through hooks, as under non-reentrant checkpointing, get no version check."""
    return _saved_tensor_hooks(True) is not None


def may_be_recomputed() -> bool:
    return in_function_forward() or saves_through_hooks()


def saving_directly() -> ContextManager[object]:
    """Keeps what gradtap saves for backward out of a checkpoint's count of saved tensors."""
    if _saved_tensor_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def applied(frame: FrameType) -> tuple[type[Function], Args]:
    """The Function of a frame from `applying`, and its arguments as they are now."""
    arguments = _arguments(frame)
    if arguments and (function := function_of(arguments[0])):
        return function, arguments[1:]

    def has_its_closure(function: type[Function]) -> bool:  # classes from one factory share their code
        cells = zip(frame.f_code.co_freevars, inspect.unwrap(function.forward).__closure__ or (), strict=True)
        return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)

    functions = [function for reference in _forwards.classes[id(frame.f_code)] if (function := reference())]
    return next(filter(has_its_closure, reversed(functions)), functions[-1]), arguments


def hook_kwargs(frame: FrameType) -> Kwargs:
    """The keyword arguments of the call that runs a global pre-hook, which is not given them."""
    names = frame.f_locals
    if "kwargs" not in names:
        raise missing_frame("a module's keyword arguments")
    return names["kwargs"]


def is_unwinding(frame: FrameType) -> bool:
    """Whether `frame` runs a forward hook because the forward raised."""
    return frame.f_code.co_name == "_call_impl"


def in_recomputation() -> bool:
    """Whether non-reentrant checkpointing is running a forward again."""
    codes = (frame.f_code for frame in frames(sys._getframe(1)))
    return any(code.co_name == "recompute_fn" and code.co_filename == _CHECKPOINT_FILE for code in codes)


def is_bookkeeping_frame(frame: FrameType) -> bool:
    """Whether it is torch's own clipping, unscaling or clearing of gradients, which makes no use of them."""
    return frame.f_code.co_filename.endswith(_BOOKKEEPING_FILES)


def is_engine_frame(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_compiled_frame(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename == _DYNAMO_FILE
