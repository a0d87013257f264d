"""Domain adaptation: reversing the domain classifier's gradient makes the features forget the domain.

The first coordinate has the label in both domains. The second is a shortcut to it in the source, and noise around
another mean in the target, where there are no labels.
"""

import torch
import torch.nn.functional as F
from torch import nn

import gradtap


def sample(target, size=256):
    label = torch.randint(2, (size, 1)).float()
    sign = 2 * label - 1
    shortcut = 4 + torch.randn(size, 1) if target else 2 * sign + 0.2 * torch.randn(size, 1)
    return torch.cat([sign + 0.5 * torch.randn(size, 1), shortcut], 1), label


def target_accuracy(rule):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    model = nn.ModuleDict({"features": nn.Linear(2, 1), "label": nn.Linear(1, 1), "domain": critic})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, betas=(0.5, 0.99))
    domains = torch.cat([torch.zeros(256, 1), torch.ones(256, 1)])
    with gradtap.hook(model, "domain", grad_input=rule):
        for _ in range(400):
            (source, labels), (target, _) = sample(False), sample(True)
            features = model.features(torch.cat([source, target]))
            loss = F.binary_cross_entropy_with_logits(model.label(features[:256]), labels)
            loss += F.binary_cross_entropy_with_logits(model.domain(features), domains)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    target, labels = sample(True, 4000)
    return ((model.label(model.features(target)) > 0) == labels).float().mean().item()


alone, adapted = target_accuracy(gradtap.rules.stop()), target_accuracy(gradtap.rules.reverse(2))
print(f"Accuracy on the target domain: {alone:.0%} without reversal, {adapted:.0%} with it.")
assert alone < 0.7
assert adapted > 0.9
