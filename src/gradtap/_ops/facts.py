"""The forward numbers that an op's reason needs. Each finder is a pass or two over a tensor that is still hot.

A finder gives `UNUSUAL` for arguments that the reason's formula doesn't cover, and the reason then makes no claim.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._measure.stats import count_nonzero, unit_peaks
from gradtap._ops import kinds, loss_facts
from gradtap._ops.event import OpEvent
from gradtap._ops.reasons import ADDED_INTO, FAKE_QUANTISERS, UNUSUAL, WRITTEN_INTO

Facts = dict[str, float]
Finder = Callable[[OpEvent], Facts]

SATURATED = 0.01  # of an activation's largest slope


def _rms(tensor: Tensor) -> float:
    dtype = torch.float64 if tensor.numel() < 64 else None
    return torch.linalg.vector_norm(tensor, dtype=dtype).item() / math.sqrt(tensor.numel())


def _count(mask: Tensor) -> float:
    return float(count_nonzero(mask))


def _has_usual_order(op: OpEvent) -> bool:
    """Not so in `torch.div(1, x)` or `torch.sub(other=a, input=b)`. Reasons tell operands by their order."""
    is_reflected = op.spelled.reflected or op.function is torch.rsub
    return op.argument(0, "input") is op.inputs[0] and not (is_reflected and len(op.inputs) > 1)


def _operands(op: OpEvent) -> Facts:
    """The size of each operand of a product or quotient, or the constant in its place."""
    if op.kwargs.get("rounding_mode"):
        return {"rounds": 1.0}
    if not _has_usual_order(op):
        return UNUSUAL
    other = op.argument(1, "other")
    facts: Facts = {}
    if isinstance(other, int | float):
        facts["constant"] = float(other)
        if op.spelled.reflected:
            facts.update(reflected=1.0, rms0=_rms(op.inputs[0]))
        return facts
    for position, operand in enumerate(op.inputs[:2]):
        # A factor's size matters to the gradient of the other one; a divisor's to both.
        other_needs_grad = op.slots[1 - position] is not None
        if other_needs_grad or (op.kind == "div" and position == 1):
            if not (operand.is_floating_point() or operand.is_complex()):
                operand = operand.float()
            facts[f"rms{position}"] = _rms(operand)
    return facts


def _sum_terms(op: OpEvent) -> Facts:
    if len(op.args) > 2 or not _has_usual_order(op):
        return UNUSUAL
    facts = {"alpha": float(op.kwargs.get("alpha", 1)), "terms": float(len(op.inputs))}
    if len(op.inputs) == 2:
        facts["same"] = op.slots[0] is op.slots[1]
    if op.spelled.reflected or op.function is torch.rsub:
        facts["reflected"] = 1.0
    return facts


def _relu(op: OpEvent) -> Facts:
    output = op.outputs[0]
    facts = {"entries": float(output.numel()), "blocked": output.numel() - _count(output)}
    if output.dim() > 1:
        peaks = unit_peaks(output)
        facts.update(units=peaks.numel(), dead=_count(peaks <= 0), samples=output.numel() // peaks.numel())
    return facts


def _squashing(op: OpEvent) -> Facts:
    output = op.outputs[0].float()
    if op.kind == "sigmoid":
        slope, top = (1 - output).mul_(output), 0.25
    else:
        slope, top = 1 - output * output, 1.0
    return {"entries": slope.numel(), "slope": slope.mean().item(), "saturated": _count(slope < SATURATED * top)}


def _negatives(op: OpEvent) -> Facts:
    values = op.inputs[0]
    facts = {"entries": float(values.numel()), "negative": _count(values <= 0)}
    if op.kind == "leaky_relu":
        facts["slope"] = float(op.argument(1, "negative_slope", 0.01))
    if op.kind in ("softplus", "celu") and op.argument(1, "beta", op.kwargs.get("alpha", 1)) <= 0:
        return UNUSUAL
    return facts


def _clamp(op: OpEvent) -> Facts:
    if op.kind == "clamp_max":
        low, high = None, op.argument(1, "max")
    elif op.kind == "hardtanh":
        low, high = op.argument(1, "min_val", -1.0), op.argument(2, "max_val", 1.0)
    elif op.kind == "relu6":
        low, high = 0.0, 6.0
    else:
        low, high = op.argument(1, "min"), op.argument(2, "max")
    values = op.inputs[0]
    bounds = [bound for bound in (low, high) if bound is not None]
    if any(op.slots[1:]) or (len(bounds) == 2 and torch.as_tensor(low >= high).any()):
        return UNUSUAL
    blocked = 0.0
    if low is not None:
        blocked += _count(values < low)
    if high is not None:
        blocked += _count(values > high)
    on_bound = sum(_count(values == bound) for bound in bounds)
    entries = torch.broadcast_shapes(*(tensor.shape for tensor in op.inputs)).numel()
    if op.kind in ("hardtanh", "relu6"):
        return {"entries": entries, "blocked": blocked + on_bound}
    return {"entries": entries, "blocked": blocked, "on_bound": on_bound}


def _softmax(op: OpEvent) -> Facts:
    dim = op.argument(1, "dim")
    if dim is None:  # torch's own guess
        dim = 0 if op.inputs[0].dim() in (0, 1, 3) else 1
    peaks = op.outputs[0].amax(dim)
    return {"rows": peaks.numel(), "saturated": _count(peaks > 1 - SATURATED), "peak": peaks.float().mean().item()}


def _sizes(op: OpEvent) -> Facts:
    return {"inputs": op.inputs[0].numel(), "outputs": op.outputs[0].numel(), "operands": len(op.inputs)}


def _copies(op: OpEvent) -> Facts:
    is_uneven = op.kind == "repeat_interleave" and len(op.inputs) > 1
    return _sizes(op) | UNUSUAL if is_uneven else _sizes(op)


def _winners(op: OpEvent) -> Facts:
    """Those that return no index share the gradient among the entries that tie."""
    facts, values = _sizes(op), op.inputs[0]
    if op.kind in ("amax", "amin"):
        best = getattr(values, op.kind)(op.argument(1, "dim", ()), keepdim=True)
        facts["winners"] = _count(values == best)
    elif op.kind in ("max", "min") and len(op.inputs) == len(op.outputs) == 1:
        facts["winners"] = _count(values == op.outputs[0])
    return facts


def _mask(op: OpEvent) -> Facts:
    position = next(i for i, tensor in enumerate(op.inputs) if tensor.dtype in (torch.bool, torch.uint8))
    return {"selected": _count(op.inputs[position]) / op.inputs[position].numel()}


def _dropout(op: OpEvent) -> Facts:
    if not op.argument(2, "training", op.kwargs.get("train", True)):
        return UNUSUAL
    return {"p": float(op.argument(1, "p", 0.5))}


def _normalisation(op: OpEvent) -> Facts:
    values = op.inputs[0]
    if op.kind in ("batch_norm", "instance_norm"):
        if not op.argument(5, "training", op.kwargs.get("use_input_stats", op.kind == "instance_norm")):
            return {"training": 0.0}
    eps = op.argument({"rms_norm": 3, "layer_norm": 4, "group_norm": 4}.get(op.kind, 7), "eps")
    if eps is None:
        eps = torch.finfo(_torch.widened(values).dtype).eps if op.kind == "rms_norm" else 1e-5
    if eps < 0:
        return UNUSUAL
    # As (a, groups, b), where each group is normalised over a and b.
    if op.kind in ("layer_norm", "rms_norm"):
        shape = op.argument(1, "normalized_shape")
        groups = values.reshape(1, -1, shape if isinstance(shape, int) else math.prod(shape))
    elif op.kind == "batch_norm":
        groups = values.reshape(*values.shape[:2], -1)
    else:
        per_sample = op.argument(1, "num_groups") if op.kind == "group_norm" else values.shape[1]
        groups = values.reshape(1, len(values) * per_sample, -1)
    groups = _torch.widened(groups)
    size = groups.numel() // groups.shape[1]
    if op.kind != "rms_norm":
        groups = groups - groups.mean((0, 2), keepdim=True)
    variances = torch.linalg.vector_norm(groups, dim=2).square().sum(0) / size
    return {"group": size, "eps": eps, "eps_share": (eps / (variances + eps)).mean().item()}


def _norm(op: OpEvent) -> Facts:
    order = op.argument(1, "p", op.kwargs.get("ord"))
    if op.function is torch.linalg.norm and order is not None:
        dim = op.argument(2, "dim")
        axes = op.inputs[0].dim() if dim is None else torch.as_tensor(dim).numel()
        if axes == 2 and order != "fro":  # a norm of a matrix
            return UNUSUAL
    return {} if order in (None, 2, "fro") else UNUSUAL


def _unit_length(op: OpEvent) -> Facts:
    lengths = torch.linalg.vector_norm(op.inputs[0], dim=op.argument(2, "dim", 1))
    if op.argument(1, "p", 2) != 2 or (lengths < op.argument(3, "eps", 1e-12)).any():
        return UNUSUAL
    return {}


def _embedding(op: OpEvent) -> Facts:
    if op.function is not torch.nn.functional.embedding or op.kwargs.get("scale_grad_by_freq"):
        return UNUSUAL
    return {} if op.kwargs.get("padding_idx") is None else {"padding": 1.0}


def _embedding_bag(op: OpEvent) -> Facts:
    is_linear = op.kwargs.get("mode") in ("sum", "mean") and op.kwargs.get("max_norm") is None
    return {} if is_linear and not op.kwargs.get("scale_grad_by_freq") else UNUSUAL


def _scatter(op: OpEvent) -> Facts:
    """Whether it adds to the entries, or replaces them."""
    if op.kind == "index_put":
        return {"adds": bool(op.argument(3, "accumulate"))}
    if op.kind in ("scatter", "scatter_reduce"):
        reduce = op.argument(4, "reduce")
        if reduce is None or (reduce in ("add", "sum") and op.kwargs.get("include_self", True)):
            return {"adds": reduce is not None}
        return UNUSUAL
    return {"adds": op.kind in ADDED_INTO} if op.kwargs.get("alpha", 1) == 1 else UNUSUAL


def _fake_quantisation(op: OpEvent) -> Facts:
    values = op.inputs[0]
    if op.kind == "fake_quantize_per_tensor_affine":
        (scale, zero, low, high), axis = op.args[1:], 0
    elif op.kind == "fake_quantize_per_channel_affine":
        scale, zero, axis, low, high = op.args[1:]
    elif op.args[2].item():  # fused with an observer, which has just set the scale
        scale, zero, _, low, high, axis = op.args[5:11]
    else:
        return UNUSUAL
    shape = [-1 if place == axis % values.dim() else 1 for place in range(values.dim())]
    scale, zero = (torch.as_tensor(part, device=values.device).reshape(shape) for part in (scale, zero))
    if zero.is_floating_point():
        return UNUSUAL
    levels = (values * (1 / scale)).round() + zero
    return {"entries": values.numel(), "blocked": _count((levels < low) | (levels > high))}


def _gumbel(op: OpEvent) -> Facts:
    return {"tau": op.argument(1, "tau", 1), "hard": op.argument(2, "hard", False)}


def time_steps(op: OpEvent) -> Facts:
    if isinstance(op.args[1], Tensor) and not op.args[1].is_floating_point():  # a packed sequence's batch sizes
        return {"steps": len(op.args[1]), "both_ways": op.args[8]}
    axis = int(op.args[8])  # batch_first
    return {"steps": op.args[0].shape[axis], "time_axis": axis, "both_ways": op.args[7]}


def _power(op: OpEvent) -> Facts:
    exponent = op.argument(1, "exponent")
    if isinstance(exponent, int | float) and exponent and not op.spelled.reflected:
        return {"exponent": float(exponent)}
    return {}


_BEFORE: dict[str, Finder] = {  # an in-place form would overwrite what these read
    **dict.fromkeys(["mul", "div"], _operands),
    **dict.fromkeys(["add", "sub"], _sum_terms),
    **dict.fromkeys([*kinds.SMOOTH_RELUS, "leaky_relu"], _negatives),
    **dict.fromkeys(kinds.CLAMPS, _clamp),
    **dict.fromkeys(["where", "masked_fill"], _mask),
    **dict.fromkeys(kinds.DROPOUTS, _dropout),
    **dict.fromkeys(kinds.NORMALISATIONS, _normalisation),
    **dict.fromkeys([*kinds.LOSSES, "kl_div"], loss_facts.find),
    **dict.fromkeys(ADDED_INTO | WRITTEN_INTO, _scatter),
    **dict.fromkeys(kinds.RECURRENT_LAYERS, time_steps),
    "norm": _norm,
    "normalize": _unit_length,
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "gumbel_softmax": _gumbel,
    "pow": _power,
}
_AFTER: dict[str, Finder] = {
    "relu": _relu,
    **dict.fromkeys(["sigmoid", "tanh"], _squashing),
    "softmax": _softmax,
    **dict.fromkeys(["sum", "mean", *kinds.SELECTIONS, *kinds.JOINS], _sizes),
    **dict.fromkeys(kinds.COPIES, _copies),
    **dict.fromkeys(kinds.ROUTERS, _winners),
    **dict.fromkeys(FAKE_QUANTISERS, _fake_quantisation),
}


def run(finder: Finder | None, op: OpEvent, failed: Facts | None = None) -> Facts:
    if finder is None:
        return {}
    # Reducing a DTensor could start a collective, and the reasons are worded for real numbers.
    if any(_torch.is_dtensor(tensor) or tensor.is_complex() for tensor in op.inputs):
        return dict(failed or {})
    try:
        return {key: float(number) for key, number in finder(op).items()}
    except Exception:  # empty, sparse, nested or meta tensors, or bad arguments that torch will report
        return dict(failed or {})


def before(op: OpEvent) -> Facts:
    facts = run(_BEFORE.get(op.kind), op, UNUSUAL)
    if (op.spelled.in_place or op.kwargs.get("inplace")) and (base := _torch.base(op.inputs[0])) is not None:
        # Autograd takes a write to a view as one to its base, whose gradient is the one that is measured.
        facts.update(size=float(op.inputs[0].numel()), base=float(base.numel()))
    return facts


def after(op: OpEvent) -> Facts:
    return run(_AFTER.get(op.kind), op, UNUSUAL)
