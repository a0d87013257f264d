"""`trace(force_grad=True)`, against the same model with its weights and inputs requiring gradients."""

import copy

import pytest
import torch
from helpers import Fn, flat, mlp
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradtap

IDS = torch.tensor([[1, 4, 2], [0, 4, 3]])


def frozen(model):
    return copy.deepcopy(model).requires_grad_(False)


def gradients(model, *args, **options):
    with gradtap.trace(model, **options) as t:
        model(*args).sin().sum().backward()
    assert t.findings == []
    return {call.address: call.grad_output for call in t}


def checkpointed(m, ids):
    return checkpoint(lambda ids: m.net(m.embed(ids)), ids, use_reentrant=False)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Embedding(5, 4), nn.ReLU(inplace=True), mlp()),
        lambda: nn.Sequential(nn.EmbeddingBag(5, 4), mlp()),
        lambda: Fn(lambda m, ids: m.net(m.table[ids]), table=nn.Parameter(torch.randn(5, 4)), net=mlp()),
        lambda: Fn(checkpointed, embed=nn.Embedding(5, 4), net=mlp()),
        lambda: nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval(),
    ],
)
def test_a_frozen_model_on_ids(build):
    model = build()
    still = frozen(model)
    found = gradients(still, IDS, force_grad=True, where=lambda name, module: "out_proj" not in name)
    assert_close(found, gradients(model, IDS, where=lambda name, module: "out_proj" not in name))
    assert None not in found.values()
    assert not any(parameter.requires_grad or parameter.grad is not None for parameter in still.parameters())


def test_a_frozen_language_model():
    architectures = pytest.importorskip("architectures")
    model, batch = architectures.gpt2().eval(), architectures.tokens()
    traces = []
    for each in (model, frozen(model)):
        with gradtap.trace(each, ["**.mlp", "**.wte", "**.wpe"], force_grad=each is not model) as t:
            each(**batch).loss.backward()
        traces.append([call.grad_output for call in t])
    assert_close(*traces)
    assert t.findings == []


class AsksForAGraph(nn.Linear):
    """As wav2vec 2.0 does."""

    def forward(self, x):
        x = x[:, None]
        x.requires_grad = True
        return super().forward(x).softmax(0)


def test_a_forward_may_set_the_flag_of_its_input():
    model, x = AsksForAGraph(4, 4), torch.randn(3, 4)
    assert_close(gradients(frozen(model), x, force_grad=True), gradients(model, x))


def test_the_probes_give_such_a_forward_a_graph_too():
    model = AsksForAGraph(4, 4)
    with gradtap.trace(model, verify=True) as t:
        model(torch.randn(3, 4)).square().sum().backward()
    assert [finding.kind for finding in t.findings] == ["mixing"]


def test_inputs_keep_their_flags_containers_and_writes():
    class Model(nn.Module):
        def forward(self, batch, *, same):
            assert batch["x"] is same
            batch["seen"] = True
            return batch["x"].mul_(2).sin()

    model, x = Model(), torch.ones(3)
    batch = {"x": x}
    with gradtap.trace(model, force_grad=True) as t:
        model(batch, same=x).sum().backward()
    assert (batch["x"] is x, batch["seen"], x.tolist(), x.requires_grad, x.grad) == (True, True, [2] * 3, False, None)
    assert_close(t[""].grad_input, 2 * x.cos())


def test_a_model_that_learns_gets_the_same_gradients():
    model, x = mlp(), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    gradients(model, x, force_grad=True)
    assert_close([parameter.grad for parameter in model.parameters()], expected, rtol=0, atol=0)


def test_a_checkpoint_around_the_whole_model_and_a_loss_module():
    model, x, target = frozen(mlp()), torch.randn(3, 4), torch.randn(3, 4)
    with gradtap.trace(force_grad=True) as t:
        nn.MSELoss()(checkpoint(model, x, use_reentrant=False), target).backward()
    (expected,) = torch.autograd.grad(nn.MSELoss()(model(x.requires_grad_()), target), x)
    assert_close(t["Sequential"].grad_input, expected)
    assert t["MSELoss"].grad_inputs["target"] is None


def test_under_no_grad_it_does_nothing():
    model = frozen(nn.Sequential(nn.Embedding(5, 4), mlp()))
    with gradtap.trace(model, force_grad=True, keep="all"), torch.no_grad():
        assert not model(IDS).requires_grad


def test_without_it_the_error_says_to_pass_it():
    model = frozen(nn.Sequential(nn.Embedding(5, 4), mlp()))
    with pytest.raises(RuntimeError, match="does not require grad") as caught, gradtap.trace(model) as t:
        model(IDS).sum().backward()
    assert "force_grad=True" in caught.value.__notes__[0]
    assert "force_grad=True" in flat(t.findings[0])
    model[1][2].requires_grad_()
    with gradtap.trace(model) as t:
        model(IDS).sum().backward()
    assert "force_grad=True" in flat(t.explain("0"))
