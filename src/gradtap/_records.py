"""What a trace records. Plain data: everything here is saved as it is, and analysis reads nothing else.

Records refer to each other by position in the lists of `TraceRecord`. Statistics are in true units.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

Side = Literal["grad_output", "grad_input", "grad_params", "tap"]
Severity = Literal["error", "warning", "note"]


class Stats(Struct, frozen=True, omit_defaults=True):
    numel: int
    mean: float
    var: float
    norm: float
    absmax: float
    zeros: int
    nonfinite: int
    dtype: str
    imag: float | None = None  # the imaginary part of a complex mean

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.numel) if self.numel else 0.0

    def times(self, factor: float) -> "Stats":
        if factor == 1:
            return self
        imag = None if self.imag is None else self.imag * factor
        spread = (self.var * factor * factor, self.norm * factor, self.absmax * factor)
        return Stats(self.numel, self.mean * factor, *spread, self.zeros, self.nonfinite, self.dtype, imag)

    def columns(self) -> dict[str, Any]:
        mean = self.mean if self.imag is None else complex(self.mean, self.imag)
        numbers = {"mean": mean, "var": self.var, "norm": self.norm, "absmax": self.absmax}
        # Always the same NaN object, so that equal rows compare equal.
        numbers = {key: number if number == number else math.nan for key, number in numbers.items()}
        return {"numel": self.numel, **numbers, "zeros": self.zeros, "nonfinite": self.nonfinite}


def joint_norm(parts: Iterable[Stats]) -> float:
    norms = [part.norm for part in parts]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def concatenate(parts: Sequence[Stats]) -> Stats:
    """The statistics of the tensors behind `parts`, laid end to end."""
    parts = [part for part in parts if part.numel] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    numel = sum(part.numel for part in parts)
    means = [complex(part.mean, part.imag) if part.imag is not None else part.mean for part in parts]
    mean = sum(m * (part.numel / numel) for m, part in zip(means, parts, strict=True))
    squares = sum(
        (part.var * (part.numel - 1) if part.numel > 1 else 0.0) + part.numel * abs(m - mean) * abs(m - mean)
        for m, part in zip(means, parts, strict=True)
    )
    peaks = [part.absmax for part in parts]
    return Stats(
        numel,
        mean.real,
        squares / (numel - 1),
        joint_norm(parts),
        math.nan if any(map(math.isnan, peaks)) else max(peaks),
        sum(part.zeros for part in parts),
        sum(part.nonfinite for part in parts),
        parts[0].dtype,
        mean.imag if isinstance(mean, complex) else None,
    )


class Site(Struct, frozen=True, omit_defaults=True):
    """A source line. Where it is a library's, `caller` is the user's nearest line."""

    file: str
    line: int
    function: str
    source: str = ""
    caller: "Site | None" = None

    @property
    def label(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Entry(Struct, omit_defaults=True):
    """One floating or complex tensor among a call's inputs, outputs or parameters."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool
    same_as: str | None = None  # the first key of a tensor that has several


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """Enough of a forward value to tell how far it is from another."""

    shape: tuple[int, ...]
    norm: float
    sketch: list[float]
    is_exact: bool = False  # integers or booleans, which no rounding changes


class ForwardRecord(Struct, omit_defaults=True):
    """What `compare` needs of a call's forward."""

    inputs: dict[str, Fingerprint] = {}
    outputs: dict[str, Fingerprint] = {}
    state: dict[str, Fingerprint] = {}  # the module's own parameters and buffers
    settings: dict[str, str] = {}  # its plain attributes, such as `eps`


class CallRecord(Struct, omit_defaults=True):
    name: str
    kind: Literal["module", "function", "tap"]
    type: str
    parent: int | None
    site: Site | None
    selected: bool
    inputs: list[Entry] = []
    outputs: list[Entry] = []
    params: list[Entry] = []
    passthrough: list[str] = []  # outputs that are the caller's own tensors, untouched
    no_grad: bool = False
    raised: bool = False
    closed: dict[str, str] = {}  # by "input" or "output", where no entry has a gradient: the object that hides one
    forward: ForwardRecord | None = None

    def entries(self, side: Side) -> list[Entry]:
        return self.inputs if side == "grad_input" else self.params if side == "grad_params" else self.outputs


class OpRecord(Struct, omit_defaults=True):
    name: str  # as the user wrote it
    kind: str  # the key in the tables of ops, shared by all spellings
    call: int | None
    site: Site | None
    facts: dict[str, float] = {}


class Value(Struct, omit_defaults=True):
    """A tensor in the graph: an op's result, or a leaf."""

    op: int | None = None
    name: str = ""
    parameter: bool = False
    hooked: bool = False  # a native tensor hook may have changed its gradient


class Sent(Struct, omit_defaults=True):
    """What one op sent back to one of its operands."""

    value: int
    stats: Stats
    position: int = -1


class OpBackward(Struct, omit_defaults=True):
    """One op's part in one backward pass."""

    op: int
    received: list[int] = []  # keys of `PassRecord.totals`
    sent: list[Sent] = []
    inner: list[int] = []  # those of `received` that are no result of the op, but values that its backward used
    by_time: list[float] = []  # of a fused recurrent layer: the norm of what it sent to each time step's input


class Opposed(Struct, frozen=True):
    """Of three or more shares of one gradient, the two that agree least."""

    ops: tuple[int, int]
    measure: Literal["correlation", "cosine"]
    value: float


class Gradient(Struct, omit_defaults=True):
    """The gradient of one entry of a call in one pass. An entry that none reached has no record."""

    side: Side
    key: str
    value: int
    stats: Stats | None = None
    unknown: str = ""  # why there are no statistics
    sketch: list[float] = []  # a seeded projection, which tells apart gradients with equal statistics


class Replacement(Struct, omit_defaults=True):
    side: Side
    key: str
    hook: str
    site: Site | None
    before: Stats | None
    after: Stats | None
    step: int = 0  # how many steps of the pass came before it


class TermRecord(Struct, omit_defaults=True):
    """A summand of the loss."""

    name: str
    plain_name: str  # by its tap, or its op and line: it quotes no source
    site: Site | None
    value: float | None = None  # with its weight


class Products(Struct, omit_defaults=True):
    """How the parts of one parameter's gradient lie to each other. Each list has an entry for each part."""

    squares: list[float]  # with itself
    with_whole: list[float]  # with the sum of all parts
    pairs: list[list[float]] = []  # of terms: with each other part


class SplitRecord(Struct, omit_defaults=True):
    """One pass's gradient of the parameters, divided into parts that sum to it."""

    by: Literal["samples", "terms"]
    terms: list[TermRecord] = []
    samples: int = 0
    has_rest: bool = False  # after the samples comes a part that belongs to none of them
    products: dict[str, Products] = {}  # by parameter, in the model's order
    aliases: dict[str, str] = {}  # the other names of a tied weight, each with its name in `products`
    noise_scale: float | None = None
    note: str = ""  # on what a sample is or how it was computed, where that is not plain
    refusal: str = ""  # why there are no parts, and what to try


class PassRecord(Struct, omit_defaults=True):
    site: Site | None
    function: Literal["backward", "grad"]
    partial: bool = False  # only the gradients of given inputs were asked for
    loss_scale: float = 1.0
    error: str = ""
    steps: list[OpBackward] = []  # in backward order
    totals: dict[int, Stats] = {}  # by value
    gradients: dict[int, list[Gradient]] = {}  # by call
    replaced: dict[int, list[Replacement]] = {}  # by call
    params: dict[str, Stats] = {}
    before_hooks: dict[int, Stats] = {}  # by value: the sum of its shares, where native hooks may then change it
    opposed: dict[int, Opposed] = {}  # by value
    seeded: list[int] = []  # values that backward was called on
    in_parts: list[int] = []  # values that several nested backward calls reached: `totals` has only the last part
    split: SplitRecord | None = None


class SavedStorage(Struct, omit_defaults=True):
    """A storage that the graph held for the backward, at the first op that saved it."""

    op: str
    call: int | None  # the innermost; None outside the model
    site: Site | None
    shape: tuple[int, ...]  # of the tensor that the op saved
    dtype: str
    bytes: int  # of the whole storage
    device: str = "cpu"
    is_part: bool = False  # that tensor is smaller than its storage
    passes: list[int] = []  # those whose graph held it


class Uncounted(Struct, frozen=True):
    """An op that may hold more than is on record."""

    op: str
    site: Site | None
    why: Literal["hidden", "packed"]  # PyTorch doesn't show it; a hook made it into something with no tensor


class MemoryRecord(Struct, omit_defaults=True):
    saved: list[SavedStorage] = []  # in the order of the forward, parameters aside
    uncounted: list[Uncounted] = []

    def of_pass(self, index: int) -> "MemoryRecord":
        """For a record that has only that pass."""
        return MemoryRecord(
            [structs.replace(each, passes=[0]) for each in self.saved if index in each.passes], self.uncounted
        )


class FindingRecord(Struct, omit_defaults=True):
    kind: str
    severity: Severity
    where: str
    site: Site | None
    cause: str
    affects: str = ""
    mend: str = ""
    related: list[tuple[str, Site]] = []
    backward: int | None = None
    step: int | None = None
    saved: list[str] = []  # files in a run's folder
    origin: str = ""  # the part of `cause` that names the micro-batch and the samples
    in_module: bool = False  # "loss" is then a module's name, and does not stand for the code outside the model
    # Where its evidence lies, as far as that is known.
    op: int | None = None  # at `site`, in the trace that found it
    optimizer: int | None = None
    rank: int | None = None
    quantity: str = ""  # in which the ranks differ


class TraceRecord(Struct, omit_defaults=True):
    calls: list[CallRecord] = []
    ops: list[OpRecord] = []
    values: list[Value] = []
    passes: list[PassRecord] = []
    findings: list[FindingRecord] = []
    notes: list[str] = []
    idle: dict[str, str] = {}  # modules that never ran, and why
    split_by: Literal["", "samples", "terms"] = ""
    is_numbered: bool = True  # False where only findings come of it, so that no one could look a number up
    memory: MemoryRecord | None = None  # None where it was not recorded

    def addresses(self) -> list[str]:
        """Each call's address. Taps count apart from calls."""
        if not self.is_numbered:
            return [call.name for call in self.calls]
        keys = [(call.kind == "tap", call.name) for call in self.calls]
        totals = Counter(keys)
        seen: Counter[tuple[bool, str]] = Counter()
        addresses = []
        for key in keys:
            addresses.append(key[1] if totals[key] == 1 else f"{key[1]}#{seen[key]}")
            seen[key] += 1
        return addresses

    def within(self, call: int) -> set[int]:
        """`call` and every call inside it."""
        inside = {call}
        for index in range(call + 1, len(self.calls)):
            if self.calls[index].parent in inside:
                inside.add(index)
        return inside
