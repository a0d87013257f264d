"""The lines of a run's files. JSON has no NaN or inf: each is written as null, and `infinite` says which were inf."""

import math

import msgspec
from msgspec import Struct, field

from gradtap._store.files import jsonable

FORMAT = "gradtap.run"
VERSION = 1
MARKER = "run.json"
FLOATS = ("mean", "var", "norm", "absmax", "weight_norm")
FOLDED = 8191  # entries of a folded gradient: a prime, so that a column of a weight is spread over all
Number = float | None


class Header(Struct, tag="header"):
    format: str
    version: int
    rank: int = 0
    world_size: int = 1
    batch: int = 0  # equal on ranks that see the same data
    batches: int = 1
    stage: int = 0  # this rank's place in a pipeline
    stages: int = 1
    time: float = 0.0
    resumes_at: int | None = None  # from this step on, what earlier attempts wrote no longer counts


class Part(Struct):
    """Of the gradient's norm, what lies in one kind of shard."""

    shard: str
    norm: Number
    numel: int
    applied: Number = None


class StepLine(Struct, tag="step", omit_defaults=True):
    step: int
    optimizer: int | None
    time: float
    loss: Number = None
    grad_norm: Number = None
    has_loss: bool = False
    numel: int = field(default=0, name="grad_numel")  # a name has one type in all kinds of line
    nonfinite: int = field(default=0, name="nonfinite_params")
    loss_scale: float = 1.0
    skipped: bool = False
    applied_norm: Number = None
    has_applied: bool = False
    clip: float = 0.0  # the norm to which DeepSpeed clips, in place of `applied_norm`
    lr: list[Number] = []  # by group
    parts: list[Part] = []
    left_out: list[str] = []  # sentences on what can't be known, each at its first step
    infinite: list[str] = []


class DeadUnits(Struct, omit_defaults=True):
    name: str
    units: int
    dead: int
    samples: int
    fired: int
    file: str = ""
    line: int = 0
    source: str = ""


class Input(Struct):
    """A floating argument of an outermost call."""

    module: str
    key: str
    rms: Number


class SplitLine(Struct, omit_defaults=True):
    """A step's gradient by term or by sample, over the optimizer's parameters and all micro-batches."""

    pairs: list[list[Number]]  # each term's product with each; for samples, only the square of their sum
    numel: int
    terms: list[str] = []
    plain_names: list[str] = []  # which quote no source
    overlap: list[list[Number]] = []  # of each term's square, the fraction on parameters that each other one reaches
    samples: int = 0
    squares: Number = 0.0  # of the samples' parts, summed


class SampleLine(Struct, tag="sample", omit_defaults=True):
    """One step's rows, as columns of equal length."""

    step: int
    optimizer: int | None
    name: list[str]
    kind: list[str]
    key: list[str]
    dtype: list[str]
    numel: list[int]
    mean: list[Number]
    var: list[Number]
    norm: list[Number]
    absmax: list[Number]
    zeros: list[int]
    nonfinite: list[int]
    weight_norm: list[Number]
    histogram: list[list[int]]  # the lowest power of ten, then a count for it and each next one
    shard: list[str] = []
    relus: list[DeadUnits] = []
    inputs: list[Input] = []
    estimated: list[int] = []  # the rows that come from a subset of their tensor
    split: SplitLine | None = None
    folded: list[bytes] = []  # with other ranks: the gradient of each row of `split.pairs`, folded, in float32
    infinite: list[str] = []


class Jump(Struct, array_like=True):
    """The norm of a parameter's gradient at a spike, and before."""

    name: str
    norm: float
    usual: float


class PartOfSpike(Struct):
    """From a rank that has only a part of the gradient, so that the reader can judge and word the whole."""

    factor: float  # the watch's `spike`
    clue: str
    jumps: list[Jump]


class FindingLine(Struct, tag="finding", omit_defaults=True):
    step: int
    optimizer: int | None
    finding: str  # its kind
    message: str
    record: str  # a `FindingRecord` as JSON text, so that table readers need not guess its types
    evidence: float = 0.0  # of the ranks that report one event, the one with the most is shown
    part: PartOfSpike | None = None


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # from a path that is not UTF-8
        return msgspec.json.encode(jsonable(msgspec.to_builtins(value)))


def infinite(name: str, value: Number) -> list[str]:
    """What to add to a line's `infinite` for this value: its name, with a minus for -inf."""
    if value == math.inf:
        return [name]
    if value == -math.inf:
        return [f"-{name}"]
    return []


def restored(value: Number, name: str, infinities: list[str]) -> float:
    """The number that a line's field stands for, given the line's `infinite`."""
    if value is not None:
        return value
    if name in infinities:
        return math.inf
    if f"-{name}" in infinities:
        return -math.inf
    return math.nan
