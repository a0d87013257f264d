"""Adds up relevance sample by sample."""

import torch
from torch import Tensor


class Ledger:
    """Ops don't say where their batch axis is, so this guesses from shapes; the residual then checks the guess."""

    def __init__(self) -> None:
        self.open(torch.zeros(1))

    def open(self, like: Tensor) -> None:
        """Start again from zero, with one sum for each entry of `like`."""
        self.total = torch.zeros_like(like)
        self.doubtful = False  # whether some tensor did not start with the batch axis

    def add(self, relevance: Tensor) -> None:
        samples, shape = len(self.total), tuple(relevance.shape)
        if not relevance.numel():
            return
        if samples > 1 and shape[:1] != (samples,):
            self.doubtful = True
            if samples in shape:
                relevance = relevance.movedim(shape.index(samples), 0)
            elif not shape or shape[0] % samples:
                relevance = (relevance.sum() / samples).expand(samples)
        self.total = self.total + relevance.reshape(samples, -1).sum(1).to(self.total)

    def add_product(self, multiplier: Tensor, value: Tensor) -> None:
        """For values that may be an attention mask's infinities, where the multiplier is zero."""
        self.add(torch.where(multiplier == 0, 0, multiplier * value))
