"""Which labels are wrong? Once a model has learnt the rule, the samples that break it have the largest gradients."""

import torch
from torch import nn
from torch.nn import functional as F

import gradtap

torch.manual_seed(0)
centres, labels = 2 * torch.randn(4, 10), torch.randint(4, (400,))
x = centres[labels] + torch.randn(400, 10)
wrong = torch.randperm(400)[:12]
labels[wrong] = (labels[wrong] + 1) % 4

model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(inplace=True), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()

with gradtap.trace(model, split="samples") as t:
    F.cross_entropy(model(x), labels).backward()
print(t.split)

suspects = t.split.norms().topk(len(wrong)).indices
found = set(suspects.tolist()) & set(wrong.tolist())
print(f"{len(found)} of the {len(wrong)} largest gradients belong to a wrong label.")
assert len(found) >= 11
