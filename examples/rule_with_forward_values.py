"""A backward rule that needs each call's own input and output, with no dict of activations."""

import torch
from torch import nn

import gradtap

sigmoid = nn.Sigmoid()  # one module, used twice
model = nn.Sequential(nn.Linear(2, 2, bias=False), sigmoid, nn.Linear(2, 1, bias=False), sigmoid)
model.load_state_dict({"0.weight": torch.tensor([[1.0, 2], [-1, 2]]), "2.weight": torch.tensor([[1.0, 2]])})


def ratio(call):
    return call.grad_output * call.output / call.input


def run(rule):
    x = torch.ones(2, requires_grad=True)
    with gradtap.hook(model, nn.Sigmoid, grad_input=rule), gradtap.trace(model) as t:
        output = model(x)
        output.backward()
    return output, x, t["1#0"].grad_input, t["1#1"].grad_input


def check(got, expected):
    torch.testing.assert_close(got, torch.tensor(expected), atol=1e-4, rtol=0)


output, x, first, second = run(lambda call: None)
check(output, [0.9179])
check(second, [0.0753])
check(first, [0.0034, 0.0296])

output, x, first, second = run(ratio)
check(second, [0.3801])
check(first, [0.1207, 0.5558])
check(x.grad, [-0.4351, 1.3531])
check(x @ x.grad, 0.9179)
print(f"With the rule, x · x.grad = {x @ x.grad:.4f}, which is the output, {output.item():.4f}.")
