"""A sketch is a tensor's projections on a few fixed random directions. Each one's square estimates the squared norm.

Two gradients with equal statistics, such as one and its permutation, have different sketches.
"""

import functools
import math

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._measure import stats

SKETCH_SIZE = 4
# A tensor is read as rows of this width. An entry's weight is its column's times its row's, so the tables stay small.
_SKETCH_WIDTH = 256
_PIECE = 1 << 22  # entries that are projected at once
_FOLD_ROWS = 64
_COLUMN_SALT, _ROW_SALT = 1, 1 << 20


def _weights(index: Tensor, salt: int) -> Tensor:
    """SKETCH_SIZE numbers of unit variance for each index: a hash, so that no release of torch changes them."""
    state = (index[:, None] * SKETCH_SIZE + torch.arange(SKETCH_SIZE, device=index.device) + salt) & 0x7FFFFFFF
    for _ in range(3):
        state = ((state ^ (state >> 15)) * 0x2C1B3C6D + 0x297A2D39) & 0x7FFFFFFF
    return (state.float() / 0x40000000 - 1) * math.sqrt(3)


def _entry_weights(index: Tensor) -> Tensor:
    return _weights(index % _SKETCH_WIDTH, _COLUMN_SALT) * _weights(index // _SKETCH_WIDTH, _ROW_SALT)


@functools.lru_cache(maxsize=64)
def _weight_table(count: int, salt: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return _weights(torch.arange(count), salt).to(device, dtype)


@functools.cache
def _small_weights() -> numpy.ndarray:
    index = torch.arange(stats.SMALL, device="cpu")
    return _entry_weights(index).T.contiguous().numpy()


def sketch(tensor: Tensor) -> list[float]:
    return project(tensor).tolist()


def project(tensor: Tensor) -> Tensor | numpy.ndarray:
    """The sketch, still on the tensor's device."""
    if (array := stats.small_array(tensor)) is not None:
        with numpy.errstate(all="ignore"):
            return _small_weights()[:, : len(array)] @ array
    tensor = _torch.local(tensor)
    if tensor.is_nested or not tensor.numel() or _torch.is_wrapper(tensor):
        return numpy.empty(0)
    if tensor.is_sparse and not tensor.is_complex():
        tensor = tensor.coalesce()
        steps = torch.empty(tensor.shape, device="meta").stride()[: tensor.sparse_dim()]
        values = tensor.values().reshape(-1, steps[-1])
        starts = (tensor.indices() * torch.tensor(steps, device=tensor.device)[:, None]).sum(0)
        index = (starts[:, None] + torch.arange(steps[-1], device=tensor.device)).view(-1)
        weights = _entry_weights(index)
        return (values.reshape(-1, 1) * weights).sum(0)
    dense = tensor.to_dense().resolve_conj()
    if dense.is_complex():
        dense = torch.view_as_real(dense)
    parts, start = [], 0
    for piece in stats.pieces(dense, _PIECE):
        parts.append(_project_piece(piece.reshape(-1), start))
        start += piece.numel()
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)


def _project_piece(flat: Tensor, start: int) -> Tensor:
    """The share of the entries from `start` on."""
    if flat.dtype not in (torch.float32, torch.float64):
        flat = flat.float()
    first_row, before = divmod(start, _SKETCH_WIDTH)
    after = -(before + flat.numel()) % _SKETCH_WIDTH
    if before or after:
        flat = torch.nn.functional.pad(flat, (before, after))
    rows = flat.view(-1, _SKETCH_WIDTH) @ _weight_table(_SKETCH_WIDTH, _COLUMN_SALT, flat.device, flat.dtype)
    if first_row:
        table = _weights(torch.arange(first_row, first_row + len(rows), device=flat.device), _ROW_SALT)
    else:
        table_size = 2 ** (len(rows) - 1).bit_length()  # the next power of two, so that few tables are cached
        table = _weight_table(table_size, _ROW_SALT, flat.device, flat.dtype)
    return (rows * table[: len(rows)]).sum(0)


@functools.cache
def _signs(size: int) -> Tensor:
    with torch.inference_mode(False):
        return (_weights(torch.arange(_FOLD_ROWS * size // SKETCH_SIZE, device="cpu"), 0) > 0).view(-1, size)


def fold(tensor: Tensor, start: int, size: int) -> Tensor:
    """A count sketch of a flat tensor that lies at `start` in a longer one: sums of its entries, with random signs.

    The product of two is their tensors' product, give or take 1 / sqrt(size) of their norms'. Up to `size`, exactly.
    """
    total, signs = tensor.new_zeros(size), _signs(size)[: -(-len(tensor) // size)].to(tensor.device)
    for piece in tensor.split(_FOLD_ROWS * size):
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % size)).view(-1, size)
        # Pieces share the signs, so each is turned by an amount of its own.
        total += torch.where(signs[: len(rows)], rows, -rows).sum(0).roll((start + (start // size) ** 3) % size)
        start += len(piece)
    return total
