"""Replace one layer's grad_output, and see in a trace what was replaced, by what, and how far it reached."""

import torch
from torch import nn

import gradtap

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 2))
x = torch.randn(1, 2)
plain = torch.autograd.grad(model(x).mean(), list(model.parameters()))


def inject(call):
    return torch.full_like(call.grad_output, 100.0)


with gradtap.hook(model, "2", grad_output=inject), gradtap.trace(model) as t:
    model(x).mean().backward()
print(t.explain(""))

(change,) = t["2"].replaced
assert (change.hook, change.before.tolist(), change.after.tolist()) == ("inject", [[0.5, 0.5]], [[100, 100]])
torch.testing.assert_close(t["2"].grad_input, 100 * model[2].weight.sum(0, keepdim=True))
for parameter, before in zip(model.parameters(), plain, strict=True):
    torch.testing.assert_close(parameter.grad, 200 * before)
