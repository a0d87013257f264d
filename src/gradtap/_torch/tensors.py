"""What a tensor does not tell through its public interface."""

import ctypes
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradtap._torch.internals import private

_is_batched = private("_C._functorch.is_legacy_batchedtensor")
norms_of = private("_foreach_norm")
subtract_from_each = private("_foreach_sub_")
negate_each = private("_foreach_neg_")
_unwrap = private("_C._functorch.get_unwrapped")
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor")

_PLAIN = (Tensor, nn.Parameter)
HALF = (torch.float16, torch.bfloat16)


def unwrapped(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what it wraps at each level of `torch.func` transforms."""
    yield tensor
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
        yield tensor


def needs_grad(tensor: Tensor) -> bool:
    """`requires_grad`, which is false under `vmap` even where a gradient will come."""
    return tensor.requires_grad or any(level.requires_grad for level in unwrapped(tensor))


def memory(tensor: Tensor) -> int:
    """Equal for live tensors that share their storage."""
    *_, tensor = unwrapped(tensor)
    tensor = local(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether `torch.compile` is tracing it, so that it has no values."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or (
        is_dtensor(tensor) and is_symbolic(local(tensor))
    )


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is plain strided memory that can be read and aliased."""
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_meta or _is_wrapped(tensor) or _is_batched(tensor))


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs ops in its own way, and so may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested


_ARRAY_TYPES: dict[torch.dtype, Any] = {
    torch.float32: numpy.float32,
    torch.float64: numpy.float64,
    torch.bool: numpy.bool_,
}
_Memory = ctypes.c_char * (sys.maxsize >> 8)


def address(tensor: Tensor) -> int:
    """Where a contiguous CPU tensor's entries lie, just as they read, while the tensor lives; else 0."""
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_nested:
        return 0
    try:
        return tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_neg() else 0
    except RuntimeError:  # it has no storage: it is sparse, or wrapped by a transform. Asking first takes longer.
        return 0


def as_array(tensor: Tensor) -> Any:
    """The entries at a tensor's `address` as a flat array, or None.

    NumPy has less overhead, and counts much faster. `Tensor.numpy` would make the storage unresizable for good.
    """
    kind = _ARRAY_TYPES.get(tensor.dtype)
    if kind is None or not (start := address(tensor)):
        return None
    memory: Any = _Memory.from_address(start)
    return numpy.frombuffer(memory, kind, tensor.numel())


def version(tensor: Tensor) -> int:
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return 0 if tensor.is_inference() else tensor._version


write_count = operator.attrgetter("_version")  # `version` for a tensor that is known to be plain


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_accumulate_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_functorch(tensor: Tensor) -> bool:
    """Whether it is wrapped by a `torch.func` transform, or batched by `is_grads_batched`."""
    return _is_wrapped(tensor) or _is_batched(tensor)


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, with no collective; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def shape(tensor: Tensor) -> tuple[int, ...]:
    """The sizes as plain numbers: -1 for a ragged one, and none before a lazy parameter has them."""
    if tensor.is_nested:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(tensor.shape)


def widened(tensor: Tensor) -> Tensor:
    """In float32 at least: half precision can't hold a quotient by a small number."""
    return tensor.float() if tensor.dtype in HALF else tensor
