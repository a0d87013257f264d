"""The corners of capture: side exits, pass-through calls, dtypes, and living beside PyTorch's own features."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, leaf, mlp, row, squares
from torch import nn
from twin import check

import gradtap


def test_a_side_exit_is_part_of_grad_input():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def forward(m, x):
        m.aside = [Double.apply(x), x * 10]
        return x * 100

    model = Fn(forward)
    with gradtap.trace(model) as t:
        (model(leaf()) + sum(model.aside)).backward()
    assert (t[""].grad_output, t[""].grad_input) == (1, 112)


def test_an_output_also_used_inside_counts_only_outside_consumers():
    model = Fn(lambda m, x: {"logits": (y := x * 2), "loss": y * 3})
    with gradtap.trace(model) as t:
        out = model(leaf())
        (out["loss"] + 10 * out["logits"]).backward()
    assert t[""].grad_outputs == {"output.logits": 10, "output.loss": 1}


def test_a_call_that_returns_its_input_is_marked_and_shows_later_uses():
    model = Fn(lambda m, x: 100 * x + 2 * m.drop(x) + 3 * x, drop=nn.Dropout().eval())
    with gradtap.trace(model) as t:
        model(leaf()).backward()
    assert t["drop"].passthrough
    assert t["drop"].grad_output == t["drop"].grad_input == 5
    assert "returns its own input" in str(t)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_each_call_has_its_share_of_a_reused_weight(dtype):
    def step(model):
        x = leaf(3, 4)
        with torch.autocast("cpu", dtype):
            loss = model(x).float().square().sum()
        loss.backward()
        return loss

    model = Fn(lambda m, x: m.fc(m.fc(x).tanh()) + m.other(x), fc=nn.Linear(4, 4), other=nn.Linear(4, 4))
    t = check(model, step, rtol=2e-2)
    assert t["fc#0"].grad_params["weight"].dtype == torch.float32


def test_statistics_are_in_true_units_under_a_grad_scaler():
    model, x = mlp(), leaf(2, 4)
    with gradtap.trace(model) as plain:
        (model(x).sum() / 4).backward()
    model.zero_grad()
    with gradtap.trace(model) as scaled:
        (torch.amp.GradScaler("cpu").scale(model(x).sum()) / 4).backward()
    assert scaled["0"].loss_scale == 65536
    assert torch.equal(scaled["0"].grad_output, plain["0"].grad_output * 65536)
    assert [r["norm"] for r in scaled.rows()] == pytest.approx([r["norm"] for r in plain.rows()])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
def test_every_dtype(dtype):
    def step(model):
        loss = model(torch.randn(2, 3, 4, dtype=dtype, requires_grad=True)).abs().sum()
        loss.backward()
        return loss

    check(nn.Sequential(nn.Linear(4, 4, dtype=dtype), Fn(lambda m, x: x.mul_(2)), nn.Tanh()), step)


def test_channels_last_and_frozen_parts():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model.to(memory_format=torch.channels_last)[2].requires_grad_(False)
    t = check(model, squares(2, 3, 6, 6))
    assert t["2"].grad_params == {"weight": None, "bias": None}


def test_native_hooks_of_every_kind_keep_working_and_forward_hooks_are_inside_the_call():
    seen = []
    model = nn.Sequential(Fn(lambda m, x: x * 2), Fn(lambda m, x: x * 3))
    model[0].register_forward_pre_hook(lambda m, args: args[0] * 5)
    model[0].register_forward_hook(lambda m, args, out: out * 7)
    model[1].register_full_backward_hook(lambda m, grad_in, grad_out: seen.append(grad_in[0].item()))
    with gradtap.trace(model) as t:
        out = model(leaf())
        out.register_hook(lambda grad: grad * 10)
        out.backward()
    assert seen == [30]
    assert (t[""].grad_output, t["0"].grad_output, t["0"].grad_input) == (10, 30, 2100)
    assert len(model[0]._forward_hooks) == 1


def test_a_backward_inside_a_custom_backward_is_part_of_the_pass():
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = ctx.x.requires_grad_()
                ctx.layer(x).backward(grad)
            return x.grad, None

    model = Fn(lambda m, x: Again.apply(x, m.fc), fc=nn.Linear(4, 4))
    check(model, squares(2, 4), reference=Fn(lambda m, x: m.fc(x), fc=model.fc))


def test_kept_gradients_survive_clipping_and_later_passes():
    model = Fn(lambda m, x: m.inner(m.weight.view(4)), inner=Fn(lambda m, x: x + 1))
    model.weight = nn.Parameter(torch.ones(2, 2))
    with gradtap.trace(model) as t:
        (model(None) * torch.tensor([1.0, 2, 3, 4])).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    assert t["inner"].grad_output.tolist() == [1, 2, 3, 4]
    assert row(t, "weight", "param_grad")["absmax"] == 4


def test_forward_values_are_those_at_the_call():
    model = nn.Sequential(Fn(lambda m, x: x * 1), nn.ReLU(inplace=True), nn.Softmax(dim=0))
    with gradtap.trace(model, keep="all") as t, torch.no_grad():
        model(torch.tensor([-3.0, 2.0]))
    assert t["0"].output.tolist() == t["1"].input.tolist() == [-3, 2]
    assert t["1"].output.tolist() == [0, 2]


def test_the_attention_fast_path_is_left_alone():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with gradtap.trace(model, keep="all"):
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)
    assert not expected[1, 3:].any()


def test_functions_can_be_selected():
    model = Fn(lambda m, x: (F.relu(m.act(x) - 1) * 2).relu_() * 3, act=nn.ReLU())
    with gradtap.trace(model, torch.relu) as t:
        model(torch.tensor([-1.0, 0.5, 2.0], requires_grad=True)).sum().backward()
    assert [call.address for call in t.calls] == ["act/relu", "/relu#0", "/relu#1"]
    assert t["/relu#1"].grad_output.tolist() == [3, 3, 3]
    assert t["/relu#0"].grad_inputs["input"].tolist() == [0, 0, 6]


@pytest.mark.parametrize("default", [None, "cpu"])
def test_a_trace_may_open_and_close_across_device_blocks(default):
    stack, model = torch.overrides._get_current_function_mode_stack, mlp()
    torch.set_default_device(default)
    try:
        before = stack()
        with torch.device("meta"):
            t = gradtap.trace(model)
        with t:
            assert torch.ones(1).device.type == "cpu"
            torch.set_default_device("cpu")
            model(leaf(2, 4)).sum().backward()
            torch.set_default_device(default)
        assert t["0"].grad_input is not None
        assert len(stack()) == len(before)
    finally:
        torch.set_default_device(None)
        del torch._GLOBAL_DEVICE_CONTEXT.device_context  # or get_default_device raises on PyTorch 2.9
    assert not stack()


@pytest.mark.parametrize("how", ["export", "make_fx", "fake"])
def test_code_without_values_passes_through(how):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = mlp(), torch.randn(2, 4)
    with gradtap.trace(model) as t:
        if how == "export":
            torch.export.export(model, (x,))
        elif how == "make_fx":
            assert "isfinite" not in make_fx(model)(x).code
        else:
            with FakeTensorMode(allow_non_fake_inputs=True):
                model(torch.randn(2, 4))
        model(x).sum().backward()
    assert [call.address for call in t.calls] == ["", "0", "1", "2"]
    assert "torch.export" in str(t)


def test_a_gradient_inside_a_plain_object_is_not_none():
    model = nn.Sequential(
        Fn(lambda m, x: torch.distributions.Independent(torch.distributions.Normal(m.a(x), 1), 1), a=mlp()),
        Fn(lambda m, d: d.rsample()),
    )
    with gradtap.trace(model) as t:
        model(torch.randn(2, 4)).sum().backward()
    with pytest.raises(gradtap.GradtapError, match="'output', a Independent"):
        _ = t["0"].grad_output
    with pytest.raises(gradtap.GradtapError, match="inside 'x'"):
        _ = t["1"].grad_input
    assert "linear" in t.explain("0")
    assert "No gradient" not in t.explain("0")


def test_token_ids_beside_a_cache_have_no_gradient():
    model = Fn(lambda m, x: m.embed(x[0]) + x[1].past, embed=nn.Embedding(3, 4))
    with gradtap.trace(model) as t:
        model((torch.tensor([1]), SimpleNamespace(past=leaf(4) * 2))).sum().backward()
    assert t[""].grad_input is None


def test_with_no_root_the_empty_name_explains_the_whole_pass():
    with gradtap.trace() as t:
        leaf(3).tanh().sum().backward()
    assert "tanh" in t.explain("")
