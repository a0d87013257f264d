"""Runs a kept call again with a graph to its inputs, and none to its weights.

The backward is linear in its seed. So a seed on one sample or position shows, with no table of axes, which entries of
the input and of each op's operands that part of the output depends on.
"""

import collections
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from gradtap import _torch
from gradtap._calls import entries, feeds, source, state
from gradtap._calls.feeds import Args, Kwargs
from gradtap._calls.session import muted
from gradtap._capture import forcing
from gradtap._ops import kinds, spellings
from gradtap._ops.event import flatten
from gradtap._records import Site
from gradtap._torch.tensor_table import TensorTable


class CannotProbe(Exception):
    pass


@dataclass
class KeptCall:
    name: str
    module: nn.Module
    args: Args
    kwargs: Kwargs
    conditions: state.Conditions
    site: Site | None
    targets: list[Tensor]  # of the losses that followed
    loss_at: Site | None = None  # the first of those that took integers


@dataclass
class Source:
    """A floating input, or the embedding of some ids."""

    leaf: Tensor
    values: Tensor  # the input, or the ids


@dataclass(eq=False)
class Operand:
    shape: tuple[int, ...]
    maker: "RanOp | None"
    active: list[set[int]] | None = None  # by axis: the places that the latest seed's gradient reached


@dataclass(eq=False)
class RanOp:
    name: str
    kind: str
    site: Site | None
    weight: Tensor | None  # one of the model's own parameters that it took
    layer: nn.Module | None  # that it ran in, if that calls no others
    inputs: list[Operand]
    outputs: list[Operand]


class Probe(TorchFunctionMode):
    def __init__(self, originals: dict[int, Tensor]) -> None:
        super().__init__()
        self._originals = originals  # the parameters, by the ids of their stand-ins
        self._operands: TensorTable[Operand] = TensorTable()
        self._all: list[Operand] = []
        self._is_following = False
        self._random = torch.Generator().manual_seed(0)
        self.layer: nn.Module | None = None
        self.sources: list[Source] = []
        self.outputs: list[Tensor] = []  # that depend on a source; then the inputs of losses inside the model
        self.ops: list[RanOp] = []
        self.added_shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = []  # of a dependent tensor and a constant

    def enter_layer(self, module: nn.Module, *_: object) -> None:
        self.layer = module

    def leave_layer(self, *_: object) -> None:
        self.layer = None

    def source(self, value: Tensor, values: Tensor) -> Tensor:
        self.sources.append(Source(value.detach().clone().requires_grad_(), values.detach().clone()))
        copy = self.sources[-1].leaf.clone()
        self._meet(copy, None)
        return copy

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, spelled = kwargs or {}, spellings.spelling(func)
        if spelled.kind == "register_hook":  # it would tell the user of a backward that is not theirs
            return RemovableHandle(collections.OrderedDict())
        if forcing.asks_for_a_graph_again(spelled.kind, args):
            return None
        if spelled.kind in kinds.QUERIES or (spelled.attribute and spelled.kind not in kinds.VALUE_ATTRIBUTES):
            return func(*args, **kwargs)
        if not spelled.in_place and torch.is_grad_enabled():
            args, kwargs = self._with_own_aliases(args, kwargs)
        tensors = flatten(args, kwargs)
        inputs = [operand for tensor in tensors if (operand := self._operands.get(tensor)) is not None]
        with _torch.saving_directly():  # a checkpoint would recompute without this mode
            if spelled.kind == "batch_norm":
                result = _with_fixed_statistics(spellings.bind(func, args, kwargs))
            else:
                result = func(*args, **kwargs)
        if spelled.kind == "embedding" and not inputs and torch.is_grad_enabled():
            return self.source(result, next(tensor for tensor in tensors if not tensor.is_floating_point()))
        if inputs:
            self._note(spelled, tensors, inputs, args[0] if spelled.kind == "setitem" else result)
        return result

    def _with_own_aliases(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """So that an operand's gradient is this op's share, and not the sum over all that use the tensor."""
        aliases = {}
        for tensor in flatten(args, kwargs):
            operand = self._operands.get(tensor)
            if operand is not None and id(tensor) not in aliases and _torch.is_ordinary(tensor):
                aliases[id(tensor)] = alias = tensor.view_as(tensor)
                self._meet(alias, operand.maker)
        if not aliases:
            return args, kwargs
        return entries.copied((args, kwargs), lambda tensor: aliases.get(id(tensor), tensor))

    def _note(self, spelled: spellings.Spelling, tensors: list[Tensor], inputs: list[Operand], result: object) -> None:
        weight = next((self._originals[id(tensor)] for tensor in tensors if id(tensor) in self._originals), None)
        op = RanOp(spelled.name, spelled.kind, source.locate(), weight, self.layer, inputs, [])
        outputs = [tensor for tensor in flatten((result,), {}) if tensor.requires_grad]
        if spelled.in_place or not any(output is tensor for output in outputs for tensor in tensors):
            op.outputs = [self._meet(tensor, op) for tensor in outputs]
            self.ops.append(op)
        if spelled.kind in kinds.LOSSES and tensors[0].requires_grad:
            self.outputs.append(tensors[0])
        if spelled.kind == "add" and len(tensors) == 2 and tensors[0].requires_grad != tensors[1].requires_grad:
            dependent, constant = tensors if tensors[0].requires_grad else tensors[::-1]
            self.added_shapes.append((tuple(dependent.shape), tuple(constant.shape)))

    def _meet(self, tensor: Tensor, maker: RanOp | None) -> Operand:
        operand = Operand(_torch.shape(tensor), maker)

        def note(gradient: Tensor | None) -> None:
            if self._is_following and gradient is not None and _torch.is_ordinary(gradient):
                operand.active = active_places(gradient)

        if tensor.grad_fn is not None:
            tensor.register_hook(note)
        self._operands.set(tensor, operand)
        self._all.append(operand)
        return operand

    def gradient(self, output: Tensor, part: Tensor, source: Source, *, following: bool = False) -> Tensor | None:
        """At a source, of a random seed on the `part` of an output. With `following`, each operand notes its share."""
        noise = torch.randn(output.shape, generator=self._random, device="cpu") * part
        self._is_following = following
        for operand in self._all if following else ():
            operand.active = None
        (found,) = torch.autograd.grad(output, source.leaf, noise.to(output), retain_graph=True, allow_unused=True)
        if found is not None and not found.isfinite().all():
            raise CannotProbe("its gradient is not finite")
        return found if found is not None and found.any() else None


def active_places(gradient: Tensor) -> list[set[int]]:
    """By axis, the places that have more than rounding."""
    size = gradient.detach().abs().float()
    floor = float(size.max()) * (1e-4 if gradient.element_size() > 2 else 1e-2) if size.numel() else 0.0
    is_active = (size > floor).cpu()
    by_axis = (
        is_active.movedim(axis, 0).reshape(length, -1).any(1) for axis, length in enumerate(size.shape) if size.numel()
    )
    return [set(places.nonzero().flatten().tolist()) for places in by_axis]


def _with_fixed_statistics(named: dict[str, Any]) -> Tensor:
    """Batch norm mixes samples on purpose. This gives the same values, with the batch's statistics as constants."""
    x, mean, var = named["input"], named["running_mean"], named["running_var"]
    if named["training"]:
        var, mean = torch.var_mean(x.detach().float(), [0, *range(2, x.dim())], correction=0)
        like = x if named["weight"] is None else named["weight"]
        mean, var = mean.to(like.dtype), var.to(like.dtype)
    return nn.functional.batch_norm(x, mean, var, named["weight"], named["bias"], False, 0.0, named["eps"])


@contextlib.contextmanager
def probing(kept: KeptCall) -> Iterator[Probe]:
    """Inside, the call has run again. Its hooks don't fire, what it prints is dropped, and nothing it changes lasts."""
    module = kept.module
    members = _torch.members(module)
    if not all(map(_torch.is_ordinary, module.parameters())):
        raise CannotProbe("its parameters are sharded, or have no values")
    frozen = {id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in module.parameters()}
    probe = Probe({id(frozen[id(parameter)]): parameter for parameter in module.parameters()})
    saved = (
        state.Attributes(members, [kept.args, kept.kwargs], copies=True),
        state.StandIns(module, frozen),
        kept.conditions,
    )
    with contextlib.ExitStack() as stack:
        for context in (
            muted,
            _torch.eager,
            torch.enable_grad(),
            state.again(*saved),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            stack.enter_context(context)
        tables = set(_torch.HOOK_TABLES.values())
        stack.callback(state.put((vars(m), table, collections.OrderedDict()) for m in members for table in tables))
        _run(probe, kept)
        yield probe


def _run(probe: Probe, kept: KeptCall) -> None:
    copies: dict[int, Tensor] = {}
    for tensor in entries.tensors({"": (kept.args, kept.kwargs)}).values():
        is_source = tensor.is_floating_point() and tensor.dim() > 1 and _torch.is_ordinary(tensor)
        if id(tensor) not in copies:
            copies[id(tensor)] = probe.source(tensor, tensor) if is_source else tensor.detach().clone()
    args, kwargs = entries.copied((kept.args, kept.kwargs), lambda tensor: copies[id(tensor)])
    with _torch.with_torch_function(), feeds.every_module(probe.enter_layer, probe.leave_layer), probe:
        result = kept.module(*args, **kwargs)
    returned = [t for t in entries.entries({"": result}).values() if t.requires_grad and _torch.is_ordinary(t)]
    probe.outputs = [tensor for tensor in (*returned, *probe.outputs) if tensor.dim() and not tensor.is_complex()]
    functions = map(_torch.function_of, _torch.walk(tensor.grad_fn for tensor in probe.outputs))
    if any(function is not None and _torch.is_checkpoint(function) for function in functions):
        raise CannotProbe("a reentrant checkpoint allows no extra pass")
