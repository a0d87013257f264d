"""A quantiser has no useful gradient. Passing the gradient straight through it lets the encoder before it learn."""

import torch
from torch import nn

import gradtap


class Quantise(nn.Module):
    def forward(self, x):
        return torch.round(4 * x) / 4


def final_loss(quantiser):
    torch.manual_seed(0)
    mixing = torch.randn(3, 16)
    model = nn.Sequential(nn.Linear(16, 3), quantiser, nn.Linear(3, 16))
    nn.init.normal_(model[0].weight, std=0.01)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(400):
        data = torch.randn(128, 3) @ mixing
        loss = (model(data) - data).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


blocked = final_loss(Quantise())
passed = final_loss(gradtap.custom_backward(Quantise(), gradtap.rules.straight_through()))
print(f"Reconstruction error: {blocked:.3f} with round's own gradient, {passed:.3f} straight through.")
assert passed < blocked / 10
