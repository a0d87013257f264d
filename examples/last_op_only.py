"""A module's gradient is not its last op's.

PyTorch's old module hook sees only the final add of these modules, so it shows grad_input == grad_output.
"""

import torch
from torch import nn

import gradtap


class Child(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x):
        return torch.sigmoid(self.conv(x)) + 0.0001


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)
        self.child = Child()

    def forward(self, x):
        return torch.sigmoid(self.conv(x)) + self.child(x)


torch.manual_seed(0)
model = Parent()
x = torch.randn(1, 1, 5, 5, requires_grad=True)

with gradtap.trace(model) as t:
    model(x).sum().backward()

torch.testing.assert_close(t[""].grad_input, torch.autograd.grad(model(x).sum(), x)[0])
torch.testing.assert_close(t["child"].grad_input, torch.autograd.grad(model.child(x).sum(), x)[0])
print(t.explain(""))
