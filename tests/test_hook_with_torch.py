"""Hooks beside torch.compile, torch.func, autocast and DDP."""

import copy

import pytest
import torch
from helpers import Fn, leaf, mlp, needs_torchscript
from torch import nn

import gradtap
from gradtap import GradtapError, hook, rules


def ratio(call):
    return call.grad_output * call.output / (call.input.abs() + 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x, *, gain=1.0):
        out = self.relu(self.fc(x))
        return {"out": out * gain + x}


def blocks():
    return Fn(lambda m, x: m.b(m.a(x, gain=2.0)["out"])["out"], a=Block(), b=Block())


def grads(model, run, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    run(x).square().sum().backward()
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_module_hooks_compile_with_no_graph_break_even_when_added_late(backend):
    model, x, seen = blocks(), torch.randn(2, 3, 4), []
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    plain = grads(model, compiled, x)
    with (
        hook(compiled, nn.ReLU, grad_input=ratio) as handle,
        hook(model, "a.fc", grad_params=rules.clip(norm=0.1)),
        hook(model, "b", grad_output=lambda call: seen.append(call.grad_output.norm().item())),
    ):
        expected = grads(model, model, x)
        for _ in range(2):
            torch.testing.assert_close(grads(model, compiled, x), expected)
    assert handle.count == 6
    assert seen == pytest.approx([seen[0]] * 3)
    if backend != "inductor":
        torch.testing.assert_close(grads(model, compiled, x), plain)


def test_with_graph_breaks_dynamic_shapes_and_blocks_that_share_their_code():
    broken = Fn(lambda m, x: (torch._dynamo.graph_break(), m.fc(x))[1], fc=mlp())
    model = nn.Sequential(mlp(), mlp(), broken)
    twin = copy.deepcopy(model)
    for part in model:
        part.compile(backend="aot_eager")
    for size in (2, 3, 5):
        x, found = torch.randn(size, 4), []
        for each in (model, twin):
            with hook(each, ["1.1", "2"], grad_input=ratio):
                found.append([grads(each, each, x), grads(each, each, x[1:].repeat(3, 1))])
        torch.testing.assert_close(*found)


def test_what_cant_be_compiled_is_refused_by_name():
    model = blocks()
    compiled = torch.compile(model, backend="aot_eager")
    with pytest.raises(GradtapError, match=r"function relu.*torch\.compile"), hook(model, torch.relu, grad_input=ratio):
        compiled(leaf(4))
    with pytest.raises(Exception, match="an address with #"), hook(model, "a.relu#0", grad_input=ratio):
        compiled(leaf(4))


@pytest.mark.parametrize("where", [nn.ReLU, torch.relu])
def test_torch_func(where):
    model, batch = blocks(), torch.randn(3, 4)
    params = dict(model.named_parameters())

    def loss(params, x):
        return torch.func.functional_call(model, params, x).square().sum()

    with hook(model, where, grad_input=ratio), hook(model, "a.fc", grad_params=rules.scale(2)):
        expected = [grads(model, model, x) for x in batch]
        by_x, by_params = torch.func.vmap(torch.func.grad(loss, (1, 0)), (None, 0))(params, batch)
        for sample, wanted in enumerate(expected):
            torch.testing.assert_close([by_x[sample], *(grad[sample] for grad in by_params.values())], wanted)
        torch.testing.assert_close(
            torch.func.jacrev(model)(batch[0]), torch.autograd.functional.jacobian(model, batch[0])
        )
        torch.testing.assert_close(grads(model, torch.func.vmap(model), batch), grads(model, model, batch))
        with pytest.raises(GradtapError, match="forward-mode"):
            torch.func.jacfwd(model)(batch[0])
    assert not torch.allclose(grads(model, model, batch[0])[0], expected[0][0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_jit_trace_while_a_trace_is_open():
    model, x = mlp(), torch.randn(3, 4)
    plain = grads(model, model, x)
    with gradtap.trace(model):
        scripted = torch.jit.trace(model, x)
        torch.testing.assert_close(grads(model, model, x), plain)
    torch.testing.assert_close(grads(model, scripted, x), plain)


def test_a_custom_backward_compiles_with_a_graph_break_and_is_refused_by_name_without():
    plain, x = mlp(), torch.randn(3, 4)
    for custom in (
        gradtap.custom_backward(nn.Tanh(), lambda call: call.vjp()),
        Fn(lambda m, x: m.tanh(x), tanh=gradtap.custom_backward(torch.tanh, lambda call: call.vjp())),
    ):
        model = nn.Sequential(plain[0], custom, plain[2])
        early = torch.__version__ < "2.10" and isinstance(custom, Fn)  # its dynamo gives up at the attribute
        with pytest.raises(Exception, match="tanh" if early else r"custom_backward .* fullgraph=True"):
            torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        compiled = torch.compile(model, backend="aot_eager")
        torch.testing.assert_close(grads(model, compiled, x), grads(plain, plain, x))


def test_a_graph_is_supplied_under_compile():
    model, x = Fn(lambda m, x: (x > 0).float() * m.gain, gain=nn.Parameter(torch.tensor(3.0))), torch.randn(4)
    with hook(model, "", grad_input=rules.straight_through()):
        found = grads(model, torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    torch.testing.assert_close(found, [6.0 * (x > 0), 6.0 * (x > 0).sum()])


def test_autocast():
    model, x = mlp(), torch.randn(3, 4)
    run = torch.autocast("cpu", torch.bfloat16)(model)
    plain = grads(model, run, x)
    with hook(model, "2", grad_input=lambda call: call.vjp()["input"] * 2, grad_params=rules.scale(2)):
        torch.testing.assert_close(grads(model, run, x), [2 * grad for grad in plain])


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = blocks(), torch.randn(3, 4)
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        found = []
        for each in (model, wrapped):
            with hook(each, "a.relu", grad_input=ratio), hook(each, "b.fc", grad_params=rules.reverse()):
                found.append([grads(each, each, x) for _ in range(2)])
        torch.testing.assert_close(*found)
    finally:
        torch.distributed.destroy_process_group()


def test_more_compiled_blocks_than_the_recompile_limit_keep_their_own_hooks():
    model, x, found = nn.Sequential(*(Fn(lambda m, x: m.act(x) + x, act=nn.Tanh()) for _ in range(10))), leaf(3), []
    for compiled in (False, True):
        for block in model if compiled else ():
            block.compile(fullgraph=True, backend="aot_eager")
        with hook(model, "*.act", grad_input=lambda call: call.grad_input * int(call.name[0])):
            found += torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(*found)


def test_a_rewriting_tap_breaks_the_graph_or_says_why():
    def doubled(x):
        return gradtap.tap(x.sin(), grad=rules.scale(2)).sum()

    x = leaf(3)
    torch.compile(doubled, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())
    torch.compiler.reset()
    scale = rules.scale(2)
    with pytest.raises(Exception, match=r"use gradtap\.hook"):
        torch.compile(lambda x: gradtap.tap(x, grad=scale), fullgraph=True, backend="aot_eager")(x)
