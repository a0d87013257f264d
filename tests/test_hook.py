"""Hooks: their reach, their forward values, and what they refuse."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from architectures import MODELS, training_step
from helpers import Fn, flat, leaf, line_marked, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import assert_same_gradient, outcome

import gradtap
from gradtap import GradtapError, GradtapWarning, hook, rules


def grad_of(model, *values):
    x = torch.tensor(values, requires_grad=True)
    model(x * 1).sum().backward()
    return x.grad.tolist()


def times(k):
    return Fn(lambda m, x: x * k)


def test_a_rule_reads_the_input_of_an_in_place_relu():
    seen = []
    model = nn.Sequential(nn.ReLU(inplace=True), Fn(lambda m, x: x.add_(0)))
    model[0] = Fn(lambda m, x: m.relu(x) + 0, relu=model[0])
    with hook(model, nn.ReLU, grad_input=lambda call: seen.extend([call.input.tolist(), call.output.tolist()])):
        assert grad_of(model, -3.0, 2.0) == [0, 1]
    assert seen == [[-3, 2], [0, 2]]


def test_a_module_used_twice_has_its_own_values_each_time():
    seen = []
    model = Fn(lambda m, x: m.act(m.act(x) * 2), act=nn.ReLU())
    with hook(model, "act", grad_output=lambda call: seen.append((call.address, call.input.item()))):
        grad_of(model, 1.0)
        grad_of(model, 5.0)
    assert seen == [("act#1", 2), ("act#0", 1), ("act#1", 10), ("act#0", 5)]
    with hook(model, "act#1", grad_output=rules.scale(10)) as handle:
        assert grad_of(model, 1.0) == grad_of(model, 1.0) == [20]
    assert handle.count == 2


@pytest.mark.parametrize(
    "spelling",
    [torch.relu, F.relu, torch.Tensor.relu, torch.relu_, F.relu_, lambda x: x.relu_(), lambda x: F.relu(x, True)],
)
def test_a_function_selector_covers_every_spelling(spelling):
    model = nn.Sequential(Fn(lambda m, x: spelling(x)), times(1), nn.ReLU(inplace=True))
    with hook(model, F.relu, grad_input=rules.scale(3)) as handle:
        assert grad_of(model, -1.0, 2.0) == [0, 9]
    assert handle.count == 2


def test_operators_and_arguments_of_functions():
    seen = {}

    def forward(m, x):
        y = 1 + x
        y += x @ torch.eye(2)
        return (3 - y).softmax(0)[0]

    model = Fn(forward)
    with hook(model, [torch.add, torch.matmul, torch.sub, F.softmax], grad_input=lambda c: seen.update({c.address: c})):
        grad_of(model, 1.0, 2.0)
    assert list(seen) == ["/softmax", "/sub", "/add#1", "/matmul", "/add#0"]
    assert seen["/softmax"].arguments["dim"] == 0
    assert list(seen["/add#1"].grad_inputs) == ["input", "other"]
    assert seen["/sub"].inputs["other"].tolist() == [3, 5]


def test_with_no_model_functions_and_modules_are_followed_anywhere():
    x = leaf()
    with hook(None, [torch.exp, nn.Identity], grad_input=rules.scale(2)):
        nn.Identity()(x.exp()).backward()
    assert x.grad == 4 * x.exp()


def test_a_module_made_inside_a_forward():
    model = Fn(lambda m, x: nn.ReLU()(input=m.relu(x)), relu=nn.ReLU())
    with hook(model, nn.ReLU, grad_input=rules.scale(2)):
        assert grad_of(model, 1.0) == [4]


def test_a_new_grad_input_leaves_the_skip_path_and_the_parameters_alone():
    model = Fn(lambda m, x: m.fc(x) + 100 * x, fc=nn.Linear(1, 1, bias=False))
    nn.init.constant_(model.fc.weight, 3)
    for side, expected in [("grad_input", (106, 5)), ("grad_output", (106, 10)), ("grad_params", (103, 10))]:
        model.zero_grad()
        with hook(model, "fc", **{side: rules.scale(2)}):
            assert (*grad_of(model, 5.0), model.fc.weight.grad.item()) == expected


def test_with_tied_weights_only_this_calls_share_is_replaced():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, 3)
    with hook(model, "1", grad_params=rules.stop()):
        grad_of(model, 2.0)
    assert model[0].weight.grad == 6
    assert model[1].weight is model[0].weight


class Two(nn.Module):
    def forward(self, a, b):
        return {"sum": 5 * a + 2 * b, "first": a * 7}


def test_several_inputs_and_outputs_by_name_or_in_order():
    model, a, b = Two(), leaf(), leaf()
    fill = {"output.first": torch.tensor(10.0)}
    with hook(model, "", grad_output=lambda call: fill, grad_input=lambda call: (call.grad_inputs["a"], None)):
        model(b=b, a=a)["sum"].backward()
    assert (a.grad, b.grad) == (75, None)


def test_hooks_chain_in_the_order_added():
    model = times(1)
    for side in ("grad_input", "grad_output"):
        with hook(model, "", **{side: lambda c: getattr(c, c._side) + 1}), hook(model, "", **{side: rules.scale(10)}):
            assert grad_of(model, 1.0) == [20]


def test_a_hook_on_a_call_that_returns_its_input_acts_on_the_returned_tensor_only():
    model = Fn(lambda m, h: 2 * m.same(h) + 3 * h, same=nn.Identity())
    with hook(model, "same", grad_output=rules.scale(10)):
        assert grad_of(model, 1.0) == [23]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, h: m.same(h).relu_() + h,
        lambda m, h: m.relu(h) + h,
        lambda m, h: (m.same(h)[:1].mul_(3), h * h)[1],
        lambda m, h: (m.data(h), h * 2)[1] + m.data(h),
        lambda m, h: (m.append(items := [h]), items[0] * items[1] * (items[0] is h))[1],
    ],
)
def test_aliases_stay_aliases(forward):
    data = Fn(lambda m, h: (h.data.clamp_(max=1), h * 1)[1])
    append = Fn(lambda m, items: items.append(items[0] * 2))
    model = Fn(forward, same=nn.Identity(), relu=nn.ReLU(inplace=True), data=data, append=append)
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    expected = (model(x * 1), grad_of(model, -1.0, 2.0))
    with hook(model, "*", grad_input=lambda call: None):
        assert torch.equal(model(x * 1), expected[0])
        assert grad_of(model, -1.0, 2.0) == expected[1]


def test_what_aliases_make_impossible_is_refused():
    def rewritten_under(m, h):
        same = m.same(h)
        h.mul_(2)
        return same

    def keeps(m, h):
        m.kept = h * 2
        return m.kept

    for model in (
        Fn(rewritten_under, same=nn.Identity()),
        Fn(lambda m, h: m.keeps(h).mul_(3) + m.keeps.kept, keeps=Fn(keeps)),
        Fn(lambda m, h: m.both((h, h[:1])), both=Fn(lambda m, pair: pair[0].mul_(2) + pair[1])),
    ):
        with pytest.raises(GradtapError, match="can't"), hook(model, "*", grad_output=lambda call: None):
            grad_of(model, 1.0)


def test_hooks_bind_at_the_forward():
    model, x = times(1), leaf()
    before = model(x)
    with hook(model, "", grad_input=rules.scale(10)):
        inside = model(x)
    (before + inside + model(x)).backward()
    assert x.grad == 12
    assert not model._forward_hooks
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["act#1", "/tanh#1", "step"])
def test_under_checkpointing(where, reentrant, closed):
    def forward(m, x):
        def part(h):
            return (m.step(m.act(m.fc(h))) * h).tanh()

        for _ in range(3):
            x = checkpoint(part, x, use_reentrant=reentrant) if m.training else part(x)
        return x

    model = Fn(forward, fc=nn.Linear(4, 4), act=nn.Sigmoid(), step=Fn(lambda m, x: (x > 0.2).float()))
    x, found = leaf(2, 4), []
    for training in (False, True):
        model.train(training).zero_grad()
        with (
            hook(model, "step", grad_input=rules.straight_through()),
            hook(model, where, grad_output=rules.scale(7)) as handle,
        ):
            loss = model(x).sum()
            if not closed:
                loss.backward()
        if closed:
            loss.backward()
        found.append((model.fc.weight.grad, handle.count))
    torch.testing.assert_close(found[1], found[0])
    assert found[0][0].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_that_checkpoints_the_use_of_its_own_parameter(reentrant):
    model = Fn(lambda m, x: checkpoint(lambda h: h * m.w, x, use_reentrant=reentrant) + m.w)
    model.w, seen = nn.Parameter(torch.tensor(3.0)), []
    with hook(model, "", grad_params=lambda call: seen.append(call.grad_params["w"]) or seen[0] * 10):
        loss = model(torch.tensor(5.0, requires_grad=True))
    loss.backward()
    assert (seen, model.w.grad) == ([6], 60)


def test_a_parameter_reached_by_a_private_reference_is_refused():
    model = Fn(lambda m, x: x * m.kept[0])
    model.w = nn.Parameter(torch.ones(()))
    model.kept = [model.w]
    with pytest.raises(GradtapError, match="reference of its own"), hook(model, "", grad_params=rules.stop()):
        grad_of(model, 1.0)


def test_rules_stay_differentiable():
    class Ratio(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.sigmoid()
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return grad * y / x

    def penalty(model):
        x = leaf(3, 4).double()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 1)).double()
    twin = copy.deepcopy(model)
    twin[1] = Fn(lambda m, x: Ratio.apply(x))
    with hook(model, "1", grad_input=rules.ratio(eps=0)):
        torch.testing.assert_close(outcome(model, penalty), outcome(twin, penalty))


def test_vjp_gives_the_ordinary_backward_with_the_forwards_dropout_and_no_second_update_of_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    found = {}

    def compare(call):
        found.update(call.vjp())
        torch.testing.assert_close(found["input"], call.grad_input)
        return call.vjp(2 * call.grad_output)["input"]

    x = leaf(8, 4)
    with hook(model, "", grad_input=compare), hook(model, "1", grad_input=rules.scale(3)):
        model(x).square().sum().backward()
    torch.testing.assert_close(found["0.weight"], model[0].weight.grad)
    torch.testing.assert_close(x.grad, 2 * found["input"])
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.ones(1), r"expected shape \(2,\).*got shape \(1,\)"),
        (torch.ones(2).double(), "torch.float32.*got.*torch.float64"),
        (torch.ones(2, device="meta"), "on cpu; got.*on meta"),
        ({"y": torch.ones(2)}, "got the name 'y', expected some of 'x'"),
        ((None, None), "got 2 entries, expected 1"),
        (3.0, "got a float"),
    ],
)
def test_a_wrong_result_names_the_call_the_function_and_both_forms(returned, message):
    def wrong(call):  # here
        return returned

    model = Fn(lambda m, x: m.inner(x), inner=times(2))
    with pytest.raises(GradtapError, match=message) as error, hook(model, "inner", grad_input=wrong):
        grad_of(model, 1.0, 2.0)
    assert f"wrong ({__file__}:{line_marked('here')}) on 'inner'" in str(error.value)


def test_an_exception_keeps_its_type_and_the_next_step_works():
    divisors = [1, 0]
    model = times(2)
    with hook(model, "", grad_input=lambda call: call.grad_input * (1 / divisors.pop())):
        with pytest.raises(ZeroDivisionError) as error:
            grad_of(model, 1.0)
        assert grad_of(model, 1.0) == [2]
    assert "grad_input hook of ''" in error.value.__notes__[0]


def test_a_forward_that_raises_leaves_the_model_whole():
    model = nn.Linear(3, 1)
    with hook(model, "", grad_params=rules.scale(2)):
        with pytest.raises(RuntimeError, match="shapes"):
            grad_of(model, 1.0)
        assert isinstance(model.weight, nn.Parameter)
        grad_of(model, 1.0, 1.0, 1.0)
    assert model.bias.grad == 2


def test_an_in_place_edit_reaches_no_other_branch():
    def vandal(call):
        call.input.zero_()
        call.output.zero_()
        return call.grad_output.mul_(10)

    model = Fn(lambda m, x: m.exp(x) + x * x, exp=Fn(lambda m, x: x.exp()))
    with hook(model, "exp", grad_output=vandal):
        assert grad_of(model, 1.0) == pytest.approx([10 * torch.e + 2])
    with (
        pytest.warns(GradtapWarning, match="returned None"),
        hook(model, "exp", grad_output=lambda c: vandal(c) and None),
    ):
        assert grad_of(model, 1.0) == pytest.approx([torch.e + 2])


def test_what_is_not_at_hand_raises():
    model = times(2)
    with pytest.raises(GradtapError, match="save=False"), hook(model, "", grad_input=lambda c: c.input, save=False):
        grad_of(model, 1.0)
    with pytest.raises(GradtapError, match="not computed"), hook(model, "", grad_output=lambda c: c.grad_input):
        grad_of(model, 1.0)
    for options in ({}, {"grad_input": 3}, {"grad_input": rules.stop}, {"grad_output": rules.guided()}):
        with pytest.raises(GradtapError):
            hook(model, "", **options)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (nn.Linear, "'attn.out_proj' never ran as a module"),
        (torch.softmax, "inside multi_head_attention_forward"),
        ("spare", "matched nothing that ran"),
        ("fc", "nothing to act on"),
    ],
)
def test_a_rule_is_never_skipped_in_silence(where, message):
    attention = nn.MultiheadAttention(4, 2)
    model = Fn(lambda m, x: m.attn(h := m.fc(x), h, h)[0], fc=nn.Linear(4, 4), attn=attention, spare=nn.Tanh())
    with pytest.warns(GradtapWarning, match=message), hook(model, where, grad_input=rules.stop()):
        model(torch.randn(3, 2, 4)).sum().backward()


def test_a_copy_of_a_hooked_model_is_clean():
    model, buffer = mlp(), io.BytesIO()
    with hook(model, "**", grad_output=rules.stop()):
        torch.save(model, buffer)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert not any(m._forward_hooks or m._forward_pre_hooks_with_kwargs for m in other.modules())
            assert any(grad_of(other, 1.0, 2.0, 3.0, 4.0))
        assert not any(grad_of(model, 1.0, 2.0, 3.0, 4.0))
    assert b"gradtap" not in buffer.getvalue()


def test_a_thousand_steps_leave_nothing_with_the_collector_off():
    model, kept = mlp(), []

    def rule(call):
        kept.append(weakref.ref(call._scene.arguments["input"].untyped_storage()))
        return call.grad_input * call.output.mean()

    def steps(count):
        for _ in range(count):
            loss = model(leaf(2, 4)).sum()
            loss.backward()
        return loss

    gc.collect()
    gc.disable()
    try:
        with hook(model, "1", grad_input=rule), hook(model, ["0", F.linear], grad_output=rules.scale(1)):
            steps(10)
            kept.clear()
            before = len(gc.get_objects())
            loss = steps(1000)
            assert not any(reference() for reference in kept)
            del loss, kept[:]
            model(leaf(2, 4))
            assert len(gc.get_objects()) - before < 100
    finally:
        gc.enable()


def test_a_trace_shows_each_replacement():
    def boost(call):  # here
        return call.grad_output * 200

    model = Fn(lambda m, x: gradtap.tap(m.fc(x).tanh(), "out", grad=rules.reverse()), fc=nn.Linear(2, 2))
    with (
        hook(model, "fc", grad_output=boost),
        gradtap.trace(model) as t,
        hook(model, torch.tanh, grad_input=rules.scale(2)),
    ):
        model(leaf(2)).sum().backward()
    (change,) = t["fc"].replaced
    assert (change.side, change.hook, change.line) == ("grad_output", "boost", line_marked("here"))
    assert torch.equal(change.after, change.before * 200)
    assert torch.equal(t["fc"].grad_output, change.after)
    assert t.taps["out"].grad.tolist() == [-1, -1]
    assert [change.key for change in t[""].replaced] == ["/tanh.input"]
    assert all(f"hook {name}" in flat(t.explain("")) for name in ("boost", "scale(2)", "reverse(1)"))
    assert "fc *" in str(t)


def test_a_tap_with_a_rule_rewrites_only_what_comes_back_through_it():
    x = leaf(2)
    tapped = gradtap.tap(x, grad=lambda call: call.grad_output * 10)
    (tapped.mul_(2) + x).sum().backward()
    assert x.grad.tolist() == [21, 21]


def test_the_attention_fast_path_is_left_alone():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
    with hook(model, [nn.LayerNorm, torch.relu], grad_input=rules.scale(1)):
        with torch.no_grad():
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)
        model(x).sum().backward()


@pytest.mark.parametrize("name", MODELS)
def test_scaling_down_and_up_again_at_every_call_of_a_real_model(name):
    build, batch = MODELS[name]
    model = build().train()
    plain = outcome(copy.deepcopy(model), training_step(batch))
    back = {"grad_input": rules.scale(0.5), "grad_params": rules.scale(0.5)}
    leaves = lambda name, module: not list(module.children()) and name != "shared"  # noqa: E731
    with hook(model, "**", grad_input=lambda call: None), hook(model, leaves, grad_output=rules.scale(2), **back):
        hooked = outcome(model, training_step(batch))
    assert hooked[0] == plain[0]
    for got, expected in zip(hooked[2:], plain[2:], strict=True):
        assert_same_gradient(got, expected, name, rtol=1e-4, floor=1e-6)
