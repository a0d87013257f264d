"""Measures a tensor in as few passes over its memory as are safe. Call these inside `_torch.unseen`.

On a device each of these waits for it. `Meter.measure` does not, and is what the capture uses.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._measure import moments
from gradtap._records import Stats, concatenate

# A chunk stays in the cache between reductions, and is short enough for a float32 dot product to be accurate.
_CHUNK = 1 << 18
_DEVICE_CHUNK = 1 << 22
# Where the largest entry's square, and a sum of such squares, neither underflows nor overflows.
_SAFE_RANGE = {torch.float32: (1e-14, 1e14), torch.float64: (1e-140, 1e140)}
SMALL = 1 << 13  # up to here an op's overhead outweighs its work
_ONES = numpy.ones(SMALL, numpy.float32)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def of(tensor: Tensor) -> Stats:
    """The statistics of a tensor of any dtype and layout, at once. A sparse one counts as its dense equal."""
    dtype = dtype_name(tensor.dtype)
    if (quick := _measure_quickly(tensor, dtype) or _measure_around_mean(tensor)) is not None:
        return quick
    values, repeats, implicit = distinct_values(tensor)
    if not values.numel():
        stats = Stats(0, math.nan, math.nan, 0.0, 0.0, 0, 0, dtype)
    else:
        chunks = pieces(values, _CHUNK if values.is_cpu else _DEVICE_CHUNK)
        stats = concatenate([_measure_flat(chunk.reshape(-1), dtype) for chunk in chunks])
    if repeats > 1:
        stats = repeated(stats, repeats)
    if implicit:
        stats = concatenate([stats, Stats(implicit, 0.0, 0.0, 0.0, 0.0, implicit, 0, dtype)])
    return stats


def small_array(tensor: Tensor) -> numpy.ndarray | None:
    if type(tensor) is Tensor and 1 < tensor.numel() <= SMALL:
        return _torch.as_array(tensor)
    return None


def _measure_quickly(tensor: Tensor, dtype: str) -> Stats | None:
    if (found := moments.of(tensor)) is not None:
        return from_sums(tensor.numel(), found.total, found.squares, found.peak, found.zeros, dtype)
    if (array := small_array(tensor)) is None:
        return None
    peak = max(array.item(array.argmax()), -array.item(array.argmin()))  # several times as quick as max and min
    if not 1e-14 < peak < 1e14:  # NumPy would warn
        return None
    numel = len(array)
    zeros = numel - int(numpy.count_nonzero(array.astype(bool)))
    return from_sums(numel, float(array.dot(_ONES[:numel])), float(array.dot(array)), peak, zeros, dtype)


def _measure_around_mean(tensor: Tensor) -> Stats | None:
    """For a small float32 tensor with a large mean, such as a norm layer's weight. Float64 holds all its squares."""
    if tensor.dtype is not torch.float32 or (array := small_array(tensor)) is None or not numpy.isfinite(array).all():
        return None
    values, numel = array.astype(numpy.float64), len(array)
    mean = float(values.sum()) / numel
    deviations = values - mean
    var, norm = float(deviations.dot(deviations)) / (numel - 1), math.sqrt(values.dot(values))
    peak, zeros = float(numpy.abs(values).max()), numel - int(numpy.count_nonzero(values))
    return Stats(numel, mean, var, norm, peak, zeros, 0, "float32")


def from_sums(
    numel: int,
    total: float,
    squares: float,
    peak: float,
    zeros: int,
    dtype: str = "float32",
    summed: torch.dtype = torch.float32,
) -> Stats | None:
    """None where `summed` can't hold the squares, at a NaN, and where a large mean would cancel the variance."""
    if numel < 2:
        return None
    deviations = squares - total * total / numel
    floor, ceiling = _SAFE_RANGE[summed]
    if zeros == numel or (floor < peak < ceiling and deviations > 0.1 * squares):
        return Stats(numel, total / numel, deviations / (numel - 1), math.sqrt(squares), peak, zeros, 0, dtype)
    return None


def count_nonzero(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        return int(tensor.count_nonzero())
    if (found := moments.of(tensor)) is not None:
        return tensor.numel() - found.zeros
    mask = tensor.bool()
    array = _torch.as_array(mask)
    if array is None:
        return int(mask.count_nonzero())
    return int(numpy.count_nonzero(array))


def quick_norm(tensor: Tensor) -> float:
    """In one pass, and right only where the squares are in the range of the dtype, or of float32."""
    values, repeats, _ = stored_values(tensor)
    if (found := moments.of(values)) is not None:
        return math.sqrt(found.squares * repeats)
    total = 0.0
    for chunk in values.split(_CHUNK):
        if chunk.dtype not in _SAFE_RANGE:
            chunk = chunk.abs().float()
        total += chunk.dot(chunk).item()
    return math.sqrt(total * repeats)


def unit_peaks(output: Tensor) -> Tensor:
    """The largest value of each unit: a channel of an image, or else an entry of the last dimension."""
    unit = 1 if output.dim() > 3 else output.dim() - 1
    return output.amax([dim for dim in range(output.dim()) if dim != unit])


def stored_values(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A tensor's entries as a flat tensor in any order, how often each repeats, and how many zeros are implicit."""
    values, repeats, implicit = distinct_values(tensor)
    return values.reshape(-1), repeats, implicit


def distinct_values(tensor: Tensor) -> tuple[Tensor, int, int]:
    """As `stored_values`, but a strided tensor with gaps is not copied, and so not flat."""
    if type(tensor) is not Tensor:
        tensor = _torch.local(tensor)
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), 1, 0
    if tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            return tensor.to_dense().reshape(-1), 1, 0
        if tensor.is_sparse:
            tensor = tensor.coalesce()
        values = tensor.values().reshape(-1)
        return values, 1, tensor.numel() - values.numel()
    if tensor.is_contiguous():
        return tensor.view(-1), 1, 0
    # Read memory in its own order, and an expanded gradient (from `sum` or `mean`) only once.
    dims = sorted(
        ((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step), reverse=True
    )
    distinct = tensor.as_strided([size for _, size in dims], [step for step, _ in dims])
    if distinct.is_contiguous():
        distinct = distinct.view(-1)
    return distinct, tensor.numel() // distinct.numel(), 0


def pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of up to `most` entries each, which cover a strided tensor in order."""
    if tensor.numel() <= most:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif (row := tensor.numel() // len(tensor)) <= most:
        yield from tensor.split(most // row)
    else:
        for index in range(len(tensor)):
            yield from pieces(tensor[index], most)


def prime_from(least: int) -> int:
    """The first number from `least` on that has no divisor."""
    return next(n for n in itertools.count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def extrapolated(subset: Stats, numel: int) -> Stats:
    """An estimate for all `numel` entries of a tensor, from a subset of them."""
    times = numel / subset.numel
    zeros, nonfinite = round(subset.zeros * times), round(subset.nonfinite * times)
    norm = subset.norm * math.sqrt(times)
    return Stats(numel, subset.mean, subset.var, norm, subset.absmax, zeros, nonfinite, subset.dtype, subset.imag)


def repeated(stats: Stats, times: int) -> Stats:
    numel = stats.numel * times
    deviations = 0.0 * stats.norm  # of a single entry: zero, or NaN if it is not finite
    if stats.numel > 1:
        deviations = stats.var * (stats.numel - 1)
    var, norm = deviations * times / (numel - 1), stats.norm * math.sqrt(times)
    zeros, nonfinite = stats.zeros * times, stats.nonfinite * times
    return Stats(numel, stats.mean, var, norm, stats.absmax, zeros, nonfinite, stats.dtype, stats.imag)


def _measure_flat(values: Tensor, dtype: str) -> Stats:
    if values.is_complex():
        return _measure_exactly(values, dtype)
    if values.dtype not in _SAFE_RANGE:
        values = values.float()
    if (quick := _measure_quickly(values, dtype)) is not None:
        return quick
    numel = values.numel()
    low, high = values.amin().item(), values.amax().item()
    peak = max(-low, high)
    if low == high and math.isfinite(low):
        var = 0.0 if numel > 1 else math.nan
        zeros = numel if low == 0 else 0
        return Stats(numel, low, var, abs(low) * math.sqrt(numel), abs(low), zeros, 0, dtype)
    floor, ceiling = _SAFE_RANGE[values.dtype]
    if floor < peak < ceiling:  # false for NaN too
        total, squares = values.sum().item(), values.dot(values).item()
        zeros = 0
        if low <= 0 <= high:
            zeros = numel - count_nonzero(values)
        if (found := from_sums(numel, total, squares, peak, zeros, dtype, values.dtype)) is not None:
            return found
    return _measure_exactly(values, dtype)


def _measure_exactly(values: Tensor, dtype: str) -> Stats:
    values = values.cpu()  # not every device has float64
    values = values.to(torch.complex128 if values.is_complex() else torch.float64)
    numel, peak = values.numel(), values.abs().max().item()
    zeros = numel - count_nonzero(values)
    if math.isfinite(peak):
        unit = 2.0 ** max(-1000, min(1000, math.frexp(peak)[1]))  # a power of two, so that dividing is exact
        values = values / unit
        mean = values.mean()
        squares = torch.linalg.vector_norm(values - mean).item() ** 2
        var = math.nan
        if numel > 1:
            var = squares / (numel - 1) * unit * unit
        centre, nonfinite = mean.item() * unit, 0
        norm = torch.linalg.vector_norm(values).item() * unit
    else:
        centre, var, norm = values.mean().item(), math.nan, peak
        nonfinite = numel - int(values.isfinite().sum())
    imag = centre.imag if values.is_complex() else None
    return Stats(numel, centre.real, var, norm, peak, zeros, nonfinite, dtype, imag)
