"""On random programs, with hooks and second-order passes, each printed norm and gain is that of the tensors.

The table, `explain` and the page are read back as a user would read them. They are held to the kept gradients,
which `test_random_programs.py` holds to autograd.
"""

import contextlib
import math
import re

import pytest
import torch
from formulas import value
from helpers import flat
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradtap
from gradtap._analysis import gradients
from gradtap._output.page.traces import trace_data

NUMBER = r"-?[\d,]*\.?\d+(?:e-?\d+)?"
OPS = {
    "linear": lambda a, b, m: nn.functional.linear(a, m.weight, m.bias),
    "tanh": lambda a, b, m: a.tanh(),
    "mul": lambda a, b, m: a * b,
    "add": lambda a, b, m: a + b,
    "softmax": lambda a, b, m: a.softmax(-1),
    "layer_norm": lambda a, b, m: nn.functional.layer_norm(a, [4]),
    "matmul": lambda a, b, m: a @ b,
}
HOOKS = ["none", "grad_output", "grad_input", "new output", "tensor"]


class Op(nn.Module):
    """One op, so that its step in an explanation can be held to its call's tensors."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        if name == "linear":
            self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

    def forward(self, a, b=None):
        self.takes_one_tensor_twice = a is b
        return OPS[self.name](a, b, self)


class Program(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines, self.ops = lines, nn.ModuleList(Op(name) for name, _, _ in lines)

    def forward(self, x):
        self.values = values = [x]
        for op, (name, i, j) in zip(self.ops, self.lines, strict=True):
            a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
            values.append(op(a, b) if name in ("mul", "add", "matmul") else op(a))
        return sum((each * torch.randn(2, 4, 4)).sin() for each in values)


def run(lines, hook, at, order):
    torch.manual_seed(0)
    model, where = Program(lines).double(), f"ops.{at % len(lines)}"
    x = torch.randn(2, 4, 4, dtype=torch.float64, requires_grad=True)
    hooks = {
        "grad_output": {"grad_output": gradtap.rules.scale(3)},
        "grad_input": {"grad_input": gradtap.rules.scale(-2)},
        "new output": {"grad_output": lambda call: torch.ones_like(call.grad_output)},
    }
    with gradtap.trace(model) as t, contextlib.ExitStack() as stack:
        if hook in hooks:
            stack.enter_context(gradtap.hook(model, where, **hooks[hook]))
        loss = model(x * 1).sum()
        if hook == "tensor":
            model.values[1 + at % len(lines)].register_hook(lambda grad: grad * 5)
        for _ in range(order - 1):
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
    return t, where


def norm(tensors):
    norms = [tensor.norm() for tensor in tensors if tensor is not None]
    return math.hypot(*norms) if norms else None


def true_numbers(call):
    inputs = list(call.grad_inputs.values())
    if call.name and call.module.takes_one_tensor_twice:  # each name shows its whole gradient
        del inputs[1]
    output, input = norm(call.grad_outputs.values()), norm(inputs)
    return output, input, input / output if output and input is not None else None


def assert_shown(shown, true, what):
    if true is None or shown in (None, "·"):
        assert (true, shown in (None, "·")) == (None, True), what
    else:
        tolerance = 0.05 if "e" in str(shown) else 0.006
        assert math.isclose(value(str(shown)), true, rel_tol=tolerance, abs_tol=1e-9), what


def check_table(one):
    rows = {words[0]: words for line in str(one).splitlines() if (words := re.sub("[█▌*=]", " ", line).split())}
    for call in one.calls:
        _, _, out, gain, params = rows[call.address or "(model)"]
        output, _, true_gain = true_numbers(call)
        assert_shown(out, output, "grad out")
        assert_shown(gain, true_gain, "gain")
        with contextlib.suppress(gradtap.GradtapError):  # this pass did not ask for them
            assert_shown(params, norm(call.grad_params.values()), "params")


def check_explanation(one, call, *, is_hooked):
    text = flat(one.explain(call))
    heading = re.search(f"({NUMBER}) at its output, ({NUMBER}) at its input(?:, gain ({NUMBER}))?", text)
    for shown, true in zip(heading.groups(), true_numbers(call), strict=True):
        assert_shown(shown, true, text)
    for total, shares in re.findall(f"sum ({NUMBER}) (.*?) the shares sum", text):
        sizes = [value(size) for size in re.findall(f"({NUMBER}) from", shares)]
        assert 2 * max(sizes) - 1.1 * sum(sizes) - 1e-9 <= value(total) <= 1.1 * sum(sizes) + 1e-9 or "more" in shares
    if not call.name or is_hooked:
        return
    step = re.search(f"(?<!backward of ){call.module.name} in {call.name} ({NUMBER}) → (.*?) [a-z]", text)
    received, sent = step.groups()
    if f"backward of {call.module.name} in" not in text or call.module.name not in ("tanh", "softmax"):
        assert_shown(received, norm(call.grad_outputs.values()), text)  # those two use their own result again
    if f"backward of {call.module.name} in" not in text:
        norms = [float(grad.norm()) for grad in call.grad_inputs.values()]
        for shown in sent.split(", "):
            assert_shown(shown, min(norms, key=lambda true: abs(true - value(shown))), text)
        for gain in re.findall(f"with gains? (?:up to )?({NUMBER})", text):
            assert_shown(gain, max(norms) / norm(call.grad_outputs.values()), text)


def check_page(t):
    page = trace_data(t._complete_record(), [], None, 1.0).data
    for one, shown in zip(t.passes, page["passes"], strict=True):
        for place, (out, gain, _) in shown["rows"].items():
            output, _, true_gain = true_numbers(one[page["calls"][place][0]])
            assert_shown(out, output, "the page's grad out")
            assert_shown(gain, true_gain, "the page's gain")


def check(lines, hook, at, order):
    t, hooked = run(lines, hook, at, order)
    check_page(t)
    for one in t.passes:
        check_table(one)
        for call in one.calls:
            check_explanation(one, call, is_hooked=hook != "none" and call.name == hooked)


LINES = st.lists(st.tuples(st.sampled_from(sorted(OPS)), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=5)


@settings(max_examples=settings().max_examples // 4)
@given(LINES, st.sampled_from(HOOKS), st.integers(0, 4), st.sampled_from([1, 2, 2, 3]))
def test_every_norm_and_gain_is_the_tensors(lines, hook, at, order):
    check(lines, hook, at, order)


@pytest.mark.parametrize("function", ["norm", "gain"])
def test_a_planted_false_number_is_caught(function, monkeypatch):
    program = ([("linear", 0, 0), ("tanh", 0, 0)], "grad_output", 0, 1)
    check(*program)
    true = getattr(gradients, function)
    monkeypatch.setattr(gradients, function, lambda *args: true(*args) and true(*args) * 2**0.5)
    with pytest.raises(AssertionError):
        check(*program)
