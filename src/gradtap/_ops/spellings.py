"""Torch functions: which spellings are one function, and what their arguments are called."""

import functools
import inspect
from typing import Any, NamedTuple

import torch

from gradtap._ops.signature import Signature
from gradtap._torch import AnyFunction, Args, Kwargs

# Operators and synonyms, after the underscores of `__add__` and `add_` are gone.
_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["rsub", "isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "rtruediv", "itruediv", "rdiv", "idiv", "divide", "true_divide"], "div"),
    **dict.fromkeys(["floordiv", "rfloordiv", "ifloordiv"], "floor_divide"),
    **dict.fromkeys(["mod", "rmod", "imod"], "remainder"),
    **dict.fromkeys(["rpow", "ipow"], "pow"),
    **dict.fromkeys(["rmatmul", "imatmul"], "matmul"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tan", "cosh", "sinh", "tanh", "tan2")},
    **{f"max_pool{n}d_with_indices": f"max_pool{n}d" for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d_with_indices": f"adaptive_max_pool{n}d" for n in (1, 2, 3)},
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "fix": "trunc",
    "expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "moveaxis": "movedim",
    "vector_norm": "norm",
    "safe_softmax": "softmax",
    "getitem": "index",
}
_REFLECTED = frozenset(f"__r{name}__" for name in ("sub", "truediv", "div", "floordiv", "mod", "pow", "matmul"))
_IN_PLACE = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
) | {"__setitem__"}

# Fused and composite functions, and the functions that they run out of a mode's sight.
HIDDEN_IN = {
    "multi_head_attention_forward": {"linear", "softmax", "matmul", "bmm", "dropout", "scaled_dot_product_attention"},
    "scaled_dot_product_attention": {"softmax", "matmul", "dropout"},
    "lstm": {"lstm_cell", "sigmoid", "tanh", "linear"},
    "lstm_cell": {"sigmoid", "tanh", "linear"},
    "gru": {"gru_cell", "sigmoid", "tanh", "linear"},
    "gru_cell": {"sigmoid", "tanh", "linear"},
    "rnn_tanh": {"rnn_tanh_cell", "tanh", "linear"},
    "rnn_tanh_cell": {"tanh", "linear"},
    "rnn_relu": {"rnn_relu_cell", "relu", "linear"},
    "rnn_relu_cell": {"relu", "linear"},
    "cross_entropy": {"log_softmax", "nll_loss"},
    "binary_cross_entropy_with_logits": {"sigmoid", "log_sigmoid"},
    "glu": {"sigmoid"},
    "gumbel_softmax": {"softmax"},
    "softmin": {"softmax"},
    "tanhshrink": {"tanh"},
}


BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Spelling(NamedTuple):
    name: str  # as users write it: `relu_`
    kind: str  # shared by all spellings: `relu`
    in_place: bool
    reflected: bool  # `2 - x` arrives as `(x, 2)`
    attribute: bool  # read or set, as `x.T` is


@functools.lru_cache(maxsize=4096)
def spelling(function: AnyFunction) -> Spelling:
    raw = getattr(function, "__name__", type(function).__name__).split(".")[0]
    if raw in ("__get__", "__set__"):
        owner = function.__self__  # type: ignore[attr-defined]
        name = getattr(owner, "__name__", None) or owner.fget.__name__
        kind = name if raw == "__get__" else f"set_{name}"
        return Spelling(name, kind, in_place=False, reflected=False, attribute=True)
    in_place = raw in _IN_PLACE or (raw.endswith("_") and not raw.endswith("__"))
    if raw in ("__float__", "__int__", "__bool__", "__complex__", "__index__", "__array__"):
        return Spelling(raw.strip("_"), raw, in_place=False, reflected=False, attribute=False)
    bare = raw.strip("_").removeprefix("special_").removeprefix("linalg_")
    kind = _SYNONYMS.get(bare, bare)
    name = kind if raw.endswith("__") else bare
    if in_place and kind != "setitem":
        name += "_"
    return Spelling(name, kind, in_place, reflected=raw in _REFLECTED, attribute=False)


def is_torch_function(candidate: object) -> bool:
    if not callable(candidate) or isinstance(candidate, type | torch.nn.Module):
        return False
    home = getattr(getattr(candidate, "__objclass__", candidate), "__module__", None) or ""
    return home.split(".")[0] in ("torch", "_operator")


@functools.lru_cache(maxsize=1024)
def signatures(kind: str) -> tuple[Signature, ...]:
    """The ways to call a function, with the names that its documentation uses."""
    found = []
    packet: Any = getattr(torch.ops.aten, kind, None)
    if not hasattr(packet, "overloads"):
        return ()
    for overload in packet.overloads():
        arguments = getattr(packet, overload)._schema.arguments
        if any(argument.is_out for argument in arguments) or not any("Tensor" in str(a.type) for a in arguments):
            continue
        names = {argument: "input" if argument.name == "self" else argument.name for argument in arguments}
        found.append(
            Signature(
                tuple(names[argument] for argument in arguments if not argument.kwarg_only),
                keyword_only=tuple(names[argument] for argument in arguments if argument.kwarg_only),
                defaults={names[a]: a.default_value for a in arguments if a.has_default_value()},
            )
        )
    return tuple(found)


def bind(function: AnyFunction, args: Args, kwargs: Kwargs) -> Kwargs:
    """A torch function's arguments by name. The first is `input`, also for a method."""
    spelled = spelling(function)
    if spelled.reflected:
        args = args[::-1]
    if spelled.kind == "where" and not inspect.isbuiltin(function) and len(args) > 1:
        args = (args[1], args[0], *args[2:])  # x.where(condition, y)
    if inspect.isfunction(function) and "Tensor" not in function.__qualname__:
        signature = Signature.of(function)
        if signature.positional:
            return signature.bind(args, kwargs, defaults=True)
    for signature in signatures(spelled.kind):
        named = signature.bind(args, kwargs, defaults=True)
        if named.keys() == {*signature.positional, *signature.keyword_only}:
            return named
    return Signature(("input",)).bind(args, kwargs)
