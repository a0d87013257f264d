import copy
import io

import numpy as np
import pytest
import torch
from helpers import Fn, flat, leaf, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import outcome

import gradtap
from gradtap import GradtapError, custom_backward, rules


def step(model):
    x = leaf(8, 4)
    for _ in range(2):  # what is in `.grad` already must not be counted again
        model(x * 1).square().sum().backward()
    return x.grad


def by_vjp(call):
    return call.vjp()


def by_nested_backward(call):
    call.module(call.input).backward(call.grad_output)


def by_nested_backward_and_return(call):
    call.module(call.input).backward(call.grad_output)
    return {"input": call.input.grad, **{name: p.grad for name, p in call.module.named_parameters()}}


@pytest.mark.parametrize("backward", [by_vjp, by_nested_backward, by_nested_backward_and_return])
def test_the_ordinary_backward_rebuilt_counts_nothing_twice(backward):
    plain = mlp()
    custom = copy.deepcopy(plain)
    custom[0] = custom_backward(custom[0], backward)
    torch.testing.assert_close(outcome(custom_backward(custom, backward), step), outcome(plain, step))


def test_a_nested_backward_onto_a_parameter_held_by_reference():
    layer = nn.Linear(4, 4)
    plain, (weight, bias) = copy.deepcopy(layer), layer.parameters()
    custom = custom_backward(layer, lambda call: (call.input @ weight.T + bias).backward(call.grad_output))
    torch.testing.assert_close(outcome(custom, step), outcome(plain, step))


def test_vjp_has_the_forwards_random_state_and_autocast_and_updates_no_buffer_twice():
    plain = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
    custom = custom_backward(copy.deepcopy(plain), by_vjp)

    def cast_step(model):
        x = leaf(8, 4)
        with torch.autocast("cpu", torch.bfloat16):
            out = model(x * 1)
        (out * torch.randn(8, 4)).sum().backward()
        return x.grad

    torch.testing.assert_close(outcome(custom, cast_step), outcome(plain, cast_step), rtol=0, atol=0)


def test_keywords_several_outputs_and_numpy():
    def polar(x, *, y, power=2):
        radius = np.hypot(x.numpy(), y.numpy())
        return {"r": torch.from_numpy(radius**power), "sum": x + y, "count": len(x)}

    def backward(call):
        assert call.arguments["power"] == 2
        grads = call.grad_outputs
        return {
            k: grads["output.r"] * torch.from_numpy(2 * v.numpy()) + grads["output.sum"] for k, v in call.inputs.items()
        }

    x, y = leaf(3), leaf(3)
    out = custom_backward(polar, backward)(y=y, x=x)
    (out["r"] + out["sum"]).sum().backward()
    assert out["count"] == 3
    torch.testing.assert_close([x.grad, y.grad], [2 * x + 1, 2 * y + 1])


@pytest.mark.parametrize("forward", [torch.round, lambda x: (x > 0).float(), lambda x: x, torch.Tensor.round_])
def test_straight_through(forward):
    x = leaf(3)
    custom_backward(forward, rules.straight_through())(x * 1).mul_(2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def doubled(call):
    return {key: 2 * grad for key, grad in call.vjp().items()}


def test_it_is_part_of_the_model():
    plain = mlp()
    custom, buffer = custom_backward(plain, doubled), io.BytesIO()
    assert list(custom.state_dict()) == list(plain.state_dict())
    assert all(a is b for a, b in zip(custom.parameters(), plain.parameters(), strict=True))
    torch.save(custom, buffer)
    buffer.seek(0)
    expected = 2 * outcome(copy.deepcopy(plain), step)[0]
    for other in (
        copy.deepcopy(custom),
        torch.load(buffer, weights_only=False),
        copy.deepcopy(custom).double().float(),
    ):
        other.load_state_dict(plain.state_dict())
        torch.testing.assert_close(outcome(other, step)[0], expected)
    assert plain[0].weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    plain = mlp()
    custom = Fn(
        lambda m, x: checkpoint(m.net, x, use_reentrant=reentrant), net=custom_backward(copy.deepcopy(plain), by_vjp)
    )
    torch.testing.assert_close(outcome(custom, step), outcome(plain, step))


@pytest.mark.parametrize("backward", [by_vjp, lambda call: call.grad_output * call.output * (1 - call.output)])
def test_a_second_derivative_is_right(backward):
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(custom_backward(torch.sigmoid, backward), x, check_undefined_grad=False)


def test_a_second_derivative_reaches_the_parameters():
    def penalty(model):
        (slope,) = torch.autograd.grad(model(x := leaf(3, 4)).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    plain = mlp()
    torch.testing.assert_close(outcome(custom_backward(copy.deepcopy(plain), by_vjp), penalty), outcome(plain, penalty))


@pytest.mark.parametrize(
    "backward",
    [
        lambda call: call.grad_output * torch.from_numpy(np.cos(call.input.numpy())),
        lambda call: call.grad_output * call.input.detach().cos(),
        lambda call: torch.autograd.grad(call.input.sin(), call.input, call.grad_output),
        lambda call: call.input.sin().backward(call.grad_output),
    ],
)
def test_or_it_is_refused(backward):
    x = leaf(3)
    sine = custom_backward(torch.sin, backward)
    torch.testing.assert_close(torch.autograd.grad(sine(x).sum(), x)[0], x.cos())
    with pytest.raises(GradtapError, match="second derivative"):
        torch.autograd.grad(torch.autograd.grad(sine(x).sum(), x, create_graph=True)[0].sum(), x)


def test_torch_func():
    cubed = custom_backward(lambda x: x**3, lambda call: call.grad_output * call.input)
    x = torch.randn(5)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(cubed))(x), x)


def test_leaving_out_a_gradient_raises_and_none_means_none():
    layer = nn.Linear(4, 4)
    with pytest.raises(GradtapError, match="left out the gradient of 'weight', 'bias'"):
        step(custom_backward(layer, lambda call: call.grad_output))
    step(custom_backward(layer, lambda call: {**call.vjp(), "bias": None}))
    assert layer.bias.grad is None
    assert layer.weight.grad is not None


def test_a_tensor_captured_by_the_forward_is_not_dropped_in_silence():
    layer = nn.Linear(4, 4)
    with pytest.raises(GradtapError, match="neither its arguments nor its parameters"):
        step(custom_backward(lambda x: layer(x), lambda call: call.grad_output))
    step(custom_backward(lambda x: layer(x), lambda call: layer(call.input).backward(call.grad_output)))
    assert layer.weight.grad is not None


def test_a_trace_sees_through_vjp():
    model = nn.Sequential(custom_backward(mlp(), by_vjp))
    with gradtap.trace(model) as t:
        model(x := leaf(4)).sum().backward()
    assert [call.address for call in t.calls] == ["", "0", "0.0", "0.1", "0.2"]
    assert torch.equal(t["0.0"].grad_input, x.grad)
    assert "has a custom backward" in flat(t.explain("0"))
    assert not t.findings
