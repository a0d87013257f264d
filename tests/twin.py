"""The reference: a copy of the model whose calls clone their tensors on entry and exit, under plain autograd.

It shares no code with gradtap.
"""

import copy
import dataclasses
import inspect
from collections.abc import Mapping

import torch
from torch.overrides import TorchFunctionMode


def members(value):
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def flatten(value, path):
    if isinstance(value, torch.Tensor):
        return {path: value} if value.is_floating_point() or value.is_complex() else {}
    return {k: t for key, member in members(value) for k, t in flatten(member, f"{path}.{key}").items()}


def mapped(value, function):
    if isinstance(value, torch.Tensor):
        return function(value)
    pairs = [(key, member, mapped(member, function)) for key, member in members(value)]
    if all(old is new for _, old, new in pairs):
        return value
    if isinstance(value, tuple | list):
        items = [new for _, _, new in pairs]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    value = copy.copy(value)
    for key, _, new in pairs:
        value.__setitem__(key, new) if isinstance(value, Mapping) else object.__setattr__(value, key, new)
    return value


def named_inputs(module, args, kwargs):
    signature = inspect.signature(module.forward)
    named = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        named.update(value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value})
    return {key: tensor for name, value in named.items() for key, tensor in flatten(value, name).items()}


@dataclasses.dataclass
class TwinCall:
    name: str
    grad_inputs: dict = dataclasses.field(default_factory=dict)
    grad_outputs: dict = dataclasses.field(default_factory=dict)
    grad_params: dict = dataclasses.field(default_factory=dict)

    def collect(self, side, key, tensor):
        grads = getattr(self, side)
        grads.setdefault(key, None)

        def add(grad):
            if grad is not None:
                grads[key] = grad.detach().clone() if grads[key] is None else grads[key] + grad.detach()

        if tensor.requires_grad:
            tensor.register_hook(add)


class Twin(TorchFunctionMode):
    """Use as `with Twin(model) as twin: step(twin.model)`.

    An input that a call returns untouched stays the caller's own tensor. To tell its later uses from the earlier
    ones, the mode then hands every op a clone in its place.
    """

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.calls = []
        self.stack = []
        self.stand_ins = {}
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(lambda *a, name=name: self.enter(name, *a), with_kwargs=True, prepend=True)
            module.register_forward_hook(self.exit)

    def current(self, tensor):
        while id(tensor) in self.stand_ins:
            tensor = self.stand_ins[id(tensor)][1]
        return tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.stand_ins:
            args, kwargs = mapped((args, kwargs), self.current)
        return func(*args, **(kwargs or {}))

    def enter(self, name, module, args, kwargs):
        call = TwinCall(name)
        self.calls.append(call)
        clones = {}

        def clone(tensor):
            key = id(self.current(tensor))
            if key not in clones and tensor.requires_grad:
                new = tensor.clone()
                clones[key] = (tensor, new, new._version)
            return clones[key][1] if tensor.requires_grad else tensor

        args, kwargs = mapped((args, kwargs), clone)
        for key, tensor in named_inputs(module, args, kwargs).items():
            call.collect("grad_inputs", key, tensor)
        own = {key: p for key, p in module._parameters.items() if p is not None}
        for key, parameter in own.items():
            module._parameters[key] = parameter.clone()
            call.collect("grad_params", key, module._parameters[key])
        self.stack.append((call, own, {id(new): (old, version) for old, new, version in clones.values()}))
        return args, kwargs

    def exit(self, module, args, result):
        call, own, originals = self.stack.pop()
        module._parameters.update(own)
        done = {}

        def clone(tensor):
            key = id(self.current(tensor))
            if key not in done and tensor.requires_grad:
                original, version = originals.get(id(tensor), (None, None))
                done[key] = tensor.clone()
                if original is not None and not self.was_written(tensor, version):
                    current = self.current(original)
                    self.stand_ins[id(current)] = (current, done[key])
                    done[key] = original
            return done.get(key, tensor)

        cloned = mapped(result, clone)
        for key, tensor in flatten(cloned, "output").items():
            call.collect("grad_outputs", key, tensor)
        return cloned

    def was_written(self, tensor, version):
        with torch._C.DisableTorchFunction():
            chain = [tensor]
            while id(chain[-1]) in self.stand_ins:
                chain.append(self.stand_ins[id(chain[-1])][1])
            return tensor._version != version or any(link._version for link in chain[1:])


def assert_same_gradient(got, expected, label, *, rtol=1e-5, floor=0.0):
    if got is None or expected is None:
        # A clone turns "no gradient" into zeros in a few places, as for an unused piece of a written base.
        present = expected if got is None else got
        assert present is None or not present.any(), f"{label}: got {got}, expected {expected}"
        return
    got, expected = got.to_dense(), expected.to_dense()
    assert got.shape == expected.shape, label
    assert got.dtype == expected.dtype, label
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(got, expected, rtol=rtol, atol=rtol * size + floor, msg=lambda text: f"{label}: {text}")


def assert_matches(trace, twin, **tolerance):
    registered = {name for name, _ in twin.model.named_modules()}  # the twin can't hook what a forward makes
    calls = [call for call in trace.calls if call.name in registered]
    assert [call.name for call in calls] == [call.name for call in twin.calls]
    for call, expected in zip(calls, twin.calls, strict=True):
        for side in ("grad_outputs", "grad_inputs", "grad_params"):
            got, wanted = getattr(call, side), getattr(expected, side)
            assert list(got) == list(wanted), f"{side} of {call.address!r}"
            for key in got:
                assert_same_gradient(got[key], wanted[key], f"{side}[{key!r}] of {call.address!r}", **tolerance)


def outcome(model, step):
    """Everything that watching must not change."""
    torch.manual_seed(1)
    loss = step(model)
    grads = [None if p.grad is None else p.grad.to_dense() for p in model.parameters()]
    return [loss.detach(), torch.get_rng_state(), *model.buffers(), *grads]


def assert_same_bits(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def check(model, step, *, reference=None, **tolerance):
    """Trace `step(model)`, which returns its loss after the backward, and hold it against a plain run and the twin."""
    import gradtap

    plain = outcome(copy.deepcopy(model), step)
    twin = Twin(reference or model)
    with twin:
        torch.manual_seed(1)
        step(twin.model)
    with gradtap.trace(model) as t:
        traced = outcome(model, step)
    assert_same_bits(traced, plain)
    assert_matches(t, twin, **tolerance)
    return t
