"""The terms of a loss are found, named, and equal one `autograd.grad` each."""

import pytest
import torch
from split_oracle import check_split
from torch import nn
from torch.nn import functional as F

import gradtap

X, Y = torch.linspace(-1, 2, 24, dtype=torch.float64).view(8, 3).sin().split([2, 1], 1)


def network():
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def split_of(model, loss_of):
    with gradtap.trace(model, split="terms") as t:
        loss_of(model).backward()
    return t.split


def check(loss_and_parts, model=None):
    return check_split(model or network(), lambda m: loss_and_parts(m)[0], lambda m: loss_and_parts(m)[1], "terms")


def pinn(model):
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    pde = (curvature + 1).square().mean()
    edge = model(X[:2]).square().mean()
    return pde + 10 * edge, [pde, 10 * edge]


def nested(model):
    out = model(X)
    fit, size = F.mse_loss(out, Y), out.abs().mean()
    peak = out.max()
    return (fit - 0.5 * (size + peak / 3) + 1) / 4, [fit / 4, -size / 8, -peak / 24]


def in_place(model):
    out = model(X)
    total = F.l1_loss(out, Y)
    spread = out.std()
    total += 2 * spread
    return total, [F.l1_loss(out, Y), 2 * spread]


def of_a_dict(model):
    out = model(X)
    losses = {"fit": F.mse_loss(out, Y), "size": out.abs().mean()}
    return sum(losses.values()), list(losses.values())


def weighed_in_a_loop(model):
    out, total = model(X), 0
    losses = {"fit": F.mse_loss(out, Y), "size": out.abs().mean()}
    for weight, value in enumerate(losses.values(), 1):
        total = total + weight * value
    return total, [losses["fit"], 2 * losses["size"]]


def stacked(model):
    out = model(X)
    fit, size = F.mse_loss(out, Y), out.abs().mean()
    return (torch.stack([fit, size]) * torch.tensor([1.0, 3.0])).mean(), [fit / 2, 1.5 * size]


def autoencoder(model):
    mean = model[0](X)
    reconstruction = (model[2](mean) - Y).square().sum(1)
    kl = -0.5 * (1 + mean.sin() - mean.square() - mean.exp()).sum(1)
    return (reconstruction + 0.1 * kl).mean(), [reconstruction.mean(), 0.1 * kl.mean()]


def weight_decay(model):
    fit = F.mse_loss(model(X), Y)
    decay = sum(weight.square().sum() for weight in model.parameters())
    return fit + 0.01 * decay, [fit, 0.01 * decay]


def over_time(model):
    errors, fit = [], model(X).square().mean()
    for time in range(12):
        error = F.mse_loss(model(X + time), Y)
        errors.append(error)
    return fit + sum(errors), [fit, sum(errors)]


def tapped(model):
    out = model(X)
    shape = gradtap.tap(out.std() + out.abs().mean(), "shape of it")
    return gradtap.tap(F.mse_loss(out, Y), "fit") + shape, [F.mse_loss(out, Y), shape]


def not_linear(model):
    out = model(X)
    fit, size = F.mse_loss(out, Y), out.abs().mean()
    root = (fit + size).sqrt()
    return root + fit, [root, fit]


def with_learned_weights(model):
    out, weights = model(X), model[0].bias[:2].exp()
    fit, size = F.mse_loss(out, Y), out.abs().mean()
    return (weights * torch.stack([fit, size])).sum(), [weights[0] * fit, weights[1] * size]


def dotted(model):
    out = model(X)
    fit, size = F.mse_loss(out, Y), out.abs().mean()
    return torch.stack([fit, size]) @ X[0], [X[0, 0] * fit, X[0, 1] * size]


def written_into_a_vector(model):
    out, losses = model(X), X.new_zeros(2)
    losses[0], losses[1] = F.mse_loss(out, Y), out.abs().mean()
    losses[1] *= 3
    return 8 * losses.sum(), list(8 * losses)


def of_some_samples(model):
    out, kept = model(X)[:, 0], Y[:, 0] > 0
    fit, size = (out - 1).square(), out.abs()
    return (fit + size)[kept].mean(), [fit[kept].mean(), size[kept].mean()]


def smoothed(model):
    fit = F.cross_entropy(model[0](X), torch.arange(8) % 5, label_smoothing=0.1)
    size = model(X).abs().mean()
    return fit + size, [fit, size]


NAMES = {
    with_learned_weights: ["fit", "size"],
    dotted: ["fit", "size"],
    written_into_a_vector: ["losses[0]", "losses[1]"],
    of_some_samples: ["fit", "size"],
    smoothed: ["fit", "size"],
    pinn: ["pde", "edge"],
    nested: ["fit", "size", "peak"],
    in_place: ["total", "spread"],
    of_a_dict: ["fit", "size"],
    weighed_in_a_loop: ["fit", "size"],
    stacked: ["fit", "size"],
    autoencoder: ["reconstruction", "kl"],
    weight_decay: ["fit", "decay"],
    over_time: ["fit", "errors"],
    tapped: ["fit", "shape of it"],
    not_linear: ["root", "fit"],
}


@pytest.mark.parametrize("loss", NAMES, ids=lambda loss: loss.__name__)
def test_terms_equal_plain_autograd(loss):
    model = network()
    split = check(loss, model)
    assert len(split.parts) == len(NAMES[loss])
    if loss is not over_time:
        assert split.parts == NAMES[loss]
    values = [float(part.detach()) for part in loss(model)[1]]
    assert [term.value for term in split._record.terms] == pytest.approx(values)


def test_a_term_with_no_variable_is_named_by_its_op_and_line():
    def loss(model):
        total = F.mse_loss(model(X), Y) + 0.1 * model(X).abs().mean()
        return total

    line = loss.__code__.co_firstlineno + 1
    assert split_of(network(), loss).parts == [f"{op} at test_split_terms.py:{line}" for op in ("mse_loss", "mean")]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.layer = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        gates = self.router(x).softmax(1)
        self.balance = gates.mean(0).square().sum()
        h = self.layer(x)
        return h + gates * h


def test_an_auxiliary_loss_that_a_module_keeps_is_a_term_and_a_residual_is_none():
    model = Routed().double()
    split = split_of(model, lambda model: model(X).sum() + 0.01 * model.balance)
    assert split.parts[1:] == ["balance"]
    assert split.norms("layer")[1] == 0
    assert split.cosines("layer").isnan().tolist() == [[False, True], [True, True]]


def test_the_sum_inside_a_library_s_own_loss_is_opened():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=16, output_router_logits=True)
    ids = torch.randint(16, (2, 5))

    def loss(model):
        out = model(ids, labels=ids)
        balance = config.router_aux_loss_coef * out.aux_loss
        return out.loss, [F.cross_entropy(out.logits[:, :-1].mT, ids[:, 1:]), balance]

    split = check_split(hf.MixtralForCausalLM(config), lambda m: loss(m)[0], lambda m: loss(m)[1], "terms", rtol=1e-4)
    assert split.parts == ["loss", "aux_loss"]


def test_cosines_and_shares_are_those_of_the_gradients():
    model = network()
    split = split_of(model, lambda model: nested(model)[0])
    for where, module in {"**": model, "0": model[0], nn.Linear: model}.items():
        weights = list(module.parameters())
        found = [torch.autograd.grad(part, weights, retain_graph=True) for part in nested(model)[1]]
        rows = torch.stack([nn.utils.parameters_to_vector(each) for each in found])
        torch.testing.assert_close(split.cosines(where), F.cosine_similarity(rows[:, None], rows, 2))
        torch.testing.assert_close(split.shares(where), rows @ rows.sum(0) / rows.sum(0).square().sum())


@pytest.mark.parametrize(
    ("weight", "remark"), [(1e-4, "size is swamped"), (-1, "fit and size are strongly opposed"), (1, None)]
)
def test_a_swamped_or_opposed_term_is_pointed_out(weight, remark):
    def loss(model):
        out = model(X)
        fit, size = (out - 5).square().mean(), (out - 6).square().mean()
        return fit + weight * size

    text = " ".join(str(split_of(network(), loss)).split())
    assert [words for words in ("size is swamped", "fit and size are strongly opposed") if words in text] == (
        [remark] if remark else []
    )


def test_too_many_terms_are_refused():
    def loss(model):
        out = model(X)
        return sum(gradtap.tap((out * n).sin().mean(), f"wave {n}") for n in range(40))

    with pytest.raises(gradtap.GradtapError, match="40 terms"):
        split_of(network(), loss)
