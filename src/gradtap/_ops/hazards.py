"""Where ops give NaN or inf, in their value or in their slope, and the usual fix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradtap._ops import facts, kinds
from gradtap._ops.event import OpEvent
from gradtap._words import number, share


class Points(NamedTuple):
    operand: Tensor
    singular: Tensor  # a mask of its entries


@dataclass(frozen=True)
class Hazard:
    find: Callable[[OpEvent], Points | None]
    edge: float | None  # the absolute value at which the domain ends
    at_edge: str  # completes "sqrt was given 0 in 3 of 8 entries, and ..."
    beyond: str  # the same, for any other values
    mend: str
    operand: str = ""  # as in "div was given a divisor of 0"

    def cause(self, name: str, facts: facts.Facts) -> str:
        low, high = number(facts["low"] + 0.0), number(facts["high"] + 0.0)  # so that -0 reads as 0
        given = low if low == high else f"{low} to {high}"
        entries = share(facts["singular"], facts["among"])
        if facts["singular"] == facts["among"]:
            entries = f"all {facts['among']:,.0f} entries" if facts["among"] > 1 else "its one entry"
        is_at_edge = abs(facts["low"]) == abs(facts["high"]) == self.edge
        return (
            f"{name} was given {self.operand}{given} in {entries}, and {self.at_edge if is_at_edge else self.beyond}."
        )


def _where(test: Callable[[Tensor], Tensor]) -> Callable[[OpEvent], Points | None]:
    return lambda op: Points(op.inputs[0], test(op.inputs[0]))


def _divisor(op: OpEvent) -> Points | None:
    divisor = op.args[0] if op.spelled.reflected else op.argument(1, "other")
    if not isinstance(divisor, Tensor):
        if divisor:
            return None
        divisor = torch.zeros(())
    return Points(divisor, divisor == 0)


def _base(op: OpEvent) -> Points | None:
    exponent = op.argument(1, "exponent")
    if op.spelled.reflected or not isinstance(base := op.args[0], Tensor):
        return None
    if isinstance(exponent, Tensor) or exponent != int(exponent):
        return Points(base, base <= 0)
    if exponent < 0:
        return Points(base, base == 0)
    return None


def _origin(op: OpEvent) -> Points:
    both = (op.inputs[0] == 0) & (op.inputs[1] == 0)
    return Points(op.inputs[0].expand_as(both), both)


def _too_large(op: OpEvent) -> Points:
    x = op.inputs[0]
    largest_exponent = torch.tensor(torch.finfo(x.dtype).max).double().log().item()
    return Points(x, x > largest_exponent)


_POSITIVE = "Keep its input above zero, as with x.clamp_min(1e-12)."
_INSIDE = "Keep its input inside the interval, as with x.clamp(-1 + 1e-6, 1 - 1e-6)."
_STEEP = "its slope there is infinite"
_INFINITE = "its value there is infinite"
_BELOW_ZERO = "it has no real value below zero"
_LOG = Hazard(
    _where(lambda x: x <= 0),
    0,
    _INFINITE,
    _BELOW_ZERO,
    f"{_POSITIVE} After a softmax or sigmoid, use log_softmax or logsigmoid.",
)
_ARC = Hazard(_where(lambda x: x.abs() >= 1), 1, _STEEP, "it has no real value beyond ±1", _INSIDE)
_AT_ORIGIN = Hazard(
    _origin, 0, "its slope there is 0/0", "", "Add a small eps to one operand.", operand="two operands of "
)
_EXP = Hazard(
    _too_large,
    None,
    "",
    "that overflows",
    "Subtract the maximum first, or use softmax, logsumexp or softplus, which do.",
)
_DIVISOR = "Add an eps to the divisor, or clamp it away from zero."

HAZARDS = {
    "sqrt": Hazard(
        _where(lambda x: x <= 0),
        0,
        _STEEP,
        _BELOW_ZERO,
        "Add an eps under the root, as in (x.clamp_min(0) + 1e-12).sqrt(); for a distance, use "
        "torch.linalg.vector_norm.",
    ),
    "rsqrt": Hazard(_where(lambda x: x <= 0), 0, _INFINITE, _BELOW_ZERO, _POSITIVE),
    **dict.fromkeys(["log", "log2", "log10"], _LOG),
    "log1p": Hazard(
        _where(lambda x: x <= -1),
        None,
        "",
        "it is finite only above -1",
        "Keep its input above -1, as with x.clamp_min(-1 + 1e-6).",
    ),
    **dict.fromkeys(["acos", "asin", "atanh", "erfinv"], _ARC),
    "acosh": Hazard(
        _where(lambda x: x <= 1), None, "", "its slope is finite only above 1", "Use x.clamp_min(1 + 1e-6)."
    ),
    "logit": Hazard(
        _where(lambda x: (x <= 0) | (x >= 1)), None, "", "it is finite only between 0 and 1", "Pass eps=1e-6."
    ),
    "reciprocal": Hazard(_where(lambda x: x == 0), 0, _INFINITE, "", _POSITIVE),
    "div": Hazard(_divisor, 0, "the quotient there is not finite", "", _DIVISOR, operand="a divisor of "),
    "pow": Hazard(_base, None, "", "this power or its slope is not finite there", _POSITIVE, operand="a base of "),
    **dict.fromkeys(["atan2", "hypot"], _AT_ORIGIN),
    **dict.fromkeys(["exp", "expm1"], _EXP),
}

# Causes that no single entry shows.
OTHER_CAUSES = {
    **dict.fromkeys(
        ["std", "var"],
        ("It is taken over a single entry, or over equal ones.", "Use (x.var(correction=0) + 1e-12).sqrt()."),
    ),
    "mean": ("It is the mean of no entries, or of entries whose sum overflows.", "Skip an empty selection."),
    **dict.fromkeys(
        ["cross_entropy", "nll_loss"],
        (
            "Every target is ignored or has no weight, so the mean is 0/0.",
            "Skip such a batch, or sum and divide yourself.",
        ),
    ),
    **dict.fromkeys(
        ["svd", "eigh", "eig"],
        ("Its slope is infinite where two singular values or eigenvalues are equal.", "Perturb the matrix a little."),
    ),
    **dict.fromkeys(
        kinds.NORMALISATIONS | {"normalize"},
        (
            "The spread that it divides by is zero, or negative in a running statistic.",
            "Use an eps that the dtype holds.",
        ),
    ),
    "ctc_loss": ("A target is too long for its input, so it has no alignment.", "Pass zero_infinity=True."),
}

# Ops that hand on a mask's deliberate -inf, and those that consume it.
CARRY_MASKS = (
    kinds.RESHAPES
    | kinds.CASTS
    | kinds.COPIES
    | kinds.SELECTIONS
    | kinds.SPLITS
    | kinds.JOINS
    | kinds.ROUTERS
    | kinds.CLAMPS
) | {*"add sub mul div neg masked_fill where triu tril pad setitem copy fill detach data baddbmm scatter".split()}  # noqa: SIM905
CARRY_MASKS |= {"log_softmax", "logsumexp", "logaddexp", "maximum", "minimum", "sort", "index_put", "fill_diagonal"}
SOFTMAXES = kinds.ATTENTION | {"softmax", "log_softmax", "logsumexp", "cross_entropy", "gumbel_softmax"}
SELECTORS = kinds.SELECTIONS | {"where", "masked_fill", "nan_to_num", "nansum", "nanmean", "setitem"}


def singular_points(op: OpEvent) -> facts.Facts:
    """Call it before the op: an in-place form overwrites its input."""
    hazard = HAZARDS.get(op.kind)
    if hazard is None:
        return {}

    def count(op: OpEvent) -> facts.Facts:
        points = hazard.find(op)
        if points is None or not points.singular.any():
            return {}
        values = points.operand[points.singular]
        return {
            "singular": values.numel(),
            "among": points.singular.numel(),
            "low": values.min().item(),
            "high": values.max().item(),
        }

    return facts.run(count, op)
