"""Puts gates around the calls of a hooked module. All hooks on one module share one pair of gates."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import conditions, entries
from gradtap._calls.attachment import Attachment
from gradtap._calls.tracker import muted
from gradtap._errors import GradtapError
from gradtap._rewrite import rerun
from gradtap._rewrite.chain import Binding
from gradtap._rewrite.gates import Crossing

if TYPE_CHECKING:
    from gradtap._rewrite.hook import Hook


class GatedCall:
    """A `Crossing` with the containers of a real call around it."""

    def __init__(self, target: Any, bindings: list[Binding], arguments: dict[str, Any], args: Any, kwargs: Any) -> None:
        module = target if isinstance(target, nn.Module) else None
        crossing = self._crossing = Crossing(target, bindings)
        self._module = module
        self._params = _torch.own_parameters(module) if module is not None else {}
        memo = crossing.memo
        if "grad_params" in memo.sides:
            _check_parameters(self._params, memo.address)
        if _torch.in_transform():
            memo.missing = "vjp() is not available under torch.func" if memo.needs else memo.missing
        elif "vjp" in memo.needs:
            with muted:
                memo.rerun = rerun.Rerun(_unhooked(target), module, args, kwargs, arguments, memo.address)
        changes = crossing.enter(arguments, self._params)
        self._given = (args, kwargs)
        self.args, self.kwargs = entries.substitute((args, dict(kwargs)), lambda t: changes.get(id(t), t))
        self._undo = conditions.swap(module, {id(self._params[key]): alias for key, alias in crossing.params.items()})
        self._rerun = memo.rerun
        if self._rerun is not None:
            rerun.running.reruns.append(self._rerun)

    def exit(self, result: Any) -> Any:
        crossing = self._crossing
        self._take_back_parameters()
        if self._rerun is not None:
            rerun.running.reruns.remove(self._rerun)
            with muted:
                self._rerun.finish()
        try:
            tensors = entries.tensors({"output": result})
            outputs = {key: tensor for key, tensor in tensors.items() if entries.is_differentiable(tensor)}
            if crossing.params:
                self._reach_other_uses(list(outputs.values()))
            changes = crossing.exit(outputs, returns_tensors=bool(tensors))
            # A list or dict that was passed in and is returned stays the same object.
            given = any(result is argument for argument in (*self.args, *self.kwargs.values()))
            return (entries.substitute if given else entries.replace)(result, lambda t: changes.get(id(t), t))
        finally:
            originals = {id(copy.tensor): copy.original for copy in crossing.copies}
            entries.substitute(self._given, lambda tensor: originals.get(id(tensor), tensor))

    def _take_back_parameters(self) -> None:
        if self._module is not None and self._crossing.params:
            table = _torch.own_tensors(self._module)[0]
            assigned = {
                key: table.get(key) for key, alias in self._crossing.params.items() if table.get(key) is not alias
            }
            self._undo()
            table.update(assigned)  # by the forward itself

    def _reach_other_uses(self, outputs: list[Tensor]) -> None:
        """Look for uses of the parameters that their aliases miss: in a recomputation, or by a kept reference."""
        crossing, module = self._crossing, self._module
        memo = crossing.memo
        params = [self._params[key] for key in memo.layouts["grad_params"].firsts]
        pending, seen = [output.grad_fn for output in outputs], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if (leaf := _torch.leaf_of(node)) is not None:
                if any(leaf is parameter for parameter in params):
                    raise GradtapError(
                        f"The grad_params hook on {memo.address!r} can't see all of a parameter's gradient: the "
                        "forward reaches it through a reference of its own, not as the module's attribute."
                    )
            elif _torch.sequence_number(node) > crossing.entered:
                function = _torch.function_of(node)
                if function is not None and not hasattr(function, "gradtap_op"):
                    memo.stand_ins = memo.stand_ins or [parameter.detach().requires_grad_() for parameter in params]
                    stand_ins = {id(old): new for old, new in zip(params, memo.stand_ins, strict=True)}
                    _torch.wrap_backward(node, id(memo), _using(module, stand_ins))
                pending.extend(parent for parent, _ in node.next_functions)


def _using(module: nn.Module | None, tensors: dict[int, Tensor]) -> Callable[[], Any]:
    return lambda: conditions.using(module, tensors)


def _check_parameters(params: dict[str, Tensor], address: str) -> None:
    if any(_torch.is_dtensor(parameter) or nn.parameter.is_lazy(parameter) for parameter in params.values()):
        raise GradtapError(
            f"A grad_params hook on {address!r} can't work: its parameters are sharded (FSDP, DTensor) or lazy, and "
            "are made only as it runs. Run a lazy module once first; for sharded ones, hook grad_output."
        )


def _unhooked(target: Any) -> Callable[..., Any]:
    """The call as the gates enclose it: with the user's forward hooks, without gradtap's own."""
    if not isinstance(target, nn.Module):
        return target

    def run(*args: Any, **kwargs: Any) -> Any:
        point = _POINTS.get(target)
        if point is not None:
            point.skip_next = True
        return target(*args, **kwargs)

    return run


_POINTS: "weakref.WeakKeyDictionary[nn.Module, HookPoint]" = weakref.WeakKeyDictionary()


@dataclass
class _Visit:
    hooks: list["Hook"]
    call: GatedCall | None = None


class HookPoint(Attachment):
    """The hooks that select a module, or that only count their outermost forwards from it."""

    def __init__(self, module: nn.Module, *, hooked: bool = True) -> None:
        super().__init__(module, hooked=hooked)
        self.hooks: list[Hook] = []
        self.skip_next = False
        self.gates_inputs = self._swaps = False

    @staticmethod
    def join(module: nn.Module, hook: "Hook") -> None:
        if module not in _POINTS:
            _POINTS[module] = HookPoint(module)
        _POINTS[module].set_hooks([*_POINTS[module].hooks, hook])

    @staticmethod
    def leave(module: nn.Module, hook: "Hook") -> None:
        point = _POINTS[module]
        point.set_hooks([other for other in point.hooks if other is not hook])
        if not point.hooks:
            _POINTS.pop(module).remove()

    @staticmethod
    def exists(module: nn.Module) -> bool:
        return module in _POINTS

    def set_hooks(self, hooks: list["Hook"]) -> None:
        self.hooks = sorted(hooks, key=lambda hook: hook.serial)
        selecting = [hook for hook in hooks if hook.may_select(self.module())]
        self.gates_inputs = bool(selecting)
        self._swaps = any("grad_params" in hook.rewriter.functions for hook in selecting)

    def swaps_parameters(self) -> bool:
        return self._swaps

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        skip, self.skip_next = self.skip_next, False
        visit = _Visit([hook for hook in self.hooks if hook.is_listening()])
        bindings = [binding for hook in visit.hooks if (binding := hook.enter_module(module, skip=skip))]
        if bindings and torch.is_grad_enabled():
            try:
                arguments = self.signature.bind(args, kwargs, defaults=True)
                visit.call = GatedCall(module, bindings, arguments, args, kwargs)
            except BaseException:
                self.exit(visit, None)
                raise
            args, kwargs = visit.call.args, visit.call.kwargs
        return args, kwargs, visit

    def exit(self, state: _Visit, result: Any) -> Any:
        try:
            if state.call is not None:
                result = state.call.exit(result)
            return result
        finally:
            for hook in state.hooks:
                hook.exit_module()

    def traced_enter(self, tensors: dict[str, Tensor], others: dict[str, Any], params: dict[str, Tensor]) -> Any:
        module = self.module()
        bindings = [binding for hook in self.hooks if (binding := hook.bind_compiled(module))]
        crossing = Crossing(module, bindings)
        changes = crossing.enter({**tensors, **others}, params)
        return {**changes, **{id(params[key]): alias for key, alias in crossing.params.items()}}, crossing

    def traced_exit(self, state: Crossing, outputs: dict[str, Tensor]) -> dict[int, Tensor]:
        return state.exit(outputs)
