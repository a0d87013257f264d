"""The reference: a copy of the model whose calls clone their tensors on entry and exit, under plain autograd.

It shares no code with gradtap.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Mapping
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint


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


def write_back(copies, result):
    """Hand the caller what a call wrote to its copies of the inputs, unless the result does."""
    with torch._C.DisableTorchFunction():
        written = [(original, new) for original, new, node in copies if new.grad_fn is not node]
        returned = [t if t._base is None else t._base for t in flatten(result, "").values()] if written else []
    for original, new in written:
        if not any(new is tensor for tensor in returned):
            original.copy_(new)


@contextlib.contextmanager
def without_recomputation():
    """A checkpoint of either kind just calls its function. Some models take other paths once they are told to
    checkpoint, so the reference must be told too."""
    direct = mock.Mock(apply=lambda function, preserve, *args: function(*args))
    generators = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator")]
    idle = dict.fromkeys(generators, lambda *args, **kwargs: iter([None]))
    with mock.patch.multiple(checkpoint, CheckpointFunction=direct, **idle):
        yield


@dataclasses.dataclass
class TwinCall:
    name: str | None  # None for a module that is not part of the model
    kind: str
    parent: "TwinCall | None"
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
    ones, the mode then hands every op a clone in its place. So it does for an output that was also put aside, as by
    a forward hook. An input that a call writes to, and does not return, is written back to the caller's tensor.
    """

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.calls = []
        self.stack = []
        self.stand_ins = {}
        self.registered = set(self.model.modules())
        self.ties = {}  # by module and key: every module and key that holds the same parameter
        holders = defaultdict(list)
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(lambda *a, name=name: self.enter(name, *a), with_kwargs=True, prepend=True)
            module.register_forward_hook(self.exit)
            for key, parameter in module._parameters.items():
                self.ties[module, key] = holders[id(parameter)]
                self.ties[module, key].append((module, key))

    def __enter__(self):
        plain = nn.Module.__call__

        def call(module, *args, **kwargs):  # a module that a forward makes, or takes from a global, has no hooks
            if module in self.registered or not self.stack:
                return plain(module, *args, **kwargs)
            args, kwargs = self.enter(None, module, args, kwargs)
            return self.exit(module, args, plain(module, *args, **kwargs))

        self.patches = contextlib.ExitStack()
        self.patches.enter_context(mock.patch.object(nn.Module, "__call__", call))
        self.patches.enter_context(without_recomputation())
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def put(self, module, key, tensor):
        for holder, name in self.ties.get((module, key), [(module, key)]):
            holder._parameters[name] = tensor

    def current(self, tensor):
        while id(tensor) in self.stand_ins:
            tensor = self.stand_ins[id(tensor)][1]
        return tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.stand_ins:
            args, kwargs = mapped((args, kwargs), self.current)
        return func(*args, **(kwargs or {}))

    def enter(self, name, module, args, kwargs):
        call = TwinCall(name, type(module).__name__, self.stack[-1][0] if self.stack else None)
        self.calls.append(call)
        clones = {}

        def clone(tensor):
            key = id(self.current(tensor))
            if key not in clones and tensor.requires_grad:
                new = tensor.clone()
                clones[key] = (tensor, new, new.grad_fn, new._version)
            return clones[key][1] if tensor.requires_grad else tensor

        args, kwargs = mapped((args, kwargs), clone)
        for key, tensor in named_inputs(module, args, kwargs).items():
            call.collect("grad_inputs", key, tensor)
        own = {key: p for key, p in module._parameters.items() if p is not None}
        for key, parameter in own.items():
            if module._parameters[key] is parameter:
                self.put(module, key, parameter.clone())
            call.collect("grad_params", key, module._parameters[key])
        self.stack.append((call, own, {id(entry[1]): entry for entry in clones.values()}))
        return args, kwargs

    def exit(self, module, args, result):
        call, own, originals = self.stack.pop()
        for key, parameter in own.items():
            self.put(module, key, parameter)
        done = {}

        def clone(tensor):
            key = id(self.current(tensor))
            if key not in done and tensor.requires_grad:
                original, *_, version = originals.get(id(tensor), (None, None))
                done[key] = tensor.clone()
                if original is not None and not self.was_written(tensor, version):
                    current = self.current(original)
                    self.stand_ins[id(current)] = (current, done[key])
                    done[key] = original
                elif not tensor.is_leaf:
                    self.stand_ins[key] = (self.current(tensor), done[key])
            return done.get(key, tensor)

        cloned = mapped(result, clone)
        write_back([entry[:3] for entry in originals.values()], result)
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


def largest(grads):
    return max((grad.to_dense().abs().max().item() for grad in grads if grad is not None and grad.numel()), default=0)


def assert_matches(trace, twin, *, noise=0.0, floor=0.0, **tolerance):
    """A gradient that cancels to nothing, as a bias's before a norm does, is rounding alone.

    So each may be off by `noise` times the largest gradient of its call, or of the outputs of the call around it.
    """
    registered = {name for name, _ in twin.model.named_modules()}
    calls = [call for call in trace.calls if call.module is not None]
    names = [call.name if call.name in registered else type(call.module).__name__ for call in calls]
    assert names == [call.kind if call.name is None else call.name for call in twin.calls]
    for call, expected in zip(calls, twin.calls, strict=True):
        sides = ("grad_outputs", "grad_inputs", "grad_params")
        near = [*(getattr(expected, side) for side in sides), (expected.parent or expected).grad_outputs]
        size = largest(grad for grads in near for grad in grads.values()) if noise else 0
        tolerance["floor"] = floor + noise * size
        for side in sides:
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
        loss = step(twin.model)
    with gradtap.trace(model) as t:
        traced = outcome(model, step)
    torch.testing.assert_close(loss.detach(), plain[0], equal_nan=True, msg=lambda text: f"the twin's loss: {text}")
    assert_same_bits(traced, plain)
    assert_matches(t, twin, **tolerance)
    return t


def bend(grad):
    """A rewrite that is not linear, so that it shows whether a gradient was whole when it was rewritten."""
    return None if grad is None else grad * (1 + grad.abs() / (grad.abs().max() + 1e-30)) if grad.numel() else grad


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.set_materialize_grads(False)
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return bend(grad)


def bent(value, copies):
    def apply(tensor):
        if tensor.requires_grad and id(tensor) not in copies:
            new = Bent.apply(tensor)
            copies[id(tensor)] = (tensor, new, new.grad_fn)
        return copies[id(tensor)][1] if tensor.requires_grad else tensor

    return mapped(value, apply)


def bend_both_sides(module):
    copies = {}

    def leave(module, args, result):
        write_back(copies.values(), result)
        copies.clear()
        return bent(result, {})

    module.register_forward_pre_hook(lambda _, *arguments: bent(arguments, copies), with_kwargs=True)
    module.register_forward_hook(leave)


def check_rewrite(model, step, names, *, noise=0.0, **tolerance):
    """Hook both sides of these modules, and hold the result against a copy with a plain Function on each side."""
    import gradtap

    twin, hooked = copy.deepcopy(model), copy.deepcopy(model)
    for name in names:
        bend_both_sides(twin.get_submodule(name))

    def rule(side):
        return lambda call: {key: bend(grad) for key, grad in getattr(call, side).items() if grad is not None}

    with gradtap.hook(hooked, names, grad_output=rule("grad_outputs"), grad_input=rule("grad_inputs")) as handle:
        loss = outcome(hooked, step)[0]
    assert handle.count >= 2 * len(names)
    with without_recomputation():
        torch.testing.assert_close(loss, outcome(twin, step)[0])
    tolerance["floor"] = noise * largest(parameter.grad for parameter in twin.parameters())
    for (name, got), expected in zip(hooked.named_parameters(), twin.parameters(), strict=True):
        assert_same_gradient(got.grad, expected.grad, f"after a rewrite, the gradient of {name}", **tolerance)
