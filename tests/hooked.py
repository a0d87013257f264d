"""What the tests of hooks and custom backwards share."""

import torch
from helpers import Fn


def grad_of(model, *values):
    x = torch.tensor(values, requires_grad=True)
    model(x * 1).sum().backward()
    return x.grad.tolist()


def times(k):
    return Fn(lambda m, x: x * k)


class Through(torch.autograd.Function):
    """The straight-through estimator under plain autograd: `value`, whose gradient also goes to `x`."""

    @staticmethod
    def forward(ctx, x, value):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad
