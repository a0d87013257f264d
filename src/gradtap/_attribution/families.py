"""Sorts torch functions into families, each of which takes one rule in a method's table.

An operand is live if it depends on the inputs. The family depends on that too: a product with a constant is linear.
"""

from collections.abc import Callable
from typing import Any, Literal

Family = Literal[
    "linear",  # with no constant term
    "affine",
    "batch_norm",  # with running statistics
    "dense",
    "convolution",
    "relu",
    "capped_relu",
    "activation",  # any other elementwise function of one live operand
    "product",  # elementwise, of two live operands
    "quotient",
    "bilinear",  # a matrix product of two live operands
    "largest",  # max-pool and its like
    "smallest",
    "larger",  # elementwise, of two live operands
    "smaller",
    "sorted",
    "softmax",
    "log_softmax",
    "logsumexp",
    "unknown",
]


def _kinds(words: str) -> frozenset[str]:
    """`{n}` stands for each number of spatial dimensions."""
    return frozenset(word.format(n=n) for word in words.split() for n in (1, 2, 3))


CASTS = _kinds("to type type_as float double half bfloat16 long int cpu cuda clone contiguous")
MOVES = _kinds(
    """view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose t T mT movedim
    expand expand_as broadcast_to repeat tile repeat_interleave index select narrow index_select gather take
    take_along_dim split split_with_sizes tensor_split hsplit vsplit dsplit chunk unbind flip fliplr flipud roll rot90
    diagonal as_strided unfold pixel_shuffle pixel_unshuffle channel_shuffle masked_select"""
)
LINEAR = (
    CASTS
    | MOVES
    | _kinds(
        """neg positive sum mean cumsum diff trace tril triu diag diag_embed fold avg_pool{n}d adaptive_avg_pool{n}d
        interpolate max_unpool{n}d dropout dropout{n}d embedding broadcast_tensors atleast_{n}d real copy_slices
        pack_padded_sequence pad_packed_sequence requires_grad"""
    )
)
JOINS = _kinds("cat stack hstack vstack dstack")
AFFINE = _kinds(
    """where masked_fill masked_scatter pad constant_pad_nd setitem copy fill zero index_put index_add index_copy
    index_fill scatter_add slice_scatter select_scatter pad_sequence alpha_dropout"""
)
ACTIVATIONS = _kinds(
    """leaky_relu prelu elu selu celu gelu silu mish softplus softsign softshrink hardshrink tanhshrink threshold
    hardtanh hardswish hardsigmoid sigmoid log_sigmoid logit tanh sinh cosh asinh acosh atanh sin cos tan asin acos
    atan exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square reciprocal pow abs erf erfc erfinv clamp clamp_min
    clamp_max nan_to_num sign round floor ceil trunc"""
)
CONVOLUTIONS = _kinds("conv{n}d conv_transpose{n}d")
SPATIAL = CONVOLUTIONS | _kinds("avg_pool{n}d adaptive_avg_pool{n}d max_pool{n}d adaptive_max_pool{n}d interpolate")
MATRIX_PRODUCTS = _kinds("linear matmul mm bmm mv dot inner outer tensordot einsum")

_FIXED: dict[str, Family] = {
    **dict.fromkeys(LINEAR, "linear"),
    **dict.fromkeys(AFFINE, "affine"),
    **dict.fromkeys(_kinds("max_pool{n}d adaptive_max_pool{n}d amax"), "largest"),
    **dict.fromkeys(_kinds("sort topk kthvalue median"), "sorted"),
    "amin": "smallest",
    "relu": "relu",
    "relu6": "capped_relu",
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "logsumexp": "logsumexp",
}


def family_of(kind: str, live: list[int], count: int, argument: Callable[[str], Any]) -> Family:
    """`live` has positions among the call's `count` tensors. `argument` gives one by name, or None, and is slow."""

    def is_live(name: str) -> bool:
        return getattr(argument(name), "requires_grad", False)

    alone = len(live) == 1
    if kind in _FIXED:
        return _FIXED[kind]
    if kind in ("add", "sub"):
        return "affine" if alone else "linear"
    if kind in JOINS:
        return "linear" if len(live) == count else "affine"
    if kind == "mul":
        return "linear" if alone else "product"
    if kind == "div" and argument("rounding_mode") is None:
        return "linear" if not is_live("other") else "activation" if alone else "quotient"
    if kind in MATRIX_PRODUCTS or kind in CONVOLUTIONS:
        if len(live) > 2 or (live[-1] > 0 and is_live("bias")):
            return "unknown"
        if not alone:
            return "bilinear"
        if kind == "einsum" and count != 2:
            return "linear"
        return "convolution" if kind in CONVOLUTIONS else "dense"
    if kind in ("addmm", "baddbmm") and alone:
        return "affine"
    if kind == "batch_norm" and live == [0] and not argument("training"):
        return "batch_norm"
    if kind in ("max", "maximum", "min", "minimum"):
        if count == 1:
            return "largest" if kind == "max" else "smallest"
        return "activation" if alone else "larger" if kind.startswith("max") else "smaller"
    if kind in ("hardtanh", "clamp", "clamp_min") and count == 1:
        low, high = map(argument, ("min_val", "max_val") if kind == "hardtanh" else ("min", "max"))
        if low == 0:
            return "relu" if high is None else "capped_relu"
    if kind == "scatter" and argument("reduce") is None:
        return "affine"
    return "activation" if kind in ACTIVATIONS and alone else "unknown"
