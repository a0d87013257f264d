"""Fused and composite functions, written out in ops that have rules.

Each takes the function's arguments by name. It returns NotImplemented for a form that it doesn't know.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradtap import _torch
from gradtap._ops import kinds, recurrent
from gradtap._ops.parts import PLAIN, Parts

Named = _torch.Kwargs
Result = Tensor | tuple[Tensor, Tensor | None] | NotImplementedType


def _normalised(x: Tensor, dims: list[int], eps: float, *, centre: bool = True) -> Tensor:
    wide = _torch.widened(x)
    if centre:
        wide = wide - wide.mean(dims, keepdim=True)
    y = wide / (wide.square().mean(dims, keepdim=True) + eps).sqrt()
    if y.dtype != x.dtype:
        y = y.to(x.dtype)
    return y


def _scaled(y: Tensor, args: Named, trailing: int = 0) -> Tensor:
    for name, combine in (("weight", torch.mul), ("bias", torch.add)):
        if (part := args.get(name)) is not None:
            y = combine(y, part.reshape(*part.shape, *[1] * trailing).to(y.dtype))
    return y


def _last(args: Named) -> list[int]:
    shape = args["normalized_shape"]
    if isinstance(shape, int):
        return [-1]
    return list(range(-len(shape), 0))


def _layer_norm(args: Named) -> Tensor:
    return _scaled(_normalised(args["input"], _last(args), args["eps"]), args)


def _rms_norm(args: Named) -> Tensor:
    x, eps = args["input"], args["eps"]
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _scaled(_normalised(x, _last(args), eps, centre=False), args)


def _group_norm(args: Named) -> Tensor:
    x = args["input"]
    groups = x.reshape(len(x), args["num_groups"], -1)
    return _scaled(_normalised(groups, [-1], args["eps"]).reshape(x.shape), args, x.ndim - 2)


def _instance_norm(args: Named) -> Tensor:
    x = args["input"]
    if not args["use_input_stats"]:
        return F.batch_norm(x, args["running_mean"], args["running_var"], args["weight"], args["bias"], eps=args["eps"])
    return _scaled(_normalised(x, list(range(2, x.ndim)), args["eps"]), args, x.ndim - 2)


def _batch_norm(args: Named) -> Tensor:
    x = args["input"]
    if not args["training"]:
        return NotImplemented
    return _scaled(_normalised(x, [0, *range(2, x.ndim)], args["eps"]), args, x.ndim - 2)


def _dim_and_unbiased(args: Named) -> tuple[int | list[int] | None, bool]:
    unbiased = args.get("unbiased", True)
    if not isinstance(unbiased, bool):  # x.var(1) fits the overload var(unbiased) too
        return unbiased, True
    return args.get("dim"), unbiased


def _var(args: Named) -> Tensor:
    if not args.keys() <= {"input", "dim", "unbiased", "correction", "keepdim"}:
        return NotImplemented
    x, correction = args["input"], args.get("correction")
    dim, unbiased = _dim_and_unbiased(args)
    if correction is None:
        correction = int(unbiased)
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=args.get("keepdim", False))
    return total / (x.numel() // total.numel() - correction)


def _std(args: Named) -> Tensor:
    variance = _var(args)
    if variance is NotImplemented:
        return variance
    return variance.sqrt()


def _with_mean(spread: Callable[[Named], Tensor], args: Named) -> Result:
    found = spread(args)
    if found is NotImplemented:
        return found
    dim, _ = _dim_and_unbiased(args)
    return found, args["input"].mean(dim, keepdim=args.get("keepdim", False))


def _length(x: Tensor, dim: int | list[int] | None, keepdim: bool = True) -> Tensor:
    return x.square().sum(dim, keepdim=keepdim).sqrt()


def _norm(args: Named) -> Tensor:
    order, dim = args.get("p", args.get("ord")), args.get("dim")
    # A matrix's 2-norm may be the spectral one.
    of_vectors = isinstance(dim, int) or len(dim or args["input"].shape) == 1
    known = all(name in ("input", "p", "ord", "dim", "keepdim") or value is None for name, value in args.items())
    if known and (order in (None, "fro") or (order == 2 and of_vectors)):
        return _length(args["input"], dim, args.get("keepdim", False))
    return NotImplemented


def _normalize(args: Named) -> Tensor:
    if args["p"] != 2:
        return NotImplemented
    return args["input"] / _length(args["input"], args["dim"]).clamp(min=args["eps"])


def _cosine_similarity(args: Named) -> Tensor:
    dim, eps = args["dim"], args["eps"]
    x, y = (part / _length(part, dim).clamp(min=eps) for part in torch.broadcast_tensors(args["x1"], args["x2"]))
    return (x * y).sum(dim)


def _glu(args: Named) -> Tensor:
    signal, gate = args["input"].chunk(2, args["dim"])
    return signal * gate.sigmoid()


def _added_elementwise(combine: Callable[[Tensor, Tensor], Tensor], args: Named) -> Tensor:
    return args["input"] + args["value"] * combine(args["tensor1"], args["tensor2"])


def _lerp(args: Named) -> Tensor:
    return (1 - args["weight"]) * args["input"] + args["weight"] * args["end"]


def _local_response_norm(args: Named) -> Tensor:
    x, size = args["input"], args["size"]
    squares = F.pad(x.square().movedim(1, -1), (size // 2, (size - 1) // 2))
    return x / (args["k"] + args["alpha"] * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** args["beta"]


def _added_product(args: Named) -> Tensor:
    offset, left, right = list(args.values())[:3]
    if offset.ndim == 1 and right.shape[1:] == offset.shape and args["beta"] == args["alpha"] == 1:
        return F.linear(left, right.T, offset)  # so that the offset is this layer's bias
    product = args["alpha"] * (left @ right)
    if args["beta"] == 0:
        return product
    return product + args["beta"] * offset


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, -math.inf)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    parts: Parts | None,
) -> tuple[Tensor, Tensor]:
    """The output and the weights. With no `parts`, a row that is masked throughout gives NaN, as a plain softmax does.

    It computes in float32 at least, as the fused kernels do: scores in half precision overflow, or lose the weights.
    """
    if scale is None:
        scale = query.shape[-1] ** -0.5
    with _without_autocast(query.device):
        scores = (_torch.widened(query) @ _torch.widened(key).mT) * scale
        if mask is None:
            weights = scores.softmax(-1)
        elif parts is None:
            weights = (scores + mask).softmax(-1)
        else:
            weights = parts.masked_softmax(scores, mask)
        if dropout:
            weights = F.dropout(weights, dropout)
        wide = _torch.widened(value)
        output = _cast(weights, wide.dtype) @ wide
    return _cast(output, value.dtype), weights


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if _torch.any_autocast() and torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _causal(query: Tensor, key: Tensor) -> Tensor:
    past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    return _additive(past, query.dtype)


def _attention(args: Named, parts: Parts = PLAIN) -> Tensor:
    query, key, value, mask = args["query"], args["key"], args["value"], args["attn_mask"]
    if args["enable_gqa"]:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, query.dtype)
    if args["is_causal"]:
        mask = _causal(query, key) if mask is None else _causal(query, key) + mask
    return _attend(query, key, value, mask, args["scale"], args["dropout_p"], parts)[0]


def _projected(args: Named, *, batched: bool) -> list[Tensor]:
    """The query, key and value after their input projections, with the batch axis first."""
    given = [args["query"], args["key"], args["value"]]
    given = [part.transpose(0, 1) if batched else part[None] for part in given]
    if args["use_separate_proj_weight"]:
        matrices = [args["q_proj_weight"], args["k_proj_weight"], args["v_proj_weight"]]
    else:
        matrices = args["in_proj_weight"].chunk(3)
    biases = [None] * 3
    if args["in_proj_bias"] is not None:
        biases = args["in_proj_bias"].chunk(3)
    return list(map(F.linear, given, matrices, biases))


def _joint_mask(args: Named, samples: int, sources: int, added: int, dtype: torch.dtype) -> Tensor | None:
    """The attention mask and the padding mask as one additive mask, which lets the `added` last keys through."""
    masks = []
    if (mask := args["attn_mask"]) is not None:
        if mask.ndim == 3:
            mask = mask.unflatten(0, (samples, args["num_heads"]))
        masks.append(mask)
    if (mask := args["key_padding_mask"]) is not None:
        masks.append(mask.reshape(samples, 1, 1, sources))
    if not masks:
        return None
    masks = [_additive(~mask, dtype) if mask.dtype == torch.bool else mask for mask in masks]
    return F.pad(functools.reduce(torch.add, masks), (0, added))


def _multi_head_attention(args: Named, parts: Parts = PLAIN) -> Result:
    has_static = args["static_k"] is not None or args["static_v"] is not None
    if has_static or (args["is_causal"] and args["attn_mask"] is None):
        return NotImplemented
    batched, heads = args["query"].ndim == 3, args["num_heads"]
    query, key, value = _projected(args, batched=batched)
    samples, sources = key.shape[:2]
    if args["bias_k"] is not None:
        key = torch.cat([key, args["bias_k"].expand(samples, 1, -1)], 1)
        value = torch.cat([value, args["bias_v"].expand(samples, 1, -1)], 1)
    if args["add_zero_attn"]:
        key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
    mask = _joint_mask(args, samples, sources, key.shape[1] - sources, query.dtype)
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query, key, value))
    dropout = 0
    if args["training"]:
        dropout = args["dropout_p"]
    if args["need_weights"]:
        mixed, weights = _attend(query, key, value, mask, None, dropout, None)
    else:
        if args["is_causal"] and args["key_padding_mask"] is None:  # PyTorch then trusts the hint over the mask
            mask = _causal(query, key)
        mixed = parts.fused(
            F.scaled_dot_product_attention,
            (query, key, value, mask, dropout),
            lambda: _attend(query, key, value, mask, None, dropout, parts)[0],
        )
    output = F.linear(mixed.transpose(1, 2).flatten(2), args["out_proj_weight"], args["out_proj_bias"])
    output = output.transpose(0, 1).contiguous() if batched else output[0]
    if not args["need_weights"]:
        return output, None
    if args["average_attn_weights"]:
        weights = weights.mean(1)
    if not batched:
        weights = weights[0]
    return output, _cast(weights, value.dtype)


OPENERS: dict[str, Callable[..., Any]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    "var": _var,
    "std": _std,
    "var_mean": functools.partial(_with_mean, _var),
    "std_mean": functools.partial(_with_mean, _std),
    "local_response_norm": _local_response_norm,
    "norm": _norm,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "glu": _glu,
    "lerp": _lerp,
    "addcmul": functools.partial(_added_elementwise, torch.mul),
    "addcdiv": functools.partial(_added_elementwise, torch.div),
    "addmm": _added_product,
    "baddbmm": _added_product,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head_attention,
    **recurrent.OPENERS,
}
# Those that a trace opens. They also take `Parts`.
IN_PARTS = {kind: OPENERS[kind] for kind in kinds.ATTENTION | kinds.RECURRENT}
