"""The adapter: every private PyTorch name that gradtap uses, and every difference between versions.

tests/test_contract.py checks each behaviour that is relied on here.
"""

import contextlib
import functools
import gc
import inspect
import os
import re
import sys
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager as ContextManager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradtap._errors import GradtapError

GradFn = Any  # autograd nodes have no common class

PRIVATE_NAMES: list[str] = []


def _private(path: str) -> Any:
    """The object at `torch.<path>`, or a stand-in that says what is missing when it is called."""
    PRIVATE_NAMES.append(path)
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:

        def missing(*args: object, **kwargs: object) -> Any:
            raise GradtapError(
                f"gradtap needs torch.{path}, which PyTorch {torch.__version__} does not have. "
                "Upgrade gradtap, or use a PyTorch version that its README names."
            )

        return missing


next_sequence_number: Callable[[], int] = _private("_C._autograd._get_sequence_nr")
graph_task: Callable[[], int] = _private("_C._current_graph_task_id")  # -1 outside a backward
in_transform: Callable[[], bool] = _private("_C._are_functorch_transforms_active")
any_autocast: Callable[[], bool] = _private("_C._is_any_autocast_enabled")
_forward_ad_enabled = _private("_C._is_fwd_grad_enabled")
_no_torch_function = _private("_C.DisableTorchFunction")
_no_autocast = _private("_C._DisableAutocast")
_set_grad_enabled = _private("_C._set_grad_enabled")
_dispatch_modes = _private("_C._len_torch_dispatch_stack")
_no_dispatch_modes = _private("utils._python_dispatch._disable_current_modes")
_function_modes = _private("_C._len_torch_function_stack")
_push_mode = _private("_C._push_on_torch_function_stack")
_mode_at = _private("_C._get_function_stack_at")
_pop_mode = _private("_C._pop_torch_function_stack")
_is_wrapped = _private("_C._functorch.is_functorch_wrapped_tensor")
_unwrap = _private("_C._functorch.get_unwrapped")
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
keeps_graph: Callable[[], bool] = _private("_C._autograd._get_current_graph_task_keep_graph")
after_backward: Callable[[Callable[[], None]], None] = _private("autograd.Variable._execution_engine.queue_callback")
uncompiled: Callable[..., Any] = _private("_disable_dynamo")
_is_batched = _private("_C._functorch.is_legacy_batchedtensor")
_AccumulateGrad = _private("_C._functions.AccumulateGrad")
_PythonNode = _private("autograd.function.BackwardCFunction")

TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_CHECKPOINT_FILE = os.path.join(TORCH_DIRECTORY, "utils", "checkpoint.py")
_DYNAMO_FILE = os.path.join(TORCH_DIRECTORY, "_dynamo", "eval_frame.py")
_SCALER_FILES = ("grad_scaler.py", "sharded_grad_scaler.py")


class unseen:
    """Runs gradtap's own tensor code out of sight of every mode, autocast and (unless `grad`) autograd."""

    __slots__ = ("_grad", "_guards", "_was_grad")

    def __init__(self, *, grad: bool = False) -> None:
        self._grad = grad

    def __enter__(self) -> None:
        self._guards = [_no_torch_function()]
        if any_autocast():
            self._guards.append(_no_autocast())
        if _dispatch_modes():  # selective checkpointing counts the ops that its mode sees
            self._guards.append(_no_dispatch_modes())
        for guard in self._guards:
            guard.__enter__()
        self._was_grad = torch.is_grad_enabled()
        if not self._grad:
            _set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        _set_grad_enabled(self._was_grad)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


# Tensors


def unwrapped(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what it wraps at each level of `torch.func` transforms."""
    yield tensor
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
        yield tensor


def needs_grad(tensor: Tensor) -> bool:
    """`requires_grad`, which is false under `vmap` even where a gradient will come."""
    return tensor.requires_grad or any(level.requires_grad for level in unwrapped(tensor))


def memory(tensor: Tensor) -> int:
    """Equal for live tensors that share their storage."""
    *_, tensor = unwrapped(tensor)
    tensor = local(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether `torch.compile` is tracing it, so that it has no values."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or (
        is_dtensor(tensor) and is_symbolic(local(tensor))
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is plain strided memory that can be read and aliased."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or is_functorch(tensor))


def version(tensor: Tensor) -> int:
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_accumulate_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_functorch(tensor: Tensor) -> bool:
    """Whether it is wrapped by a `torch.func` transform, or batched by `is_grads_batched`."""
    return _is_wrapped(tensor) or _is_batched(tensor)


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, with no collective; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def shape(tensor: Tensor) -> tuple[int, ...]:
    """The sizes as plain numbers: -1 for a ragged one, and none before a lazy parameter has them."""
    if tensor.is_nested:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(tensor.shape)


# Graph nodes


def sequence_number(node: GradFn) -> int:
    return node._sequence_nr()


def leaf_of(node: GradFn) -> Tensor | None:
    return node.variable if type(node) is _AccumulateGrad else None


def function_of(node: GradFn) -> Any:
    """The custom `autograd.Function` behind a node, or None for a built-in one."""
    return node._forward_cls if isinstance(node, _PythonNode) else None


def saved_tensors(node: GradFn) -> list[Tensor]:
    """What a node saved, read with no version check and no unpacking hook."""
    found = []
    for name in _saved_names(type(node)):
        try:
            raw = getattr(node, name)
        except RuntimeError:  # freed already
            continue
        found += [item.data for item in (raw if isinstance(raw, tuple) else [raw]) if item is not None]
    return [item for item in found if isinstance(item, Tensor)]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def name_of(node: GradFn) -> str:
    """A node's name, nearer to what users write: `MulBackward0` gives `mul`."""
    name = re.sub(r"Backward\d*$", "", re.sub(r"^.*::", "", node.name()))
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_cast(node: GradFn) -> bool:
    return node.name() == "ToCopyBackward0"


def is_checkpoint(function: Any) -> bool:
    return function.__name__ == "CheckpointFunction"


# Function modes


def push_mode(mode: TorchFunctionMode, depth: int = 0) -> None:
    """Put `mode` on this thread's stack, under `depth` others."""
    above = [_pop_mode() for _ in range(min(depth, _function_modes()))]
    for other in (mode, *reversed(above)):
        _push_mode(other)


def push_mode_low(mode: TorchFunctionMode, *, lowest: bool) -> None:
    """Put `mode` under users' modes, whose `with` blocks then still pop their own.

    A default device's mode insists on the bottom. Traces come next, so that they see what hooks do.
    """
    stack = [_mode_at(index) for index in range(_function_modes())]
    under = [m for m in stack if type(m).__name__ == "DeviceContext" or (not lowest and getattr(m, "lowest", False))]
    push_mode(mode, len(stack) - len(under))


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Take `mode` from wherever it is on this thread's stack, and say under how many others it lay."""
    above: list[TorchFunctionMode] = []
    depth = None
    while _function_modes():
        top = _pop_mode()
        if top is mode:
            depth = len(above)
            break
        above.append(top)
    for other in reversed(above):
        _push_mode(other)
    return depth


# What the Python stack tells


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_function_forward() -> bool:
    """`Function.apply` turns off forward-mode AD along with grad mode, which `no_grad` does not."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


class _Forwards:
    """The code of every custom Function's forward. From PyTorch 2.14 `apply` is not Python, and has no frame."""

    def __init__(self) -> None:
        self.classes: dict[CodeType, list[weakref.ref[Any]]] = {}
        self._known = 0

    def refresh(self, *, force: bool) -> None:
        found = torch.autograd.Function.__subclasses__()
        signature = hash(tuple(map(id, found[-4:]))) + len(found)
        if force or signature != self._known:
            self._known, self.classes = signature, {}
            for function in found:
                found += function.__subclasses__()
                if code := getattr(inspect.unwrap(function.forward), "__code__", None):
                    self.classes.setdefault(code, []).append(weakref.ref(function))


_forwards = _Forwards()


def applying(start: FrameType) -> list[tuple[int, FrameType]]:
    """For each custom Function's forward under way, innermost first: its node's sequence number, and its frame."""
    for force in (False, True):
        _forwards.refresh(force=force)
        found = [frame for frame in frames(start) if frame.f_code in _forwards.classes]
        if found:
            break
    # With `setup_context` the forward is not given the node; it is then the newest one.
    nodes = [_context(frame) for frame in found]
    times = [next_sequence_number() - 1 if node is None else sequence_number(node) for node in nodes]
    return list(zip(times, found, strict=True))


def _arguments(frame: FrameType) -> tuple[Any, ...]:
    code, names = frame.f_code, frame.f_locals
    named = tuple(names.get(name) for name in code.co_varnames[: code.co_argcount])
    rest = (
        names.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if code.co_flags & inspect.CO_VARARGS
        else ()
    )
    return (*named, *(rest if isinstance(rest, tuple) else ()))


def _context(forward: FrameType) -> GradFn:
    return next((first for first in _arguments(forward)[:1] if function_of(first)), None)


def wrap_recomputations(start: FrameType, mark: object, around: Callable[[], ContextManager[Any]]) -> bool:
    """Have each checkpoint and custom Function under way run its recomputation inside `around()`.

    Each is wrapped once for a `mark`. The answer is false if a Function's node was out of reach.
    """
    complete = True
    forwards = [frame for _, frame in applying(start)] if in_function_forward() else []
    for frame in frames(start):
        code = frame.f_code
        if frame in forwards:
            if (context := _context(frame)) is not None:
                wrap_backward(context, mark, around)
            elif not hasattr(applied(frame)[0], "gradtap_op"):
                complete = False
        elif code.co_filename == _CHECKPOINT_FILE and code.co_name in ("checkpoint", "_checkpoint_impl"):
            generator = frame.f_locals.get("gen")
            checkpoint = generator and generator.gi_frame and generator.gi_frame.f_locals.get("new_frame")
            if checkpoint:
                _wrap(checkpoint, "recompute_fn", checkpoint.recompute_fn, mark, around)
        elif is_engine_frame(frame):
            break
    return complete


def wrap_backward(node: GradFn, mark: object, around: Callable[[], ContextManager[Any]]) -> None:
    """The engine looks `apply` up on a custom Function's node, so one node's backward can be wrapped."""
    reference, apply = weakref.ref(node), type(node).apply
    _wrap(node, "apply", vars(node).get("apply") or (lambda *grads: apply(reference(), *grads)), mark, around)


def _wrap(owner: Any, name: str, inner: Any, mark: object, around: Callable[[], ContextManager[Any]]) -> None:
    marks = vars(owner).setdefault("_gradtap_marks", [])
    if mark not in marks:
        marks.append(mark)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with around():
                return inner(*args, **kwargs)

        setattr(owner, name, wrapped)


def saves_through_hooks() -> bool:
    """Tensors that are saved through hooks, as under non-reentrant checkpointing, get no version check."""
    return _saved_tensor_hooks(True) is not None


def may_be_recomputed() -> bool:
    return in_function_forward() or saves_through_hooks()


def saving_directly() -> ContextManager[Any]:
    """Keeps what gradtap saves for backward out of a checkpoint's count of saved tensors."""
    if _saved_tensor_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def running_roots() -> tuple[Any, ...]:
    """The tensors that the outermost running backward started from. On a GPU another thread has them."""
    for start in (sys._getframe(), *sys._current_frames().values()):
        found = [frame for frame in frames(start) if frame.f_code.co_name == "_engine_run_backward"]
        if found:
            return tuple(found[-1].f_locals["t_outputs"])
    return ()


def applied(frame: FrameType) -> tuple[Any, tuple[Any, ...]]:
    """The Function of a frame from `applying`, and its arguments as they are now."""
    arguments = _arguments(frame)
    if arguments and (function := function_of(arguments[0])):
        return function, arguments[1:]

    def has_its_closure(function: Any) -> bool:  # classes from one factory share their code
        cells = zip(frame.f_code.co_freevars, inspect.unwrap(function.forward).__closure__ or (), strict=True)
        return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)

    functions = [function for reference in _forwards.classes[frame.f_code] if (function := reference())]
    return next(filter(has_its_closure, reversed(functions)), functions[-1]), arguments


def hook_kwargs(frame: FrameType) -> dict[str, Any]:
    """The keyword arguments of the call that runs a global pre-hook, which is not given them."""
    return frame.f_locals.get("kwargs") or {}


def is_unwinding(frame: FrameType) -> bool:
    """Whether `frame` runs a forward hook because the forward raised."""
    return frame.f_code.co_name == "_call_impl"


def in_recomputation(start: FrameType) -> bool:
    """Whether non-reentrant checkpointing is running a forward again."""
    return any(f.f_code.co_name == "recompute_fn" and f.f_code.co_filename == _CHECKPOINT_FILE for f in frames(start))


def is_engine_frame(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_compiled_frame(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename == _DYNAMO_FILE


def is_scaler_frame(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name in ("scale", "apply_scale") and code.co_filename.endswith(_SCALER_FILES)


# Modules

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own dicts of parameters and of buffers."""
    return module._parameters, module._buffers


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside a DDP, compile, checkpoint or FSDP wrapper."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


class ModuleHook:
    """A forward hook or pre-hook, given keyword arguments, that copies and pickles of the module don't get.

    The module's dicts of hooks must stay the same objects, since users' handles point to them. So each is told,
    by an attribute that `copy` and `pickle` look up on the instance, to leave this hook's key out.
    """

    def __init__(self, module: nn.Module, hook: Callable[..., Any], *, pre: bool, first: bool = False) -> None:
        self._tables: list[Any]
        if pre:
            self._handle = module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
            self._tables = [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
        else:
            self._handle = module.register_forward_hook(hook, prepend=first, with_kwargs=True, always_call=True)
            self._tables = [module._forward_hooks, module._forward_hooks_with_kwargs]
            self._tables.append(module._forward_hooks_always_called)
        for table in self._tables:
            vars(table).setdefault("__reduce_ex__", _ReduceWithout(table)).keys.add(self._handle.id)

    def suspend(self) -> Callable[[], None]:
        """Take the hook away until the returned function is called."""
        table, key = self._tables[0], self._handle.id
        if key not in table:
            return lambda: None
        hook, first = table[key], next(iter(table)) == key
        del table[key]

        def resume() -> None:
            if self._tables:
                table[key] = hook
                table.move_to_end(key, last=not first)

        return resume

    def keep_last(self) -> None:
        """Move behind hooks that were added since. It takes effect from the next time the hooks are read."""
        if self._handle.id in self._tables[0]:
            self._tables[0].move_to_end(self._handle.id)

    def remove(self) -> None:
        self._handle.remove()
        for table in self._tables:
            reducer = vars(table)["__reduce_ex__"]
            reducer.keys.discard(self._handle.id)
            if not reducer.keys:
                del table.__reduce_ex__
        self._tables = []


class _ReduceWithout:
    def __init__(self, table: "OrderedDict[int, Any]") -> None:
        self._table = weakref.ref(table)
        self.keys: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        kept = [item for item in (self._table() or {}).items() if item[0] not in self.keys]
        return OrderedDict, (), None, None, iter(kept)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_fast_path(module: nn.Module) -> bool:
    """In eval, with no graph to build, these run a fused kernel, unless a mode or a hook is present."""
    return not module.training and isinstance(
        module, nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention
    )


# Optimizers

SCALER_UPDATE = "amp_update_scale"  # the function that `GradScaler.update` calls, whether it skipped the step or not


def live_optimizers() -> list[torch.optim.Optimizer]:
    """Nothing lists them, so this searches the heap: tens of milliseconds."""
    return [item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer)]


class _Scalers:
    """Finds the live `GradScaler`s. Each holds a reference to its class, so the count of those tells when to look."""

    def __init__(self) -> None:
        self._signature: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def __call__(self) -> list[Any]:
        classes = [torch.amp.GradScaler]
        for kind in classes:
            classes.extend(kind.__subclasses__())
        signature = [sys.getrefcount(kind) for kind in classes]
        if signature != self._signature or any(reference() is None for reference in self._found):
            self._signature = signature
            self._found = [weakref.ref(item) for item in gc.get_objects() if type(item) in classes]
        return [scaler for reference in self._found if (scaler := reference()) is not None]


_scalers = _Scalers()


def loss_scale(roots: Sequence[Any]) -> Tensor | None:
    """The factor of the `GradScaler` that scaled these roots, if one did. It has no global accessor."""
    node = next((root.grad_fn for root in roots if isinstance(root, Tensor)), None)
    for _ in range(3):  # the scaled loss may be divided by a number of micro-batches, say
        edges = node.next_functions if node is not None else ()
        if len(edges) != 2 or edges[1][0] is not None:
            break
        if node.name() == "MulBackward0":  # type: ignore[union-attr]
            scales = [scaler._scale for scaler in _scalers() if getattr(scaler, "_scale", None) is not None]
            if len(scales) > 1 and len({float(scale) for scale in scales}) > 1:
                scales = _nearest_scales(scales)
            return scales[0] if scales else None
        node = edges[0][0]
    return None


def _nearest_scales(scales: list[Tensor]) -> list[Tensor]:
    """Of several scalers' factors, those of the scalers that the code calling `backward` can name."""
    for start in (sys._getframe(), *sys._current_frames().values()):
        stack = list(frames(start))
        calls = [index for index, frame in enumerate(stack) if frame.f_code.co_name == "_engine_run_backward"]
        for frame in stack[calls[-1] :] if calls else ():
            near = list(frame.f_locals.values())
            near += [
                item
                for owner in near
                if isinstance(vars_ := getattr(owner, "__dict__", 0), dict)
                for item in vars_.values()
            ]
            named = [item._scale for item in near if isinstance(item, torch.amp.GradScaler) and item._enabled]
            if len({float(scale) for scale in named if scale is not None}) == 1:
                return [scale for scale in named if scale is not None]
    raise GradtapError(
        "Several GradScalers with different scales are alive, and which one scaled this loss can't be told."
    )


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


# torch.compile


class Shared:
    """A global setting that holds while anyone needs it, in whichever order they let go."""

    def __init__(self, setting: Callable[[], Iterator[None]]) -> None:
        self._setting = contextlib.contextmanager(setting)
        self._lock = threading.Lock()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._held = self._setting()
                self._held.__enter__()
            self._holders += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._held.__exit__(None, None, None)


@Shared
def eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@Shared
def global_hooks() -> Iterator[None]:
    """Silences a warning that global hooks also fire for a compiled module's wrapper, which gradtap allows for."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    added = warnings.filters[0]
    yield
    if added in warnings.filters:
        warnings.filters.remove(added)  # type: ignore[attr-defined]


@Shared
def hook_guards() -> Iterator[None]:
    """By default compiled code doesn't check modules' hooks, so blocks that share it would share their hooks too."""
    from torch._dynamo import config

    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    yield
    config.skip_nnmodule_hook_guards = before


def forget_compiled() -> None:
    """Code that was compiled before a hook was added would ignore it."""
    from torch._dynamo import convert_frame

    if convert_frame.input_codes.seen:
        torch.compiler.reset()


def never_compile_alone(*functions: Callable[..., Any]) -> None:
    """Dynamo may inline these into a caller; where they are called from eager code they and their callees run as is."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    for function in functions:
        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
