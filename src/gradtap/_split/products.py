"""Takes the few products of the parts' gradients that a split keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtap._measure import device

_PIECE = 1 << 17  # entries that are widened at once, so that they stay in the cache


class Refusal(Exception):
    """Why a pass is not split, and what to try. It ends a sentence that starts "The pass could not be split: "."""


def flat(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)


def widest(tensor: Tensor) -> torch.dtype:
    return torch.float64 if device.has_float64(tensor.device) else torch.float32


def gram(gradients: Sequence[Tensor | None]) -> Tensor:
    """The product of each with each. One of them at least is a tensor; None stands for zeros."""
    present = [place for place, gradient in enumerate(gradients) if gradient is not None]
    rows = [flat(gradient) for gradient in gradients if gradient is not None]
    dtype = widest(rows[0])
    total = rows[0].new_zeros((len(rows), len(rows)), dtype=dtype)
    piece = rows[0].new_empty((len(rows), min(_PIECE, len(rows[0]))), dtype=dtype)
    for start in range(0, len(rows[0]), _PIECE):
        block = piece[:, : len(rows[0]) - start]
        for target, row in zip(block, rows, strict=True):
            target.copy_(row[start : start + _PIECE])
        total.addmm_(block, block.T)
    if len(rows) == len(gradients):
        return total
    padded = total.new_zeros((len(gradients), len(gradients)))
    places = torch.tensor(present, device=total.device)
    padded[places[:, None], places] = total
    return padded
