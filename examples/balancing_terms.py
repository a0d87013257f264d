"""A physics-informed network learns its equation and ignores its boundary, until its terms are balanced.

The problem is u'' = -k² sin(kx) on [0, 1], with u(0) = 1 and u(1) = 1 + sin(k). The weight is set as by Wang, Teng and
Perdikaris (2021): so that the two terms' gradients are equally large.
"""

import torch
from torch import nn

import gradtap

K = 8.0
inside, ends = torch.linspace(0, 1, 48)[:, None].requires_grad_(), torch.tensor([[0.0], [1.0]])


def exact(x):
    return 1 + torch.sin(K * x)


def loss(model, weight):
    (slope,) = torch.autograd.grad(model(inside).sum(), inside, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), inside, create_graph=True)
    equation = (curvature + K**2 * torch.sin(K * inside)).square().mean()
    boundary = (model(ends) - exact(ends)).square().mean()
    return equation + weight * boundary


def train(*, balances):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
    optimizer, weight = torch.optim.Adam(model.parameters(), lr=0.01), 1.0
    for step in range(400):
        if balances and step % 100 == 50:
            with gradtap.trace(model, split="terms") as t:
                loss(model, 1.0).backward()
            of_equation, of_boundary = t.split.norms().tolist()
            weight = of_equation / of_boundary
            if step == 50:
                print(t.split)
        optimizer.zero_grad()
        loss(model, weight).backward()
        optimizer.step()
    return (model(inside) - exact(inside)).square().mean().sqrt().item()


as_it_is, balanced = train(balances=False), train(balances=True)
print(f"The solution's error is {as_it_is:.3f} as it is, and {balanced:.3f} with the terms balanced.")
assert balanced < as_it_is / 2
