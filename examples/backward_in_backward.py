"""A layer whose backward builds an existing module again and calls `.backward()` on it, nested to any depth."""

import torch
from torch import nn

import gradtap


class Layer(nn.Module):
    def __init__(self, weight, depth):
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())
        self.depth = depth

    def forward(self, x):
        return linear(self.weight)(x)


def linear(weight):
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = weight.detach()
    return layer


def backward(call):
    weight, depth = call.module.weight, call.module.depth
    inner = gradtap.custom_backward(Layer(weight, depth - 1), backward) if depth else linear(weight)
    inner(call.input).backward(call.grad_output)
    return {"x": call.input.grad, "weight": inner.weight.grad}


torch.manual_seed(0)
weight, x = torch.randn(2, 3), torch.randn(4, 3, requires_grad=True)
plain = linear(weight)
expected = torch.autograd.grad(plain(x).square().sum(), [x, plain.weight])

for depth in (0, 3, 70):
    layer = gradtap.custom_backward(Layer(weight, depth), backward)
    torch.testing.assert_close(torch.autograd.grad(layer(x).square().sum(), [x, layer.weight]), expected)
    print(f"Nested {depth + 1} deep: the gradients are a plain nn.Linear's.")
