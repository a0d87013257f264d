"""Calls `moments.c`, which the install compiles where it can. Without it, callers use torch and NumPy."""

import ctypes
import zlib
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from gradtap import _torch

SAMPLE = 256
Span = tuple[int, int, int, int]  # two addresses, the number of entries, and the sample's stride


class Moments(ctypes.Structure):
    _fields_ = (
        ("total", ctypes.c_double),
        ("squares", ctypes.c_double),
        ("peak", ctypes.c_double),
        ("zeros", ctypes.c_int64),
        ("entries", ctypes.c_float * SAMPLE),
    )

    def sample(self, count: int) -> numpy.ndarray:
        memory: Any = self
        return numpy.frombuffer(memory, _FLOAT32, count, _SAMPLE_OFFSET)


_FLOAT32, _SAMPLE_OFFSET = numpy.dtype(numpy.float32), Moments.entries.offset
_AS_RECORD = numpy.dtype(Moments)


def _load() -> ctypes.CDLL | None:
    source, pointer, number = Path(__file__).with_suffix(".c"), ctypes.c_void_p, ctypes.c_int64
    try:  # the library is named after its source, so that a stale one in a checkout is never called
        library = ctypes.CDLL(str(source.with_name(f"moments-{zlib.crc32(source.read_bytes()):08x}.so")))
        library.moments.argtypes, library.moments.restype = (pointer, pointer, number, number, ctypes.c_int), Moments
        library.moments_of_each.argtypes = (pointer, number, pointer, ctypes.c_int)
        library.moments_of_each.restype = library.use_openmp.restype = None
    except (OSError, AttributeError):
        return None
    if openmp := _torch.openmp_functions("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
        library.use_openmp(*openmp)
    return library


kernel = _load()


def span(tensor: Tensor, base: Tensor | None = None, stride: int = 0) -> Span | None:
    """Of `tensor - base`, or of the tensor, while they live. None unless both are contiguous float32 on the CPU."""
    if kernel is None or tensor.dtype is not torch.float32 or not (start := _torch.address(tensor)):
        return None
    if base is None:
        return start, 0, tensor.numel(), stride
    if base.dtype is not torch.float32 or not (base_start := _torch.address(base)) or base.shape != tensor.shape:
        return None
    return start, base_start, tensor.numel(), stride


def of(tensor: Tensor, base: Tensor | None = None, stride: int = 0) -> Moments | None:
    """None where there is no `span`."""
    found = span(tensor, base, stride)
    if kernel is None or found is None:
        return None
    return kernel.moments(*found, torch.get_num_threads())


def of_each(spans: list[Span]) -> numpy.ndarray:
    """In one call. The records have the fields of `Moments`."""
    arguments, found = numpy.array(spans, numpy.int64), numpy.empty(len(spans), _AS_RECORD)
    if kernel is not None:  # else there are no spans
        kernel.moments_of_each(arguments.ctypes.data, len(spans), found.ctypes.data, torch.get_num_threads())
    return found


def norms(tensors: list[Tensor]) -> numpy.ndarray | None:
    """None unless all have a `span`."""
    spans = list(filter(None, map(span, tensors)))
    return numpy.sqrt(of_each(spans)["squares"]) if len(spans) == len(tensors) else None
