"""What holds for both kinds of split: it does no harm, refuses what it can't know, and is saved with its trace."""

import copy
import gc
import json
import random
import weakref

import programs
import pytest
import torch
from hypothesis import assume, given, settings
from split_oracle import assert_agrees, check_split, plain_parts
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtap

X = torch.linspace(-1, 2, 12, dtype=torch.float64).view(4, 3).sin()
both = pytest.mark.parametrize("by", ["samples", "terms"])


def network(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2)).double()


def parts(out, by):
    """The same loss, as the summands of either kind."""
    each = torch.stack([out.square().sum(1), out.sin().sum(1)])
    return list(each.sum(0) if by == "samples" else each.sum(1))


def loss(out):
    size, wave = out.square().sum(), out.sin().sum()
    return size + wave


def check(model, by, **options):
    return check_split(model, lambda m: loss(m(X)), lambda m: parts(m(X), by), by, **options)


def split_of(model, by, **options):
    with gradtap.trace(model, split=by, **options) as t:
        loss(model(X)).backward()
    return t.split


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hooked(function):
    def attach(x):
        x.register_hook(function)
        return x

    return Apply(attach)


@both
@settings(max_examples=settings().max_examples // 20)
@given(spec=programs.specs())
def test_random_programs(by, spec):
    def each(model):
        model.aside.clear()
        outputs = programs.unpack(model(torch.randn(3, 4, dtype=torch.float64)))
        model.aside.clear()
        return outputs

    def summands(model):
        """Every output has the batch along a first axis of its own, whatever the program did with that."""
        outputs = [(out * torch.randn_like(out)).sum() for out in each(model)]
        weights = torch.randn(2, len(outputs), dtype=torch.float64)
        return [gradtap.tap((torch.stack(outputs) * row).sum().sin(), f"term {n}") for n, row in enumerate(weights)]

    torch.manual_seed(0)
    model = programs.Program(spec) if by == "terms" else EachAlone(programs.Program(spec))
    if by == "samples":

        def summands(model):
            return model(torch.randn(2, 3, 4, dtype=torch.float64))

    try:
        reached = plain_parts(copy.deepcopy(model), summands)
    except RuntimeError:  # the program writes to something that its backward needs
        assume(False)
    assume(any(rows.any() for rows in reached.values()))
    check_split(model, lambda model: sum(summands(model)), summands, by, rtol=1e-7)


class EachAlone(nn.Module):
    """Runs a program on each sample, so that the parts are known however it mixes its rows."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, batch):
        found = []
        for sample in batch:
            outputs = programs.unpack(self.program(sample * 1.0))
            self.program.aside.clear()
            found.append(torch.cat([(out * torch.randn_like(out)).reshape(-1) for out in outputs]).sum())
        return torch.stack(found)


# Hooks


@both
def test_hooks_that_look_see_only_the_real_pass(by):
    seen, kept = [], []
    model = network(nn.BatchNorm1d(5), hooked(lambda g: seen.append("tensor")), Apply(lambda x: kept.append(x) or x))
    model[0].weight.register_hook(lambda g: seen.append("weight"))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append("accumulated"))
    model[-1].register_full_backward_hook(lambda *_: seen.append("module"))
    model[-2].register_forward_pre_hook(lambda _, args: args[0].retain_grad())
    with gradtap.hook(model, "0", grad_output=lambda call: seen.append("gradtap")):
        split_of(model, by)
        with_split, seen[:] = sorted(seen), []
        loss(model(X)).backward()
    assert with_split == sorted(seen) == ["accumulated", "gradtap", "module", "tensor", "weight"]
    assert torch.equal(kept[0].grad, kept[1].grad)


@both
@pytest.mark.parametrize("change", [lambda g: -0.5 * g, lambda g: g * (torch.arange(g.shape[-1]) % 2)])
@pytest.mark.parametrize("place", ["tensor", "weight", "module", "gradtap"])
def test_a_hook_that_scales_or_masks_is_part_of_each_part(by, change, place):
    def build():
        torch.manual_seed(0)
        model = network(hooked(change) if place == "tensor" else nn.Softplus())
        if place == "weight":
            model[0].weight.register_hook(change)
        if place == "module":
            model[1].register_full_backward_hook(lambda _, grads, __: (change(grads[0]),))
        return model

    model, twin = build(), build()
    for each in (model, twin) if place == "gradtap" else ():
        gradtap.hook(each, "1", grad_input=lambda call: change(call.grad_input))
    try:
        assert_agrees(split_of(model, by), plain_parts(twin, lambda m: parts(m(X), by)), 1e-9)
    finally:
        gradtap.close_all()


@both
def test_the_parts_of_a_clipped_gradient_still_sum_to_it(by):
    model = network(nn.BatchNorm1d(5), hooked(lambda g: g.clamp(-0.05, 0.05)))
    split = split_of(model, by)
    products = split._record.products["0.weight"]
    assert sum(products.with_whole) == pytest.approx(float(model[0].weight.grad.square().sum()))


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.randn_like(gradient) * random.uniform(1, 2)


class RunsOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * vars(ctx).pop("slope")


@both
@pytest.mark.parametrize(
    ("middle", "why"),
    [
        (Apply(Noisy.apply), "do not sum to its gradient"),
        (Apply(RunsOnce.apply), "raised KeyError"),
        (hooked(lambda g: g.flip(1)), "a hook changed the gradient"),
    ],
)
def test_a_backward_that_does_not_repeat_is_refused_and_unharmed(by, middle, why):
    model = network(nn.BatchNorm1d(5), middle)
    twin, states = copy.deepcopy(model), []
    with gradtap.trace(model, split=by) as t:
        for each in (twin, model):
            torch.manual_seed(0), random.seed(0)
            loss(each(X)).backward()
            states.append([each[0].weight.grad, torch.rand(1), torch.tensor(random.random())])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    with pytest.raises(gradtap.GradtapError, match=why):
        _ = t.split
    assert why in " ".join(str(t).split())


@both
@pytest.mark.parametrize("reentrant", [True, False])
def test_what_a_checkpoint_runs_again_leaves_no_mark(by, reentrant):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.runs, self.log = nn.BatchNorm1d(5), 0, []

        def inner(self, x):
            self.runs += 1
            self.log.append(1)
            return self.norm(x)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    model = network(Counting())
    split_of(model, by)
    assert (model[1].runs, len(model[1].log), int(model[1].norm.num_batches_tracked)) == (2, 2, 2)


@both
def test_the_graph_is_freed_as_it_would_be(by):
    saved = []
    model = network(
        nn.BatchNorm1d(5), nn.Sigmoid(), Apply(lambda x: saved.append(weakref.ref(x.untyped_storage())) or x)
    )
    with gradtap.trace(model, keep="stats", split=by):
        kept, freed = loss(model(X)), loss(model(X))
        kept.backward(retain_graph=True)
        freed.backward()
    gc.collect()
    assert [storage() is None for storage in saved] == [False, True]
    kept.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        freed.backward()


def test_naming_a_term_keeps_no_variable_alive():
    model = network()
    with gradtap.trace(model, keep="stats", split="terms"):
        other = torch.zeros(1)
        alive = weakref.ref(other)
        (model(X).sum() + model(X).mean()).backward()
        del other
        assert alive() is None


@both
def test_a_pass_for_some_parameters_only(by):
    model = network()
    with gradtap.trace(model, split=by) as t:
        torch.autograd.grad(loss(model(X)), [model[0].weight])
    assert {row["name"] for row in t.split.rows()} == {"0.weight"}
    torch.testing.assert_close(t.split.norms(), plain_parts(model, lambda m: parts(m(X), by))["0.weight"].norm(dim=1))


@both
def test_a_compiled_model_and_a_loss_module(by):
    model, criterion = network(), Apply(loss)
    compiled = torch.compile(model, backend="aot_eager")
    with gradtap.trace(split=by) as t:
        criterion(compiled(X)).backward()
    model.zero_grad()
    torch.testing.assert_close(t.split.norms(), check(model, by).norms())


# Bad input


def lstm_step(batch_dim):
    model = nn.LSTM(3, 3)
    with gradtap.trace(model, split="samples", batch_dim=batch_dim) as t:
        model(torch.randn(5, 2, 3))[0].sum().backward()
    return t.split


def two_batches():
    with gradtap.trace(model := network(), split="samples") as t:
        (model(X).sum() + model(torch.randn_like(X[:3])).sum()).backward()
    return t.split


def no_scalar():
    with gradtap.trace(model := network(), split="terms") as t:
        model(X).backward(torch.ones(4, 2))
    return t.split


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x * weight).sum()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight.expand_as(x), gradient * x.sum(0)


def fused_loss():
    with gradtap.trace(model := network(), split="samples") as t:
        FusedLoss.apply(model(X), model[2].bias).backward()
    return t.split


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        (lambda: gradtap.trace(split="sample"), "'samples', 'terms' or None"),
        (lambda: gradtap.trace(split="samples", batch_dim="0"), "number of an axis"),
        (lambda: split_of(network(), None), "Pass split="),
        (lambda: split_of(network(), "samples", batch_dim=2), r"shape \(4, 3\).*Pass the batch_dim"),
        (lambda: split_of(network(), "samples", batch_dim=1), "Pass the right batch_dim"),
        (lambda: lstm_step(0), "as time.*Pass batch_dim=1"),
        (two_batches, "batches of 3 and 4"),
        (no_scalar, "scalar"),
        (fused_loss, "FusedLoss"),
        (lambda: split_of(network(Apply(lambda x: torch.kron(x, torch.ones(2, 1)))), "samples"), "through kron at"),
        (lambda: split_of(network(), "samples").cosines(), "split='terms'"),
        (lambda: split_of(network(), "terms").noise_scale, "split='samples'"),
        (lambda: split_of(network(), "terms").norms("7"), "matches no module"),
        (lambda: split_of(network(), "terms").norms(torch.tanh), "only modules have parameters"),
    ],
)
def test_bad_input_says_what_to_pass(run, advice):
    with pytest.raises(gradtap.GradtapError, match=advice):
        run()


def test_the_right_axis_of_a_sequence_is_accepted():
    assert lstm_step(1).parts == [0, 1]


def test_a_batch_that_is_picked_from_an_earlier_one_is_numbered_afresh():
    with gradtap.trace(model := network(), split="samples") as t:
        loss(model(X)).backward()
        loss(model(X[[3, 1]])).backward()
    torch.testing.assert_close(t.passes[1].split.norms(), t.passes[0].split.norms()[[3, 1]])


def test_a_list_of_samples():
    class OnLists(nn.Sequential):
        def forward(self, samples):
            return super().forward(torch.stack(samples))

    model = OnLists(*network())
    check_split(model, lambda m: loss(m(list(X))), lambda m: parts(m(list(X)), "samples"), "samples")


# Reading


def test_a_tied_weight_counts_once_under_each_of_its_modules():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False)).double()
    model[2].weight = model[0].weight
    split = split_of(model, "samples")
    for where in ("0", model[2], ["0", "2"], nn.Linear, lambda name, module: name == "2"):
        assert torch.equal(split.norms(where), split.norms())
    assert not split.norms("1").any()


@both
def test_a_saved_trace_keeps_its_split(by, tmp_path):
    with gradtap.trace(model := network(), split=by) as t:
        loss(model(X)).backward()
    t.save(tmp_path / "t.json")
    loaded = gradtap.load(tmp_path / "t.json").split
    assert isinstance(loaded, gradtap.Split)
    assert (loaded.rows(), str(loaded)) == (t.split.rows(), str(t.split))
    assert torch.equal(loaded.shares("2"), t.split.shares(model[2]))
    with pytest.raises(gradtap.GradtapError, match="Pass a name or a glob"):
        loaded.norms(nn.Linear)
    document = json.loads((tmp_path / "t.json").read_text())
    document["passes"][0]["split"]["products"]["0.bias"]["squares"].pop()
    (tmp_path / "t.json").write_text(json.dumps(document))
    with pytest.raises(gradtap.GradtapError, match="damaged"):
        gradtap.load(tmp_path / "t.json")


def test_a_count_over_the_batch_gives_no_entry_to_a_sample():
    """As in the loss that balances a mixture of experts, where only the last sample chooses the second."""

    def each(model):
        choices = (X[:, 0] * 0).long() + torch.tensor([0, 0, 0, 1])
        counts = torch.zeros(2, dtype=X.dtype).scatter_add_(0, choices, X[:, 0].abs())
        return counts, model(X).softmax(1)

    def balance(model):
        model(X)  # so that X has its labels
        counts, gates = each(model)
        return (counts * gates.sum(0)).sum()

    check_split(network(), balance, lambda model: torch.mul(*each(model)).sum(1), "samples")
