"""A module's own tables, its wrappers and its hooks."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def members(module: nn.Module) -> list[nn.Module]:
    """`modules()`, breadth first, at a fifth of the cost."""
    found, seen = [module], {id(module), id(None)}
    for member in found:
        for child in member._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own dicts of parameters and of buffers."""
    return module._parameters, module._buffers


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside a DDP, DeepSpeed, compile, checkpoint or FSDP wrapper."""
    if isinstance(module, _PARALLEL):
        return module.module
    if type(module).__name__ == "DeepSpeedEngine":
        return module._modules.get("module")
    for name in _WRAPPED:
        if name in module._modules:
            return module._modules[name]
    return None


def unwrapped_module(module: nn.Module) -> nn.Module:
    """The module inside all its wrappers."""
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


class ModuleHook:
    """A forward hook or pre-hook, given keyword arguments, that copies and pickles of the module don't get.

    The module's dicts of hooks must stay the same objects, since users' handles point to them. So each is told,
    by an attribute that `copy` and `pickle` look up on the instance, to leave this hook's key out.
    Compiled code checks the keys, so modules that are to share it must be given the same `key`.
    """

    def __init__(
        self, module: nn.Module, hook: Callable[..., Any], *, pre: bool, first: bool = False, key: int | None = None
    ) -> None:
        self._tables: list[Any]
        if pre:
            self._handle = module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
            self._tables = [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
        else:
            self._handle = module.register_forward_hook(hook, prepend=first, with_kwargs=True, always_call=True)
            self._tables = [module._forward_hooks, module._forward_hooks_with_kwargs]
            self._tables.append(module._forward_hooks_always_called)
        for table in self._tables if key is not None else ():
            table[key] = table.pop(self._handle.id)
            table.move_to_end(key, last=not first)
        self._handle.id = self._handle.id if key is None else key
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


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that `nn.DataParallel` makes at each call. They share the original's hooks."""
    return vars(module).get("_is_replica", False)


def has_cudnn_dropout(module: nn.Module) -> bool:
    """cuDNN draws a recurrent layer's masks from a state of its own, which can be neither read nor put back."""
    if not (isinstance(module, nn.RNNBase) and module.training and module.dropout and module.num_layers > 1):
        return False
    return _runs_in_cudnn(module)


def _runs_in_cudnn(module: nn.Module) -> bool:
    weight = next(module.parameters(), None)
    return weight is not None and torch.backends.cudnn.is_acceptable(weight)


def differentiable_in_eval(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Turns cuDNN off if any is a recurrent layer in eval mode, for which it has no backward."""
    recurrent = (module for module in modules if isinstance(module, nn.RNNBase) and not module.training)
    if any(map(_runs_in_cudnn, recurrent)):
        return torch.backends.cudnn.flags(enabled=False)
    return contextlib.nullcontext()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


FUSED_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def has_fast_path(module: nn.Module) -> bool:
    """In eval, with no graph to build, these run a fused kernel, unless a mode or a hook is present."""
    return not module.training and isinstance(module, FUSED_MODULES)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()`, or a compiled `forward`."""
    wrapper = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapper or hasattr(module.forward, "_torchdynamo_orig_callable")
