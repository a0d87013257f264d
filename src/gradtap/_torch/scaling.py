"""Which `GradScaler`, if any, scaled the running backward."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtap._errors import GradtapError
from gradtap._torch.internals import graph_task, unseen
from gradtap._torch.nodes import name_of, saved_tensors
from gradtap._torch.optimizers import live_scalers
from gradtap._torch.stack import engine_stack, running_backward

_LINEAR = {"add", "sub", "neg", "div", "sum", "mean", "stack", "cat", "clone", "to_copy", "view", "squeeze", "select"}
_UNKNOWN = (
    "The loss ends in a product with a constant while a GradScaler is in use, and whether that constant is its scale "
    "can't be told: PyTorch has freed it. Scale the loss in the function that calls backward, as in "
    "scaler.scale(loss).backward(), or pass retain_graph=True."
)
_MIXED = "A GradScaler scaled only a part of this loss, so its gradients have no one scale. Scale the whole loss."
_SEVERAL = "Several GradScalers with different scales are in use, and which one scaled this loss can't be told."
_last: tuple[tuple[int, ...], Tensor | None] = ((), None)


def loss_scale(roots: Sequence[Any] | None = None) -> Tensor | None:
    """The factor of the `GradScaler` that scaled these roots, or the running backward's. Raises if it can't be told.

    A scaler has no global accessor, and leaves only a product in the graph. That has the factor until it has run;
    from then on the evidence is the code that called the backward.
    """
    global _last
    if roots is None:
        roots = running.roots if (running := running_backward()) else ()
    key = (graph_task(), *map(id, roots))
    known = _last
    if key[0] < 0 or key != known[0]:
        with unseen():
            known = _last = key, _loss_scale([root.grad_fn for root in roots if isinstance(root, Tensor)])
    return known[1]


def _loss_scale(roots: list[Any]) -> Tensor | None:
    products, covered = _last_products(roots)
    factors = [saved_tensors(node) for node in products]
    if products and all(factors):
        places = {factor.data_ptr() for saved in factors for factor in saved if factor.numel() == 1}
        if exact := [scaler for scaler in _in_use(live_scalers()) if scaler._scale.data_ptr() in places]:
            return _one_scale(exact, covered)
    callers, origins = _callers(), []
    for frame in callers:
        try:
            origins.append(origin := _origin(frame.f_code, frame.f_lasti))
        except TypeError:  # dynamo's code has no hash
            origins.append(origin := _origin.__wrapped__(frame.f_code, frame.f_lasti))
        if origin.scales or "scale" in origin.names:
            named = _nearest_scalers([frame], origin.names)
            if named or (origin.scales and origin.certain):
                return _one_scale(_in_use(named or live_scalers()), covered or not products)
        if not origin.from_argument:
            break
    if not (products and covered and origins) or all(factors) or not _in_use(live_scalers()):
        return None
    # A trainer's plugin scales in one method, and calls backward in another.
    if not origins[0].products and (owned := _nearest_scalers(callers[:3], None, only="self")):
        return _one_scale(_in_use(owned), covered)
    if sum(origin.products for origin in origins) >= len(products) or "scale" in callers[0].f_code.co_names:
        return None  # the products are the code's own, or it scales other losses and not this one
    if _in_use(_nearest_scalers(callers[: len(origins)], None)):
        raise GradtapError(_UNKNOWN)
    return None


def _in_use(scalers: Iterable[Any]) -> list[Any]:
    return [scaler for scaler in scalers if getattr(scaler, "_scale", None) is not None]


def _one_scale(scalers: list[Any], covered: bool) -> Tensor | None:
    if scalers and not covered:
        raise GradtapError(_MIXED)
    if len(scalers) > 1 and len({float(scaler._scale) for scaler in scalers}) > 1:
        raise GradtapError(_SEVERAL)
    return scalers[0]._scale if scalers else None


def _last_products(roots: list[Any]) -> tuple[list[Any], bool]:
    """The products with a constant among the linear ops that end the graph, and whether every path has one."""
    products, covered = {}, True
    pending, seen = [(root, False) for root in roots], set()
    while pending:
        node, passed = item = pending.pop()
        if node is None or item in seen:
            continue
        seen.add(item)
        name, parents = name_of(node), [parent for parent, _ in node.next_functions]
        if name == "mul" and parents[1:] == [None]:
            products[node] = passed = True
        elif name not in _LINEAR and not (name == "mul" and None in parents):
            covered = covered and passed
            continue
        pending += [(parent, passed) for parent in parents]
    return list(products), covered


def _callers() -> list[FrameType]:
    """The code that started the backward, innermost first."""
    return [
        frame
        for frame in engine_stack()
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "gradtap")
        and frame.f_code.co_name != "__torch_function__"
    ]


class _Origin(NamedTuple):
    """What a function did to make the values that one of its statements uses."""

    scales: bool  # it called a method named `scale`
    certain: bool  # no branch was involved
    products: int
    names: frozenset[str]  # of the variables and attributes
    from_argument: bool


@functools.lru_cache(maxsize=256)
def _origin(code: CodeType, position: int) -> _Origin:
    """Reads the bytecode, since a prompt or `exec` leaves no source."""
    statements: list[list[dis.Instruction]] = [[]]
    for op in _instructions(code):
        if op.offset <= position:
            statements[-1].append(op)
            if op.opname.startswith(("STORE_", "POP_TOP")) and op.offset < position:
                statements.append([])
    wanted: set[str] = set()
    used: list[dis.Instruction] = []
    certain = True  # that a statement ran, so that earlier assignments to its variable don't count
    for statement in reversed(statements):
        stored = _names(statement[-1:], "STORE_")[:1]
        if statement is statements[-1] or wanted.intersection(stored):
            wanted.difference_update(stored if certain else ())
            wanted.update(_names(statement, "LOAD_"))
            used += statement
        certain = certain and not any(op.is_jump_target for op in statement)
    methods = {op.argval for op in used if op.opname == "LOAD_METHOD" or "NULL|self" in op.argrepr}
    products = sum(
        op.opname.endswith("_MULTIPLY") or (op.opname == "BINARY_OP" and op.argrepr in ("*", "*=")) for op in used
    )
    return _Origin(
        scales="scale" in methods,
        certain=certain,
        products=products,
        names=frozenset(_names(used, "LOAD_")),
        from_argument=bool(wanted.intersection(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for op in dis.get_instructions(code):
        if op.opname == "STORE_FAST_LOAD_FAST":  # it ends one statement and starts the next
            yield op._replace(opname="STORE_FAST", argval=op.argval[0])
            yield op._replace(opname="LOAD_FAST", argval=op.argval[1])
        else:
            yield op


def _names(ops: Iterable[dis.Instruction], kind: str) -> list[str]:
    values = [op.argval for op in ops if kind in op.opname and "CONST" not in op.opname]
    return [name for v in values for name in (v if isinstance(v, tuple) else [v]) if isinstance(name, str)]


def _nearest_scalers(stack: Sequence[FrameType], names: frozenset[str] | None, only: str = "") -> list[Any]:
    """The scalers that the nearest frame with any can name: by these names if given, else as any attribute."""
    for frame in stack:
        local = frame.f_locals
        variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        variables.update(local)
        if type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
            local.clear()  # before Python 3.13 it is a copy, which would keep this step's tensors into the next
        level = [value for name, value in variables.items() if (name == only if only else not names or name in names)]
        for _ in range(4 if names else 2):
            level = [value.__self__ if inspect.ismethod(value) else value for value in level]
            if found := [value for value in level if issubclass(type(value), torch.amp.GradScaler)]:
                return found
            tables = [table for value in level if type(table := getattr(value, "__dict__", None)) is dict]
            level = [value for table in tables for name, value in table.items() if not names or name in names]
    return []
