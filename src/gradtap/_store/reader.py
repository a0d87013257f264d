"""Reads a run's files, also while they are written.

Of a sampled step only the norms stay in memory. Its other columns are read from the file when they are needed.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy
from numpy.typing import NDArray

from gradtap._errors import GradtapError
from gradtap._records import FindingRecord
from gradtap._store import lines
from gradtap._store.files import check_version
from gradtap._store.lines import DeadUnits, FindingLine, Header, Input, Number, SampleLine, SplitLine, StepLine

Key = tuple[int, int | None]  # a step, and its optimizer
Series = tuple[str, str, str]  # name, kind and key
Floats = NDArray[numpy.float64]
Indices = NDArray[numpy.int_]
Mask = NDArray[numpy.bool_]
_LONGEST_HEADER = 4096  # bytes
_FILE = re.compile(r"rank(\d+)-(\d+)\.jsonl")
_SAMPLE = b'{"type":"sample"'
_EMPTY = msgspec.Raw(b"[]")


@dataclass(frozen=True, eq=False)
class RowLayout:
    """What a sampled step's rows are. Most sampled steps of a run share one."""

    series: list[Series]
    dtypes: list[str]
    shards: list[str]


@dataclass(slots=True)
class SampledRows:
    layout: RowLayout
    columns: dict[str, Floats]
    relus: list[DeadUnits]
    histograms: list[list[int]] | None = None
    inputs: list[Input] = field(default_factory=list)
    estimated: frozenset[Series] = frozenset()


@dataclass(slots=True)
class Stored:
    """A sampled step's norms, and where in a file its whole line is."""

    brief: SampledRows
    path: Path
    offset: int
    length: int
    split: SplitLine | None = None


@dataclass
class RankLog:
    steps: dict[Key, tuple[Header, StepLine]] = field(default_factory=dict)
    samples: dict[Key, Stored] = field(default_factory=dict)
    findings: list[tuple[FindingLine, FindingRecord]] = field(default_factory=list)


class _Brief(msgspec.Struct):
    step: int
    optimizer: int | None
    name: msgspec.Raw
    kind: msgspec.Raw
    key: msgspec.Raw
    dtype: msgspec.Raw
    norm: list[Number]
    shard: msgspec.Raw = _EMPTY
    relus: list[DeadUnits] = []
    inputs: list[Input] = []
    split: SplitLine | None = None
    infinite: list[str] = []


class _Folded(msgspec.Struct):
    folded: list[bytes] = []


class _Numbers(msgspec.Struct):
    numel: list[int]
    mean: list[Number]
    var: list[Number]
    norm: list[Number]
    absmax: list[Number]
    zeros: list[int]
    nonfinite: list[int]
    weight_norm: list[Number]
    estimated: list[int] = []
    infinite: list[str] = []


_decode_brief = msgspec.json.Decoder(_Brief).decode
_decode_numbers = msgspec.json.Decoder(_Numbers).decode
_decode_whole = msgspec.json.Decoder(SampleLine).decode
_decode_other = msgspec.json.Decoder(StepLine | FindingLine).decode


def files(folder: Path, rank: int | None = None) -> list[Path]:
    found = [(match, path) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))]
    return sorted((path for match, path in found if rank in (None, int(match[1]))), key=segment_of)


def segment_of(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def is_run_file(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name)) or path.name == lines.MARKER


def _check_header(content: bytes, path: Path) -> None:
    try:
        document = msgspec.json.decode(content)
    except (msgspec.DecodeError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != lines.FORMAT:
        raise GradtapError(f"{path} is not a file of a gradtap run. Give each run a folder of its own.")
    check_version(document.get("version"), lines.VERSION, str(path))


def check_marker(folder: Path) -> None:
    with open(folder / lines.MARKER, "rb") as file:
        _check_header(file.read(_LONGEST_HEADER), folder / lines.MARKER)


def header_of(path: Path) -> Header | None:
    """None if it is not whole or can't be read."""
    with open(path, "rb") as file:
        try:
            return msgspec.json.decode(file.readline(_LONGEST_HEADER), type=Header)
        except (msgspec.DecodeError, RecursionError):
            return None


def ends(headers: dict[Path, Header]) -> dict[Path, float]:
    """For each file, the step from which on a later attempt has taken its place."""

    def is_later(path: Path, than: Path) -> bool:
        new, old = headers[path], headers[than]
        if new.rank == old.rank:
            return segment_of(path) > segment_of(than)
        # A rank that the later attempt lacks, or that died before it wrote. Those of one attempt agree in both.
        is_other_attempt = (new.resumes_at, new.world_size) != (old.resumes_at, old.world_size)
        return is_other_attempt and new.time > old.time and than in last_of_rank

    last_of_rank = set({headers[path].rank: path for path in sorted(headers, key=segment_of)}.values())
    by_rank = defaultdict(list)
    for path, header in headers.items():
        if header.resumes_at is not None:
            by_rank[header.rank].append((header.resumes_at, path))
    first = by_rank[min(by_rank)] if by_rank else []
    return {
        path: min((step for step, later in (*by_rank[header.rank], *first) if is_later(later, path)), default=math.inf)
        for path, header in headers.items()
    }


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ranks: dict[int, RankLog] = {}
        self.headers: list[Header] = []
        self.damaged = 0  # lines, not counting a last one that is still being written
        self.restarts: set[int] = set()  # the first step of each later attempt
        self.dropped: set[int] = set()  # steps of attempts that a later one took again
        self.is_mixed = False  # two jobs wrote at one time
        self.left_out: dict[str, int] = {}  # why some rows are missing, with the first step
        self._last_times: dict[int, float] = {}  # by rank
        self._layouts: dict[tuple[bytes, ...], RowLayout] = {}
        try:
            paths = files(folder)
            if (folder / lines.MARKER).exists():
                check_marker(folder)
            elif not paths:
                raise GradtapError(f"{folder} holds no gradtap run. Make one with gradtap.watch(model, path).")
            last_steps = ends({path: header for path in paths if (header := header_of(path))})
            for path in paths:
                self._read(path, last_steps.get(path, math.inf))
        except OSError as error:
            raise GradtapError(f"Can't read the run in {folder}: {error.strerror}.") from None

    def _read(self, path: Path, end: float) -> None:
        with open(path, "rb", buffering=1 << 20) as file:
            first = file.readline(_LONGEST_HEADER)
            if not first.endswith(b"\n") and len(first) < _LONGEST_HEADER:  # the header is still being written
                return
            if lines.FORMAT.encode() not in first and (self.folder / lines.MARKER).exists():
                self.damaged += 1  # a machine that crashes can leave a file of zeros
                return
            _check_header(first, path)
            try:
                header = msgspec.json.decode(first, type=Header)
            except msgspec.ValidationError as error:
                raise GradtapError(f"{path} has a damaged header: {error}.") from None
            log, offset, steps = self.ranks.get(header.rank) or RankLog(), len(first), []
            for line in file:
                if line.endswith(b"\n") and len(line) > 1:
                    try:
                        steps += self._take(log, header, line, path, offset, end)
                    except (ValueError, IndexError, KeyError, msgspec.DecodeError, RecursionError):
                        self.damaged += 1
                offset += len(line)
        kept = [step for step in steps if step.step < end]
        self.dropped.update(step.step for step in steps[len(kept) :])
        if kept or log.findings or end == math.inf:
            self.headers.append(header)
            self.ranks[header.rank] = log
        if steps and header.rank in self._last_times:
            self.is_mixed = self.is_mixed or steps[0].time < self._last_times[header.rank]
            self.restarts.update(step.step for step in kept[:1] if step.step)
        if steps:
            self._last_times[header.rank] = steps[-1].time

    def _take(self, log: RankLog, header: Header, line: bytes, path: Path, offset: int, end: float) -> list[StepLine]:
        """It gives the line if it is a step's. A step that a resumed run took again replaces the earlier one."""
        if line.startswith(_SAMPLE):
            brief = _decode_brief(line)
            layout = self._layout(brief)
            norms = SampledRows(layout, _arrays(brief, ("norm",), layout), brief.relus, None, brief.inputs)
            if brief.split is not None:
                _check_split(brief.split)
            if brief.step < end:
                log.samples[brief.step, brief.optimizer] = Stored(norms, path, offset, len(line), brief.split)
        elif isinstance(record := _decode_other(line), StepLine):
            if record.step < end:
                log.steps[record.step, record.optimizer] = (header, record)
                log.samples.pop((record.step, record.optimizer), None)
                for why in record.left_out:
                    self.left_out.setdefault(why, record.step)
            return [record]
        elif record.step < end:
            log.findings.append((record, msgspec.json.decode(record.record, type=FindingRecord)))
        return []

    def _layout(self, brief: _Brief) -> RowLayout:
        raw = tuple(map(bytes, (brief.name, brief.kind, brief.key, brief.dtype, brief.shard)))
        if (layout := self._layouts.get(raw)) is None:
            names, kinds, keys, dtypes, shards = (msgspec.json.decode(column, type=list[str]) for column in raw)
            shards = shards or [""] * len(names)
            if not len(names) == len(dtypes) == len(shards):
                raise ValueError("its columns differ in length")
            layout = self._layouts[raw] = RowLayout(list(zip(names, kinds, keys, strict=True)), dtypes, shards)
        return layout


def _arrays(line: _Brief | _Numbers | SampleLine, names: tuple[str, ...], layout: RowLayout) -> dict[str, Floats]:
    columns = {name: numpy.array(getattr(line, name), dtype=numpy.float64) for name in names}
    if any(len(column) != len(layout.series) for column in columns.values()):
        raise ValueError("its columns differ in length")
    for mark in line.infinite:
        name, _, row = mark.lstrip("-").partition(".")
        if name in columns:
            columns[name][int(row)] = -numpy.inf if mark.startswith("-") else numpy.inf
    return columns


def _check_split(split: SplitLine) -> None:
    terms, parts = len(split.terms), len(split.terms) or 1
    is_square = {len(split.pairs), *map(len, split.pairs), *map(len, split.overlap)} == {parts}
    if not (is_square and len(split.overlap) == len(split.plain_names) == terms):
        raise ValueError("its split does not have a number for each part")


@contextlib.contextmanager
def _line_of(stored: Stored) -> Iterator[bytes]:
    try:
        with open(stored.path, "rb", buffering=0) as file:
            file.seek(stored.offset)
            yield file.read(stored.length)
    except (OSError, ValueError, IndexError, msgspec.DecodeError) as error:
        raise GradtapError(f"{stored.path} is damaged, or has changed since the run was opened: {error}.") from None


def complete(stored: Stored, *, histograms: bool) -> SampledRows:
    """Read all of a sampled step's columns."""
    layout = stored.brief.layout
    with _line_of(stored) as content:
        line: SampleLine | _Numbers = (_decode_whole if histograms else _decode_numbers)(content)
        rows = SampledRows(
            layout, _arrays(line, ("numel", "zeros", "nonfinite", *lines.FLOATS), layout), stored.brief.relus
        )
        rows.estimated = frozenset(layout.series[row] for row in line.estimated)
        if isinstance(line, SampleLine):
            if len(line.histogram) != len(line.norm):
                raise ValueError("its columns differ in length")
            rows.histograms = line.histogram
    return rows


def folded(stored: Stored) -> Floats:
    """A row for each part of its split."""
    assert stored.split is not None
    with _line_of(stored) as content:
        joined = b"".join(msgspec.json.decode(content, type=_Folded).folded)
        return numpy.frombuffer(joined, "<f4").astype(numpy.float64).reshape(len(stored.split.pairs), lines.FOLDED)


def decades(histogram: list[int]) -> Iterator[tuple[int, int]]:
    """Each power of ten that has entries, and how many."""
    return ((histogram[0] + place, count) for place, count in enumerate(histogram[1:]) if count)
