"""Measures tensors where they are, and later brings all results to the host in one transfer.

Use it inside `_torch.unseen`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._measure import device, moments, sketches, stats
from gradtap._records import Stats, concatenate

# How many entries are measured at once on a device. Above the most, float32 could not count them.
_LEAST_ROOM, _MOST_ROOM = 1 << 17, 1 << 24
_SHARE = 32  # the room is one such part of the largest thing that is known to be on the device
Array = numpy.ndarray
_NONE = numpy.empty(0)


def on_host(tensor: Tensor) -> bool:
    """Whether reading a value costs no transfer."""
    return tensor.is_cpu


class Reading:
    """One tensor's statistics, and a few of its entries. On a device they are there after the next `collect`."""

    __slots__ = ("dtype", "implicit", "parts", "picked", "repeats", "sample_of", "stands_for")

    def __init__(self, dtype: str, stored: int, repeats: int, implicit: int) -> None:
        """The tensor has `stored` entries that each come `repeats` times, and `implicit` zeros besides."""
        self.dtype, self.repeats, self.implicit = dtype, repeats, implicit
        self.stands_for = stored * repeats  # how many entries the picked ones do
        self.sample_of = 0  # if the tensor is a subset of a larger one: that one's size
        self.parts: tuple[Stats, ...] = ()  # unlike a list, it is nothing for the collector to visit
        self.picked: Array = _NONE

    @staticmethod
    def complete(measured: Stats, picked: Array = _NONE) -> "Reading":
        reading = Reading(measured.dtype, measured.numel, 1, 0)
        reading.parts, reading.picked = (measured,), picked
        return reading

    @staticmethod
    def merged(readings: Sequence["Reading"]) -> "Reading":
        """Of their tensors laid end to end, in no more memory than one takes."""
        whole = Reading.complete(concatenate([reading.stats() for reading in readings]))
        some = [reading for reading in readings if len(reading.picked)]
        whole.stands_for = sum(reading.stands_for for reading in some)
        if some:
            picked = numpy.concatenate([reading.picked for reading in some])
            weights = [numpy.full(len(reading.picked), reading.stands_for / len(reading.picked)) for reading in some]
            count = min(len(picked), 4 * moments.SAMPLE)
            marks = (numpy.arange(count) + 0.5) * whole.stands_for / count
            whole.picked = picked[numpy.concatenate(weights).cumsum().searchsorted(marks)]
        return whole

    def stats(self) -> Stats:
        if len(self.parts) == self.repeats == 1 and not (self.implicit or self.sample_of):
            return self.parts[0]
        parts = list(self.parts)
        if self.repeats > 1:
            parts = [stats.repeated(part, self.repeats) for part in parts]
        if self.implicit:
            parts = [*parts, Stats(self.implicit, 0.0, 0.0, 0.0, 0.0, self.implicit, 0, self.dtype)]
        whole = concatenate(parts)
        return stats.extrapolated(whole, self.sample_of) if self.sample_of else whole


class Fetched:
    """A few numbers, there after the next `collect`."""

    __slots__ = ("values",)
    values: Array

    def __float__(self) -> float:
        return float(self.values[0])


class _Kind(NamedTuple):
    """Pieces that agree in all this are measured as the rows of one matrix."""

    device: torch.device
    dtype: torch.dtype
    numel: int
    first_pick: int
    stride: int


class Meter:
    def __init__(self, *, picks_entries: bool = False) -> None:
        """`picks_entries` for a histogram: each reading then has some, evenly spread."""
        self._picks_entries = picks_entries
        self._waiting: list[tuple[list[Tensor], Callable[[Array], None]]] = []
        self._pieces: dict[_Kind, list[tuple[Reading, Tensor]]] = defaultdict(list)
        self._room = _LEAST_ROOM
        self._held = 0  # entries of pieces
        self._is_steady = False  # whether the tensors stay as they are until they are measured
        self._afterwards: list[Callable[[], None]] = []
        self._float64: dict[torch.device, bool] = {}

    def make_room_for(self, entries: int) -> None:
        """So many entries are on the device anyway, so temporaries of a small part of that do no harm."""
        self._room = min(_MOST_ROOM, max(self._room, entries // _SHARE))

    def measure(self, tensor: Tensor) -> Reading | None:
        """None for a tensor whose values can't be read, as on the meta device."""
        if tensor.is_meta:
            return None
        if self._picks_entries and on_host(tensor) and (quick := _in_one_pass(tensor)) is not None:
            return quick
        if tensor.requires_grad:
            tensor = tensor.detach()
        if type(tensor) is not Tensor and _torch.is_wrapper(tensor := _torch.local(tensor)):
            try:
                return Reading.complete(stats.of(tensor))
            except Exception:  # a subclass implements only the ops that it needs
                return None
        if on_host(tensor) or tensor.is_complex() or not tensor.numel():
            return self._measure_at_once(tensor)
        return self._measure_in_pieces(tensor)

    def measure_all(self, tensors: Sequence[Tensor]) -> list[Reading | None]:
        """As `measure_real` of each, with fewer copies."""
        quick = (
            each_in_one_pass([(tensor, None) for tensor in tensors]) if self._picks_entries else [None] * len(tensors)
        )
        self._is_steady = True
        try:
            return [reading or self.measure_real(tensor) for reading, tensor in zip(quick, tensors, strict=True)]
        finally:
            self._is_steady = False
            self._measure_pieces(leaving=0)

    def _measure_in_pieces(self, tensor: Tensor) -> Reading:
        values, repeats, implicit = stats.distinct_values(tensor)
        numel = values.numel()
        if not numel:  # a sparse tensor of zeros
            return Reading.complete(stats.of(tensor))
        reading = Reading(stats.dtype_name(tensor.dtype), numel, repeats, implicit)
        self.make_room_for(numel)
        stride, start = _stride(numel), 0
        for piece in stats.pieces(values, self._room):
            kind = _Kind(piece.device, piece.dtype, piece.numel(), -start % stride, stride)
            start += kind.numel
            if piece.numel() < numel or 2 * numel > self._room:  # in order, as the picked entries must be
                self._measure_rows(kind, [reading], _flat_copy(piece, device.working_dtype(piece))[None])
                continue
            is_own = self._is_steady and piece.dim() == 1
            self._pieces[kind].append((reading, piece if is_own else _flat_copy(piece, piece.dtype)))
            self._held += numel
            if self._held >= self._room:
                self._measure_pieces(leaving=self._room - 1)
        return reading

    def _measure_at_once(self, tensor: Tensor) -> Reading:
        reading = Reading.complete(stats.of(tensor))
        if self._picks_entries:
            reading.picked, reading.stands_for = _picked_at_once(tensor)
        return reading

    def when_known(self, reading: Reading, use: Callable[[Stats], None]) -> None:
        """Hand over a reading's statistics: now if they are there, else at the next `collect`."""
        if reading.parts:
            use(reading.stats())
        else:
            self._afterwards.append(lambda: use(reading.stats()))

    def sketch(self, tensor: Tensor, use: Callable[[list[float]], None]) -> None:
        """Hand over the tensor's sketch, likewise."""
        projected = sketches.project(tensor)
        if isinstance(projected, Tensor) and not on_host(projected):
            self._wait([projected], lambda values: use(values.tolist()))
        else:
            use(projected.tolist())

    def measure_real(self, tensor: Tensor) -> Reading | None:
        """For a run's rows, whose columns are real and add up over ranks: of a complex tensor, the magnitudes.

        None for a tensor with no entries, or one that is a term of a sum which the ranks have yet to take.
        """
        if type(tensor) is not Tensor:
            if _torch.shard_of(tensor) is None:
                return None
            tensor = _torch.local(tensor)
        if not tensor.numel():
            return None
        if not tensor.is_complex():
            return self.measure(tensor)
        reading = self.measure(tensor.detach().abs())
        if reading is not None:
            reading.dtype = stats.dtype_name(tensor.dtype)
        return reading

    def fetch(self, tensor: Tensor) -> Fetched:
        fetched = Fetched()
        values = _torch.local(tensor).detach()
        if type(values) is not Tensor:
            fetched.values = numpy.array([value.item() for value in values.reshape(-1)], float)
        elif on_host(values):
            fetched.values = numpy.array(values.reshape(-1).tolist(), float)
        else:
            values = values.to(device.working_dtype(values), copy=True)
            self._wait([values], functools.partial(setattr, fetched, "values"))
        return fetched

    def norms(self, tensors: Sequence[Tensor]) -> Fetched:
        """The norm of each, in one pass. It is not finite just where an entry is not."""
        flat = _dense(tensors)
        fetched = Fetched()
        if all(map(on_host, flat)):
            fetched.values = _host_norms(flat)
            return fetched
        fetched.values = numpy.zeros(len(flat))
        for (where, _), places in _by_kind(flat).items():
            if where not in self._float64:
                self._float64[where] = device.has_float64(where)
            group = [torch.view_as_real(flat[i].resolve_conj()) if flat[i].is_complex() else flat[i] for i in places]
            if on_host(group[0]):
                fetched.values[places] = _host_norms(group)
            elif self._float64[where]:
                norms = _torch.norms_of(group, 2, dtype=torch.float64)
                self._wait([torch.stack(norms)], functools.partial(fetched.values.__setitem__, places))
            else:
                self._norms_in_pieces(group, places, fetched)
        return fetched

    def _norms_in_pieces(self, tensors: list[Tensor], places: list[int], fetched: Fetched) -> None:
        def deliver(place: int, factors: Array) -> None:
            norms = (factors[::2] * factors[1::2]).tolist()
            fetched.values[place] = math.nan if math.isnan(sum(norms)) else math.hypot(*norms)

        for tensor, place in zip(tensors, places, strict=True):
            factors = [each for piece in stats.pieces(tensor, self._room) for each in device.norm_factors(piece)]
            self._wait(factors, functools.partial(deliver, place))

    def peaks(self, tensors: Sequence[Tensor]) -> Fetched:
        """The largest magnitude in each."""
        flat, fetched = _dense(tensors), Fetched()
        fetched.values = numpy.zeros(len(flat))
        for places in _by_kind(flat).values():
            peaks = torch.stack(_torch.norms_of([flat[place] for place in places], math.inf))
            self._wait([peaks.to(device.working_dtype(peaks))], functools.partial(fetched.values.__setitem__, places))
        return fetched

    def is_free(self) -> bool:
        """Whether `collect` would cost no transfer."""
        return not (self._pieces or self._waiting)

    def collect(self) -> None:
        self._measure_pieces(leaving=0)
        waiting, self._waiting = self._waiting, []
        if waiting:
            values, starts = _in_one_transfer([tensors for tensors, _ in waiting])
            with numpy.errstate(all="ignore"):
                for (tensors, deliver), start in zip(waiting, starts, strict=True):
                    deliver(values[start : start + sum(tensor.numel() for tensor in tensors)].copy())
        afterwards, self._afterwards = self._afterwards, []
        for use in afterwards:
            use()

    def _wait(self, tensors: list[Tensor], deliver: Callable[[Array], None]) -> None:
        """`deliver` will get their values end to end. They must have one device and dtype."""
        if on_host(tensors[0]):
            deliver(numpy.array([value for tensor in tensors for value in tensor.reshape(-1).tolist()], float))
        else:
            self._waiting.append((tensors, deliver))

    def _measure_pieces(self, *, leaving: int) -> None:
        """The largest group first, since each costs the same number of launches."""
        while self._held > leaving:
            kind = max(self._pieces, key=lambda kind: kind.numel * len(self._pieces[kind]))
            readings, pieces = zip(*self._pieces.pop(kind), strict=True)
            self._held -= kind.numel * len(pieces)
            rows = torch.stack(pieces)
            del pieces
            self._measure_rows(kind, list(readings), rows.to(device.working_dtype(rows)))

    def _measure_rows(self, kind: _Kind, readings: list[Reading], rows: Tensor) -> None:
        if self._picks_entries and kind.first_pick < kind.numel:
            picked = rows[:, kind.first_pick :: kind.stride].clone(memory_format=torch.contiguous_format)
            self._wait([picked], functools.partial(_deal_entries, readings))
        self._wait(device.row_sums(rows), functools.partial(_deal_stats, readings, kind.numel))


def _flat_copy(piece: Tensor, dtype: torch.dtype) -> Tensor:
    return piece.to(dtype, copy=True, memory_format=torch.contiguous_format).view(-1)


def _by_kind(tensors: list[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """The places of those that one multi-tensor op can take. Given a mixed list, it would copy each tensor."""
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if tensor.numel():
            places[tensor.device, tensor.dtype].append(place)
    return places


def _in_one_transfer(groups: list[list[Tensor]]) -> tuple[Array, list[int]]:
    """All their values on the host, and where each group's begin."""
    by_kind = defaultdict(list)
    for place, tensors in enumerate(groups):
        by_kind[tensors[0].device, tensors[0].dtype].append(place)
    starts, end, joined = [0] * len(groups), 0, []
    for places in by_kind.values():
        for place in places:
            starts[place] = end
            end += sum(tensor.numel() for tensor in groups[place])
        joined.append(torch.cat([tensor.reshape(-1) for place in places for tensor in groups[place]]))
    if len(joined) == 1:
        return transfer(joined[0]), starts
    widest = max(joined, key=Tensor.element_size)
    return transfer(torch.cat([part.to(widest) for part in joined])), starts


def _in_one_pass(tensor: Tensor) -> Reading | None:
    """A reading, if the kernel can give it."""
    stride = _stride(numel := tensor.numel())
    found = moments.of(tensor, None, stride)
    if (
        found is None
        or (measured := stats.from_sums(numel, found.total, found.squares, found.peak, found.zeros)) is None
    ):
        return None
    return Reading.complete(measured, found.sample(-(-numel // stride)))


def each_in_one_pass(pairs: Sequence[tuple[Tensor, Tensor | None]]) -> list[Reading | None]:
    """For each tensor and base, a reading of their difference, or of the tensor alone, if the kernel can give it."""
    spans = {
        place: span
        for place, (tensor, base) in enumerate(pairs)
        if on_host(tensor) and (span := moments.span(tensor, base, _stride(tensor.numel())))
    }
    found = moments.of_each(list(spans.values()))
    sums = found[["total", "squares", "peak", "zeros"]].tolist()
    readings: list[Reading | None] = [None] * len(pairs)
    samples = found["entries"]
    for row, (place, (_, _, numel, stride)) in enumerate(spans.items()):
        if (measured := stats.from_sums(numel, *sums[row])) is not None:
            readings[place] = Reading.complete(measured, samples[row, : -(-numel // stride)])
    return readings


def transfer(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()


def _picked_at_once(tensor: Tensor) -> tuple[Array, int]:
    """Some entries, and how many they stand for."""
    if (array := _torch.as_array(tensor)) is not None:
        return numpy.array(array[:: _stride(len(array)) or 1]), len(array)
    values, repeats, _ = stats.distinct_values(tensor)
    if not (numel := values.numel()):
        return _NONE, 0
    places = torch.arange(0, numel, _stride(numel), device=values.device)
    picked = values.view(-1)[:: _stride(numel)] if values.is_contiguous() else values.take(places)
    return numpy.array(transfer(picked)), numel * repeats


def _deal_entries(readings: list[Reading], values: Array) -> None:
    for reading, row in zip(readings, values.reshape(len(readings), -1), strict=True):
        reading.picked = numpy.concatenate([reading.picked, row])


def _deal_stats(readings: list[Reading], numel: int, values: Array) -> None:
    found = device.stats_of_rows(values.reshape(-1, len(readings)), numel, [reading.dtype for reading in readings])
    for reading, measured in zip(readings, found, strict=True):
        reading.parts += (measured,)


@functools.lru_cache(maxsize=1024)
def _stride(numel: int) -> int:
    """A prime, so that the picked entries do not follow one column."""
    return stats.prime_from(-(-numel // moments.SAMPLE))


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t if type(t) is Tensor and t.layout is torch.strided else _dense_values(t) for t in tensors]


def _dense_values(tensor: Tensor) -> Tensor:
    tensor = _torch.local(tensor).detach()
    return tensor if tensor.layout is torch.strided else stats.stored_values(tensor)[0]


def _host_norms(tensors: list[Tensor]) -> Array:
    if (norms := moments.norms(tensors)) is None:
        norms = numpy.zeros(len(tensors))
        plain = [i for i, t in enumerate(tensors) if t.dtype is torch.float32 and type(t) is Tensor]
        small = [i for i in plain if tensors[i].numel() <= 2 * stats.SMALL]
        if small:
            norms[small] = torch.stack(_torch.norms_of([tensors[i] for i in small], 2)).numpy()
        for i in set(range(len(tensors))).difference(small):
            norms[i] = stats.quick_norm(tensors[i])
    if not 1e-14 < norms.max(initial=0) < 1e14:  # float32 squares are out of range, or there is a NaN
        norms = numpy.array([stats.of(tensor).norm for tensor in tensors])
    return norms
