"""One call of something that has a custom backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradtap import _torch
from gradtap._calls import entries, functions
from gradtap._calls.conditions import using
from gradtap._calls.tracker import TensorTable
from gradtap._errors import GradtapError, listed
from gradtap._ops.event import flatten
from gradtap._rewrite import aliases, live, rerun
from gradtap._rewrite.live import Function, GradDict, Layout, LiveCall, Scene


class CustomBackward(torch.autograd.Function):
    """Takes copies of the call's tensors, then its parameters. Returns the outputs, then copies that it saves."""

    generate_vmap_rule = True
    gradtap_op = ("custom_backward", "custom_backward")

    @staticmethod
    def forward(call: "CustomCall", *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.forward(tensors)
        return (*(output.clone() for output in outputs), *(output.clone() for output in outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *output[len(output) // 2 :])

    @staticmethod
    def backward(ctx: Any, *received: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(received) // 2
        pairs = zip(received[:count], received[count:], strict=True)
        totals = [first if second is None else second if first is None else first + second for first, second in pairs]
        return None, *ctx.call.backward(ctx.saved_tensors, totals)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        raise GradtapError("A custom_backward has no meaning in forward-mode AD (jvp, jacfwd). Use reverse mode.")


class CustomCall:
    _in_backward: ClassVar[list[int]] = []

    @staticmethod
    def is_in_backward(target: Any) -> bool:
        """In its own backward, `call.module(x)` is the plain module: anything else would recur without end."""
        return isinstance(target, nn.Module) and id(target) in CustomCall._in_backward

    def __init__(self, target: Any, forward: Callable[..., Any], backward: Function, arguments: dict[str, Any]) -> None:
        self._target, self._forward, self._backward = target, forward, backward
        self._module = target if isinstance(target, nn.Module) else None
        self._name = getattr(target, "__name__", None) or type(target).__name__
        self._params: dict[str, Tensor] = dict(target.named_parameters()) if self._module is not None else {}
        self._originals = list({id(tensor): tensor for tensor in entries.tensors(arguments).values()}.values())
        self._places = {id(tensor): place for place, tensor in enumerate(self._originals)}
        self._given = arguments
        self._arguments = self._with_holes(arguments)
        self._inputs, self._own = Layout.of(entries.entries(arguments)), Layout.of(self._params)
        self._input_places = {key: self._places[id(tensor)] for key, tensor in entries.entries(arguments).items()}
        self._rerun: rerun.Rerun | None = None
        self._captured: list[Tensor] = []
        self._result: Any = None
        self._written: dict[int, int] = {}  # inputs that the forward wrote to and returned, with their outputs
        self._written_aside: dict[int, Tensor] = {}  # and those that it didn't return, with their new values
        if clash := sorted(self._inputs.specs.keys() & self._own.specs.keys()):
            raise GradtapError(f"{listed(clash)} names both an input and a parameter of {self._name}. Rename one.")

    def _with_holes(self, value: Any) -> Any:
        return entries.replace(value, lambda tensor: entries.Hole(self._places[id(tensor)]))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._call = self._with_holes((args, kwargs))
        if not _torch.in_transform():
            self._rerun = rerun.Rerun(self._forward, self._module, args, kwargs, self._given, self._name)
        originals, self._originals, self._given = self._originals, [], {}
        outputs = CustomBackward.apply(self, *(tensor.clone() for tensor in originals), *self._params.values())
        if self._captured and not (self._inputs.groups or self._own.groups):
            raise GradtapError(self._about_captured())
        outputs = list(outputs[: len(outputs) // 2])
        for place, position in self._written.items():  # the forward wrote to an input, and returned it
            outputs[position] = originals[place].copy_(outputs[position])
        for place, value in self._written_aside.items():
            message = f"{self._name} wrote to an input that it didn't return, and that was used afterwards. Clone it."
            needs_grad = _torch.needs_grad(originals[place])
            originals[place].copy_(aliases.refused(value, message) if needs_grad else value)
        result, self._result, self._written_aside = self._result, None, {}
        return entries.fill(result, outputs)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        count = len(tensors) - len(self._params)
        copies = [tensor.detach().clone() for tensor in tensors[:count]]
        versions = [_torch.version(tensor) for tensor in copies]
        args, kwargs = entries.fill(self._call, copies)
        params = {
            id(old): new for old, new in zip(self._params.values(), tensors[count:], strict=True) if old is not new
        }
        running = [self._rerun] if self._rerun is not None else []
        rerun.running.reruns += running
        try:
            with using(self._module, params), _Captures([*self._params.values(), *tensors]) as captures:
                result = self._forward(*args, **kwargs)
        finally:
            del rerun.running.reruns[len(rerun.running.reruns) - len(running) :]
        self._captured = captures.found
        named = entries.entries({"output": result})
        if not named and isinstance(result, numpy.ndarray | float):
            raise GradtapError(f"The forward {self._name} must return tensors. Wrap its result in torch.as_tensor.")
        self._outputs = Layout.of(named, lambda tensor: True)
        outputs = [named[key] for key in self._outputs.firsts]
        positions = {id(output): position for position, output in enumerate(outputs)}
        self._result = entries.replace(result, lambda t: entries.Hole(positions[id(t)]) if id(t) in positions else t)
        written = [place for place in range(count) if _torch.version(copies[place]) != versions[place]]
        self._written = {place: positions[id(copies[place])] for place in written if id(copies[place]) in positions}
        self._written_aside = {place: copies[place] for place in written if place not in self._written}
        return outputs

    def backward(self, saved: Sequence[Tensor], grad_outputs: list[Tensor | None]) -> list[Tensor | None]:
        connected = torch.is_grad_enabled()  # under create_graph
        count = len(saved) - len(grad_outputs) - len(self._params)
        with torch.enable_grad():
            tensors = [_handle(tensor, connected) for tensor in saved[:count]]
            params = [_handle(tensor, connected, parameter=True) for tensor in saved[count : count + len(self._params)]]
            outputs = [(tensor if connected else tensor.detach()).clone() for tensor in saved[count + len(params) :]]
            grads = self._outputs.spread([None if grad is None else grad.clone() for grad in grad_outputs])
        arguments = entries.fill(self._arguments, tensors)
        layouts: Any = {"grad_input": self._inputs, "grad_output": self._outputs}
        values: Any = self._outputs.spread(outputs)
        scene = Scene(self._target, layouts, {"grad_output": grads}, arguments, values, "it runs under torch.func")
        guard = _Guard(self._name, connected)
        if (again := self._rerun) is not None:
            scene.vjp = lambda grad: guard.trusting(
                lambda: again.vjp(arguments, grad, self._outputs, connected=connected)
            )
        call = LiveCall(scene, "grad_input", self._name, self._name, lend=False)
        stand_ins = {id(old): new for old, new in zip(self._params.values(), params, strict=True)}
        with self._isolated(stand_ins) as nested, torch.enable_grad(), guard:
            result = live.run(self._backward, call, "the custom backward")
        handles = {key: tensors[self._input_places[key]] for key in self._inputs.firsts}
        handles |= {name: handle for name, handle in zip(self._params, params, strict=True) if name in self._own.firsts}
        found = self._collect(result, handles, nested, connected=connected)
        if connected and guard.cut:
            message = (
                f"The custom backward of {self._name} can't be differentiated again: it uses {guard.cut}, which drops "
                "part of the second derivative. Write it with differentiable torch ops, or with call.vjp()."
            )
            anchors = [tensor for tensor in (*saved, *grad_outputs) if tensor is not None and tensor.requires_grad]
            found = {
                key: grad if grad is None else aliases.refused(grad, message, anchors) for key, grad in found.items()
            }
        by_place = {self._input_places[key]: found[key] for key in self._inputs.firsts}
        return [*(by_place.get(place) for place in range(count)), *(found.get(name) for name in self._params)]

    @contextlib.contextmanager
    def _isolated(self, stand_ins: dict[int, Tensor]) -> Iterator[GradDict]:
        """Keep a nested backward out of the parameters' `.grad`, and gather what it would have added there."""
        leaves = {name: parameter for name, parameter in self._params.items() if parameter.is_leaf}
        before = {name: parameter.grad for name, parameter in leaves.items()}
        nested: GradDict = {}
        reached: list[Tensor] = []
        hooks = [
            tensor.register_hook(lambda _, t=tensor: reached.append(t)) for tensor in self._captured if tensor.is_leaf
        ]
        CustomCall._in_backward.append(id(self._target))
        try:
            for parameter in leaves.values():
                parameter.grad = None
            with using(self._module, stand_ins):
                yield nested
        finally:
            CustomCall._in_backward.remove(id(self._target))
            for hook in hooks:
                hook.remove()
            for name, parameter in leaves.items():
                nested[name], parameter.grad = parameter.grad, before[name]
        if len({id(tensor) for tensor in reached}) < len(self._captured):
            raise GradtapError(self._about_captured())

    def _collect(self, result: Any, handles: dict[str, Tensor], nested: GradDict, *, connected: bool) -> GradDict:
        """A returned gradient stands; one that is left out is what a nested backward sent to that tensor."""
        blame = (
            f"The custom backward {live.describe(self._backward)} of {self._name} returned something that doesn't fit"
        )
        found = {} if result is None else live.read_result(result, self._inputs, blame, self._own)
        for key, handle in handles.items():
            shares = [
                share for share in (handle.grad if handle.is_leaf else None, nested.get(key)) if share is not None
            ]
            if key not in found and shares:
                found[key] = shares[0] if len(shares) == 1 else shares[0] + shares[1]
        if missing := [key for key in handles if key not in found]:
            raise GradtapError(
                f"The custom backward {live.describe(self._backward)} of {self._name} left out the gradient of "
                f"{listed(missing, 12)}. Return a dict with each, with None for one that has none; call.vjp() has all."
            )
        return found if connected else entries.replace(found, Tensor.detach)

    def _about_captured(self) -> str:
        shapes = listed([str(tuple(tensor.shape)) for tensor in self._captured], quote=False)
        return (
            f"The forward {self._name} uses tensors that require a gradient and are neither its arguments nor its "
            f"parameters (shapes {shapes}), so they would get none. Pass them as arguments, or make it a module."
        )


def _handle(tensor: Tensor, connected: bool, *, parameter: bool = False) -> Tensor:
    """What the backward function sees: a leaf that a nested backward stops at, or under create_graph an alias."""
    if connected:
        return tensor.view_as(tensor) if parameter else tensor.clone()
    if parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().clone().requires_grad_(entries.is_differentiable(tensor))


class _Captures(TorchFunctionMode):
    """Finds the tensors that a forward needs gradients for and was not given."""

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self._known: TensorTable[bool] = TensorTable()
        self.found: list[Tensor] = []
        for tensor in known:
            self._known.set(tensor, True)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = flatten((result,), {})
        if outputs and functions.spelling(func).kind not in ("detach", "data", "grad"):
            for tensor in flatten(args, kwargs or {}):
                if tensor.requires_grad and not self._known.get(tensor) and not any(tensor is t for t in outputs):
                    self.found.append(tensor)
                    self._known.set(tensor, True)
        for tensor in outputs:
            self._known.set(tensor, True)
        return result


_CUTS = frozenset({"detach", "data", "item", "numpy", "tolist", "tensor", "__array__", "__float__"})


class _Guard(TorchFunctionMode):
    """Lets a backward function leave torch though its tensors require gradients, and notes that it did."""

    def __init__(self, name: str, connected: bool) -> None:
        super().__init__()
        self._name, self._connected = name, connected
        self._trusted = False
        self.cut = ""

    def trusting(self, job: Callable[[], GradDict]) -> GradDict:
        """Run gradtap's own code, which keeps the graph whole."""
        self._trusted = True
        try:
            return job()
        finally:
            self._trusted = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        spelled = functions.spelling(func)
        if not any(tensor.requires_grad for tensor in flatten(args, kwargs)):
            return func(*args, **kwargs)
        if spelled.kind in ("numpy", "__array__", "__float__"):
            args = (args[0].detach(), *args[1:])
        if self._connected and not self._trusted:
            if func in (Tensor.backward, torch.autograd.backward):
                raise GradtapError(
                    f"The custom backward of {self._name} calls .backward(), which can't give a second derivative "
                    "(create_graph=True, or torch.func). Use call.vjp(), or torch.autograd.grad with create_graph=True."
                )
            if func is torch.autograd.grad and not kwargs.get("create_graph"):
                self.cut = "autograd.grad without create_graph=True"
            elif spelled.kind in _CUTS:
                self.cut = spelled.name
            elif not torch.is_grad_enabled() and not spelled.attribute and not _torch.in_function_forward():
                self.cut = "no_grad"
        return func(*args, **kwargs)
