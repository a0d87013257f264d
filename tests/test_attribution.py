"""`attribute` as users call it: inputs, targets, layers, rules, self-checks, errors and pictures."""

import copy
import gc
import html.parser
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attribution_models import IDS, Net, around, convnet, optional, randn, ready, residual_net, text_model
from forks import forked
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradtap
from gradtap import GradtapError, GradtapWarning, attribute
from gradtap._attribution.methods import NAMES


def images():
    return randn(2, 3, 12, 12)


def test_the_core_does_not_import_attribution():
    code = "import sys, gradtap; print(any('_attribution' in name for name in sys.modules), gradtap.attribute.__name__)"
    assert forked("-c", code).stdout.split() == ["False", "attribute"]


@pytest.mark.parametrize("method", NAMES)
def test_a_batch_is_its_samples_and_the_model_is_left_alone(method):
    model, x = residual_net(in_place=True), images()
    model.conv1.requires_grad_(False)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    before, kept = copy.deepcopy(model), x.clone()
    options = {"noise": 0} if method == "smoothgrad" else {}
    with torch.inference_mode():
        whole = attribute(model, x, [2, -1], method=method, **options)
    for row, target in enumerate([2, 3]):
        alone = attribute(model, x[row : row + 1], target, method=method, **options)
        assert torch.allclose(whole.values[row], alone.values[0])
        if method in ("gradient", "smoothgrad", "guided", "gradcam"):
            assert whole.residual is whole.absorbed is None
        else:
            assert torch.allclose(whole.absorbed[row], alone.absorbed[0])
    assert torch.equal(x, kept)
    assert not x.requires_grad
    assert not whole.values.requires_grad
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert [p.grad is None for p in model.parameters()].count(False) == 1
    assert model.head.weight.grad.eq(1).all()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_model_in_training_mode_gets_a_warning_and_keeps_its_statistics():
    model = ready(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 2))).train()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(GradtapWarning, match="training mode") as caught:
        result = attribute(model, randn(5, 4), lambda out: out[:, 0].sum(), method="deeplift", baseline=randn(5, 4))
    assert len(caught) == 1
    assert result.residual.abs().max() < 1e-10  # so both runs had one dropout mask
    assert model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_an_error_in_the_model_leaves_nothing_behind():
    model = convnet()
    with pytest.raises(RuntimeError, match="channels"):
        attribute(model, randn(2, 5, 12, 12), 0, method="lrp", layer="3")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not model[3]._forward_hooks


@pytest.mark.parametrize("method", ["guided", "deeplift", "lrp-gamma"])
def test_activations_are_freed_without_the_garbage_collector(method):
    model, seen = residual_net(in_place=False), []
    model.relu.register_forward_hook(lambda _, args, output: seen.append(weakref.ref(output.untyped_storage())))
    attribute(model, images(), 0, method=method)
    gc.disable()
    try:
        seen.clear()
        result = attribute(model, images(), 0, method=method)
        assert result.values.any()
        assert {reference() for reference in seen} == {None}
    finally:
        gc.enable()


def test_values_are_shaped_as_the_inputs():
    model = ready(Net(lambda self, a, b, scale=1: self.f(a * scale) + b["c"].sum(1, keepdim=True), f=nn.Linear(3, 2)))
    a, c = randn(2, 3), randn(2, 4)
    values = attribute(model, {"b": {"c": c}, "a": a, "scale": 2}, 0, method="lrp").values
    assert torch.allclose(values["b"]["c"], c)
    assert torch.allclose(values["a"], 2 * a * model.f.weight[0], atol=1e-4)
    values = attribute(model, (a, {"c": c}), 0, method="deeplift", baseline=(a, {"c": 1})).values
    assert not values[0].any()
    assert torch.allclose(values[1]["c"], c - 1)


def test_an_additive_mask_among_the_inputs_is_a_constant():
    model = ready(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))
    inputs = (randn(2, 4, 6), nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64))
    result = attribute(model, inputs, lambda out: out[:, 1, 0], method="deeplift")
    assert result.values[1] is None
    assert result.values[0][:, :2].all()
    assert not result.values[0][:, 2:].any()


def test_the_target_function_gets_rules_too():
    model, x, probe = convnet(), images(), ready(nn.Linear(4, 2))

    def target(out):
        return probe(out).softmax(1)[:, 0]

    result = attribute(model, x, target, method="deeplift")
    assert torch.allclose(result.values.sum((1, 2, 3)), target(model(x)) - target(model(0 * x)))
    assert probe.weight.grad is None


@pytest.mark.parametrize("method", ["deeplift", "lrp-epsilon-plus"])
def test_a_layer_gets_what_passes_through_it(method):
    model, x = residual_net(in_place=True), images()
    total = (model(x) - (model(0 * x) if method == "deeplift" else 0))[:, 1]
    for layer, bypassed in [("conv1", False), ("relu#1", False), (model.norm2, True)]:
        result = attribute(model, x, 1, method=method, layer=layer)
        assert result.values.shape == (2, 5, 10, 10)
        assert torch.allclose(result.values.sum((1, 2, 3)) + result.absorbed + result.residual, total)
        assert (result.residual.abs().max() > 1e-9) == bypassed


def patch_model():
    """Its later modules give four axes that are not feature maps: channels last, then attention's heads."""

    def forward(self, x):
        x = self.norm(self.patches(x).permute(0, 2, 3, 1)).flatten(1, 2)
        heads = self.heads(x.unflatten(-1, (2, 4)).transpose(1, 2))
        return self.head((self.softmax(heads @ heads.mT) @ heads).flatten(1))

    children = {"patches": nn.Conv2d(3, 8, 4, 4), "norm": nn.LayerNorm(8), "heads": nn.Identity()}
    return ready(Net(forward, **children, softmax=nn.Softmax(-1), head=nn.Linear(72, 3)))


def test_gradcam_takes_only_feature_maps(tmp_path):
    model, x = patch_model(), images()
    result = attribute(model, x, 1, method="gradcam")
    assert "at 'patches'" in repr(result)
    assert torch.equal(result.values, attribute(model, x, 1, method="gradcam", layer="patches").values)
    for layer in ("norm", "heads"):
        with pytest.raises(GradtapError, match="channels first"):
            attribute(model, x, 1, method="gradcam", layer=layer)
        with pytest.raises(GradtapError, match=r"Plot \.values yourself"):
            attribute(model, x, 1, method="attnlrp", layer=layer).save(tmp_path / "map.png")


def test_gradcam_is_not_misled_by_attention_over_as_many_tokens_as_the_grid_is_wide():
    def forward(self, x):
        rows = self.conv(x).mean(3).mT.unsqueeze(1)
        return self.head((self.softmax(rows @ rows.mT) @ rows).flatten(1))

    model = ready(Net(forward, conv=nn.Conv2d(3, 8, 4, 4), softmax=nn.Softmax(-1), head=nn.Linear(24, 3)))
    assert "at 'conv'" in repr(attribute(model, images(), 1, method="gradcam"))


def test_gradcam_takes_the_joined_branches_of_a_last_block():
    block = Net(lambda self, x: torch.cat([self.a(x), self.b(x)], 1), a=nn.Conv2d(3, 2, 1), b=nn.Conv2d(3, 4, 1))
    model = ready(Net(lambda self, x: self.block(x).mean((2, 3)), block=block))
    assert "at 'block'" in repr(attribute(model, images(), 1, method="gradcam"))


def test_a_result_can_be_pickled():
    result = attribute(convnet(), images(), 0, method="lrp")
    restored = pickle.loads(pickle.dumps(result))
    assert torch.equal(restored.values, result.values)
    assert restored._repr_html_() == result._repr_html_()


def test_rules_override_modules_functions_and_addresses():
    model, x = convnet(), images()
    plain = attribute(model, x, 1, method="gradient").values
    guided = attribute(model, x, 1, method="guided").values
    for where in (nn.ReLU, torch.relu, ("1", "4/relu", "7#0")):
        assert torch.allclose(
            attribute(model, x, 1, method="gradient", rules={where: gradtap.rules.guided()}).values, guided
        )
        ordinary = {where: lambda call: call.vjp()["input"]}
        assert torch.allclose(attribute(model, x, 1, method="guided", rules=ordinary).values, plain)
    doubled = attribute(model, x, 1, method="lrp", rules={"2": gradtap.rules.scale(2)})
    assert torch.allclose(doubled.values, 2 * attribute(model, x, 1, method="lrp").values)
    assert doubled.residual.abs().min() > 0


@pytest.mark.parametrize("method", ["deeplift", "lrp-gamma"])
def test_a_rule_that_changes_nothing_leaves_in_place_ops_right(method):
    model, x = residual_net(in_place=True), images()
    result = attribute(model, x, 1, method=method, rules={("relu", torch.add): lambda call: None})
    assert torch.allclose(result.values, attribute(model, x, 1, method=method).values)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize(
    ("function", "method", "names"),
    [
        (torch.lgamma, "deeplift", ["1/lgamma"]),
        (lambda x: x.cumprod(1).relu().cumprod(1), "lrp", ["1/cumprod#0", "1/cumprod#1"]),
        (Cube.apply, "deeplift", ["1/Cube"]),
        (lambda x: x.softmax(1), "lrp", ["1/softmax"]),
        (F.gelu, "guided", ["1/gelu"]),
    ],
)
def test_an_op_without_a_rule_is_named_until_it_is_given_one(function, method, names):
    model, x = ready(nn.Sequential(nn.Linear(3, 3), Net(lambda _, x: function(x)), nn.Linear(3, 2))), randn(8, 3)
    with pytest.warns(GradtapWarning, match=f"no rule for '{names[0]}'"):
        assert attribute(model, x, 0, method=method).uncovered == names
    assert attribute(model, x, 0, method=method, rules={"1": gradtap.rules.ratio()}).uncovered == []


def test_an_op_that_the_target_does_not_use_is_not_named():
    model = ready(Net(lambda self, x: torch.cat([self.f(x), x.cumprod(1)], 1), f=nn.Linear(3, 2)))
    assert attribute(model, randn(2, 3), 0, method="deeplift").uncovered == []


def test_a_dependence_outside_autograd_gets_a_warning():
    with pytest.warns(GradtapWarning, match="unaccounted for"):
        result = attribute(around(lambda x: x + 5 * x.detach()), randn(2, 4, 6), 0, method="deeplift")
    assert result.residual.abs().min() > 0


@pytest.mark.parametrize("method", ["guided", "deeplift", "lrp-gamma"])
def test_checkpointed_compiled_and_traced_models_get_the_same_values(method):
    model, x = convnet(), images()
    expected = attribute(model, x, 1, method=method).values
    saving = Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=model).eval()
    assert torch.allclose(attribute(saving, x, 1, method=method).values, expected)
    assert torch.allclose(attribute(torch.compile(model, backend="eager"), x, 1, method=method).values, expected)
    with gradtap.trace(model):
        assert torch.allclose(attribute(model, x, 1, method=method).values, expected)


@pytest.mark.filterwarnings("ignore:.*unaccounted for")
@pytest.mark.parametrize("method", ["guided", "gradcam", "deeplift", "lrp-epsilon-plus"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(method, autocast):
    model, x = residual_net(in_place=True).float(), images().float()
    expected = attribute(model, x, 1, method=method).values
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        values = attribute(*((model, x) if autocast else (model.bfloat16(), x.bfloat16())), 1, method=method).values
    assert (values - expected).norm() <= 0.15 * expected.norm()


def test_a_branch_on_another_thread_is_not_dropped():
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(torch.tanh, x).result()

    model, x = Net(forward).eval(), randn(2, 1)
    assert torch.allclose(attribute(model, x, 0, method="gradient").values, 2 - x.tanh() ** 2)
    with pytest.raises(GradtapError, match="another thread"):
        attribute(model, x, 0, method="guided")


def test_a_tensor_with_a_graph_from_before_is_a_constant():
    weight = nn.Parameter(randn(3)).exp()
    model, x = Net(lambda _, x: x * weight).eval(), randn(2, 3)
    assert torch.allclose(attribute(model, x, lambda out: out.sum(1), method="lrp").values, x * weight)


def branching(self, x):
    return self.a(x) if x.any() else self.b(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shap"}, "Pass one of 'gradient', .* 'attnlrp'"),
        ({"target": 4}, "4 is out of range. Pass an index from 0 to 3"),
        ({"target": [0, 1, 2]}, "one index for each of the 2 samples"),
        ({"target": 0.5}, "must be an index"),
        ({"target": "cat"}, "must be an index"),
        ({"target": lambda out: out}, r"one floating number a sample.*\(2, 4\)"),
        ({"target": lambda out: out[0]}, "4 numbers, but no input has that many samples"),
        ({"model": Net(lambda _, x: torch.autograd.grad(x.tanh().sum(), x)[0])}, "takes a gradient during the forward"),
        ({"target": lambda out: out[:, 0].detach()}, "No gradient leads"),
        ({"baseline": torch.zeros(3, 12, 12)}, r"shape \(3, 12, 12\), but its input has \(2, 3, 12, 12\)"),
        ({"baseline": "blur"}, "Pass a tensor of the input's shape"),
        ({"method": "lrp", "baseline": 0}, "has no baseline"),
        ({"eps": 0.1}, "has no eps"),
        ({"method": "lrp", "gamma": 0.1}, "has no gamma"),
        ({"steps": 5}, "has no steps"),
        ({"method": "integrated", "steps": 2.5}, "whole number above 0"),
        ({"method": "smoothgrad", "noise": -1}, "0 or more"),
        ({"method": "smoothgrad", "inputs": torch.ones(2, 3, 12, 12).double()}, "only one value. Pass noise="),
        ({"method": "lrp", "eps": 0}, "above 0"),
        ({"layer": "33"}, "Near names: '3'"),
        ({"layer": nn.ReLU}, "matches '1', '4', '7'"),
        ({"layer": torch.relu}, "must be a module"),
        ({"method": "gradcam", "layer": "6"}, "Pass a convolutional layer"),
        ({"rules": gradtap.rules.ratio()}, "must be a dict"),
        ({"inputs": "cat.png"}, "Pass a tensor, a tuple"),
        ({"model": torch.relu}, "must be an nn.Module"),
        ({"model": Net(lambda _, x: {"logits": x})}, "returned a dict.*function of the output"),
        ({"model": nn.Identity()}, r"\(samples, classes\)"),
        ({"model": nn.Flatten(), "method": "gradcam"}, "Pass layer="),
        (
            {"model": Net(branching, a=nn.Flatten(), b=nn.Flatten())},
            "'a/flatten#0' where the baseline ran 'b/flatten#0'",
        ),
        ({"model": nn.EmbeddingBag(20, 3), "inputs": IDS}, "Pass layer="),
        ({"model": text_model(), "inputs": IDS, "baseline": IDS.double()}, "Pass token ids"),
        ({"model": text_model(), "inputs": {"ids": IDS}, "baseline": IDS}, "must be a dict .* 'ids'"),
        ({"model": Net(lambda _, x: checkpoint(torch.flatten, x, 1, use_reentrant=True))}, "use_reentrant=False"),
    ],
)
def test_bad_input_says_what_to_pass(options, message):
    given = {"model": convnet(), "inputs": images(), "target": 0, "method": "deeplift", **options}
    if isinstance(given["model"], nn.Module):
        given["model"].eval()
    with pytest.raises(GradtapError, match=message):
        attribute(**given)


def test_a_heat_map_is_red_for_and_blue_against(tmp_path):
    reader = optional("PIL.Image")
    x = torch.zeros(1, 1, 2, 2)
    x[0, 0, 0] = torch.tensor([1.0, -1.0])
    result = attribute(nn.Flatten().eval(), x, lambda out: out.sum(1), method="lrp")
    result.save(tmp_path / "map.png")
    with reader.open(tmp_path / "map.png") as image:
        width, height = image.size
        first, second, empty = (image.getpixel((width * a // 8, height * b // 4)) for a, b in [(5, 1), (7, 1), (5, 3)])
    assert first[0] > 2 * first[2]
    assert second[2] > 2 * second[0]
    assert empty[0] == empty[1] == empty[2]
    assert "data:image/png" in result._repr_html_()
    assert "data:image/png" in attribute(convnet(), images(), 0, method="lrp", layer="3")._repr_html_()


def test_tokens_stay_text(tmp_path):
    class Page(html.parser.HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.text = set(), []

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)

        def handle_data(self, data):
            self.text.append(data)

    words = ["<s>", "<b>bold</b>", '"&amp;', "naïve"]
    result = attribute(text_model(), IDS, 1, method="lrp")
    assert ">naïve</span>" in result.save(tmp_path / "tokens.html", tokens=words)._repr_html_()
    page = Page()
    page.feed((tmp_path / "tokens.html").read_text(encoding="utf-8"))
    assert page.tags == {"meta", "title", "div", "p", "span"}
    assert [text for text in page.text if text in words] == 2 * words
    assert ">9</span>" in result._repr_html_()
    with pytest.raises(GradtapError, match="4 strings for each of the 2 samples"):
        result.save(tmp_path / "tokens.html", tokens=["too", "few"])
    with pytest.raises(GradtapError, match=r"\.html"):
        result.save(tmp_path / "tokens.png")
