"""Each sample's part equals `autograd.grad(loss_i / N)` on a twin, by the fast way wherever that is right."""

import copy

import pytest
import torch
from split_oracle import assert_agrees, check_split, plain_parts, took_extra_passes
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import gradtap

B, T, D = 4, 4, 4  # all alike, so that no axis can be told by its size


class Net(nn.Module):
    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def linear(bias=True):
    return nn.Linear(D, D, bias=bias)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def floats(*shape):
    return lambda: [torch.randn(shape, dtype=torch.float64)]


def ids():
    return [torch.tensor([[1, 2, 2, 0], [3, 1, 0, 0], [2, 2, 2, 2], [5, 4, 3, 1]])]


def tied():
    model = Net(lambda m, x: m.head(m.embed(x).cumsum(1).tanh()), embed=nn.Embedding(6, D, 0), head=nn.Linear(D, 6))
    model.head.weight = model.embed.weight
    return model


def experts(m, x):
    rows = x.reshape(-1, D)
    gates, chosen = m.router(rows).softmax(-1).topk(2)
    out = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        row, place = torch.where(chosen == number)
        out.index_add_(0, row, expert(rows[row]) * gates[row, place, None])
    return out.view(x.shape)


def stacked_experts(m, x):
    rows = m.first(x).flatten(0, 1)
    chosen, out = rows.argmax(1) % 2, torch.zeros_like(rows)
    for number in range(2):
        out[chosen == number] = F.linear(rows[chosen == number], m.weights[number])
    return out.view(x.shape)


def attention(m, x):
    q, k, v = (part.view(B, T, 2, -1).transpose(1, 2) for part in m.qkv(m.norm(x)).split(D, 2))
    return x + m.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(B, T, D))


def by_hand_attention(m, x):
    scores = torch.einsum("bid,bjd->bij", m.q(x), x) + m.bias[torch.arange(T)[:, None] - torch.arange(T)]
    return scores.softmax(-1) @ m.v(x)


def cells(m, x):
    state, outputs = None, []
    for step in x.unbind(1):
        state = m.cell(step, state)
        outputs.append(state[0])
    return torch.stack(outputs, 1)


def packed(m, x):
    sequences = rnn.pack_padded_sequence(m.first(x), [2, 4, 1, 3], batch_first=True, enforce_sorted=False)
    outputs, (last, _) = m.lstm(sequences)
    return rnn.pad_packed_sequence(outputs, batch_first=True)[0] + last[0, :, None]


def one_at_a_time(m, x):
    out = x.new_zeros(x.shape)
    for place, sample in enumerate(x):
        out[place].copy_(m.first(sample))
    return m.last(out.tanh())


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x, unused):
        return x * factor, x > 0

    @staticmethod
    def backward(ctx, gradient, _):
        return None, gradient * 2, None


def lora():
    model = Net(lambda m, x: m.base(x) + m.up(m.down(x)), base=linear(), down=nn.Linear(D, 2), up=nn.Linear(2, D))
    model.base.requires_grad_(False)
    return nn.Sequential(linear().requires_grad_(False), model, nn.Tanh(), copy.deepcopy(model))


def around(run):
    return lambda: Net(lambda m, x: m.last(run(m.first(x))), first=linear(), last=linear())


def encoder(batch_first):
    return nn.TransformerEncoderLayer(D, 2, 8, batch_first=batch_first)


SEQUENCES, PICTURES = floats(B, T, D), floats(B, 4, 6, 6)
FAST = {
    "in place": (lambda: nn.Sequential(linear(), nn.ReLU(inplace=True), nn.Dropout(0.3), linear()), SEQUENCES),
    "wide": (lambda: nn.Sequential(nn.Linear(D, 64), nn.Tanh(), nn.Linear(64, 32), nn.Linear(32, 64)), SEQUENCES),
    "rows": (lambda: nn.Sequential(linear(), nn.PReLU(), nn.RMSNorm(D), linear()), floats(B, D)),
    "tied": (tied, ids),
    "embedding": (lambda: nn.Sequential(nn.Embedding(6, D, padding_idx=0), linear()), ids),
    "sparse embedding": (lambda: nn.Sequential(nn.Embedding(6, D, sparse=True), linear()), ids),
    "table": (
        lambda: Net(lambda m, x: m.table[x] + m.places(torch.arange(T)), table=weight(6, D), places=nn.Embedding(T, D)),
        ids,
    ),
    "used twice": (lambda: Net(lambda m, x: m.layer(m.layer(x).tanh()) @ m.layer.weight, layer=linear()), SEQUENCES),
    "class token": (
        lambda: Net(
            lambda m, x: m.block(torch.cat([m.token.expand(B, 1, D), x], 1) + m.places)[:, 0],
            token=weight(1, 1, D),
            places=weight(T + 1, D),
            block=encoder(True),
        ),
        SEQUENCES,
    ),
    "experts": (lambda: Net(experts, router=linear(), experts=nn.ModuleList(linear() for _ in range(D))), SEQUENCES),
    "stacked experts": (lambda: Net(stacked_experts, first=linear(), weights=weight(2, D, D)), SEQUENCES),
    "attention": (lambda: Net(attention, norm=nn.LayerNorm(D), qkv=nn.Linear(D, 3 * D), out=linear()), SEQUENCES),
    "attention by hand": (lambda: Net(by_hand_attention, q=linear(), v=linear(), bias=weight(2 * T)), SEQUENCES),
    "encoder": (lambda: nn.Sequential(encoder(True), encoder(True)), SEQUENCES),
    "cross attention": (
        lambda: Net(
            lambda m, x: m.attend(m.query.expand(B, 2, D), x, x.tanh())[0],
            query=weight(2, D),
            attend=nn.MultiheadAttention(D, 2, batch_first=True),
        ),
        SEQUENCES,
    ),
    "einsum": (lambda: Net(lambda m, x: torch.einsum("btd,tde->bte", x, m.w), w=weight(T, D, D)), SEQUENCES),
    "weight first": (lambda: Net(lambda m, x: (m.w @ x.T).T, w=weight(D, D)), floats(B, D)),
    "weight norm": (lambda: nn.Sequential(parametrizations.weight_norm(linear()), nn.Tanh(), linear()), SEQUENCES),
    "lora": (lora, SEQUENCES),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2),
            nn.GroupNorm(2, 4),
            nn.ReLU(True),
            nn.MaxPool2d(2),
            nn.ConvTranspose2d(4, 2, 2, 2),
            nn.Upsample(scale_factor=2),
            nn.Flatten(2),
            nn.Conv1d(2, 3, 5, 2),
        ),
        PICTURES,
    ),
    "frozen batch norm": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4).eval()), PICTURES),
    "instance norm": (
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.Tanh()),
        PICTURES,
    ),
    "batch axis moved": (
        around(lambda h: h.permute(2, 0, 1).reshape(D, -1).sin().view(D, B, T).permute(1, 2, 0)),
        SEQUENCES,
    ),
    "shuffled and back": (around(lambda h: h[[2, 0, 3, 1]].tanh()[[1, 3, 0, 2]]), SEQUENCES),
    "padded with a label's value": (
        around(lambda h: rnn.pad_sequence([row[: n + 1] for n, row in enumerate(h)], True, 1.0)),
        SEQUENCES,
    ),
    "broadcast with a weight": (
        lambda: Net(lambda m, x: torch.mul(*torch.broadcast_tensors(m.first(x), m.w)), first=linear(), w=weight(D)),
        SEQUENCES,
    ),
    "table of pairs": (lambda: Net(lambda m, x: m.w[x, x[:, :1]], w=weight(6, 6, D)), ids),
    "table's columns": (lambda: Net(lambda m, x: m.w[:, x].transpose(0, 1), w=weight(D, 6)), ids),
    "table's selected rows": (lambda: Net(lambda m, x: m.w.index_select(1, x[:, 0]).T, w=weight(D, 6)), ids),
    "bags": (lambda: nn.EmbeddingBag(6, D), ids),
    "bags by offsets": (lambda: nn.EmbeddingBag(6, D), lambda: [ids()[0].flatten(), torch.tensor([0, 3, 4, 9])]),
    "a number first": (lambda: Net(lambda m, t, x: m.f(t * x), f=linear()), lambda: [torch.ones(()), *SEQUENCES()]),
    "one at a time": (lambda: Net(one_at_a_time, first=linear(), last=linear()), SEQUENCES),
    "cells": (lambda: Net(cells, cell=nn.LSTMCell(D, D)), SEQUENCES),
    "lstm": (lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(D, D, 2, batch_first=True)), SEQUENCES),
    "gru's last state": (lambda: Net(lambda m, x: m.rnn(x.transpose(0, 1))[1][-1], rnn=nn.GRU(D, D)), SEQUENCES),
}
SLOW = {
    "batch norm": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh()), PICTURES),
    "mean of the batch": (around(lambda h: (h - h.mean(0)) / h.std(0)), SEQUENCES),
    "softmax over the batch": (around(lambda h: h.softmax(0)), SEQUENCES),
    "mixup": (around(lambda h: 0.7 * h + 0.3 * h.roll(1, 0)), SEQUENCES),
    "first sample as a reference": (around(lambda h: h - h[0] + 1), SEQUENCES),
    "pairs": (around(lambda h: h @ h.T), floats(B, D)),
    "graph": (around(lambda h: torch.rand(B, B, dtype=h.dtype) @ h), floats(B, D)),
    "edges": (
        around(lambda h: torch.zeros_like(h).index_add(0, torch.tensor([0, 0, 1, 2, 3]), h[[1, 2, 0, 3, 1]])),
        floats(B, D),
    ),
    "function": (around(lambda h: Doubling.apply(3, h, h.detach())[0]), SEQUENCES),
    "op with no rule": (around(lambda h: torch.fft.fft(h).abs()), SEQUENCES),
    "packed": (lambda: Net(packed, first=linear(), lstm=nn.LSTM(D, D, batch_first=True)), SEQUENCES),
    "packed before the model": (
        lambda: Net(
            lambda m, x: rnn.pad_packed_sequence(m.rnn(x)[0], True, 2.0)[0] * m.w, rnn=nn.GRU(D, D), w=weight(D)
        ),
        lambda: [rnn.pack_padded_sequence(*SEQUENCES(), [2, 4, 1, 3], True, enforce_sorted=False)],
    ),
    "as many positions as samples": (
        lambda: Net(lambda m, x, places: m.last(m.at(places) + x), at=nn.Embedding(T, D), last=linear()),
        lambda: [*SEQUENCES(), torch.arange(T)],
    ),
    "checkpoint": (
        lambda: Net(
            lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=False),
            first=linear(),
            block=nn.Sequential(nn.BatchNorm1d(T), nn.Dropout(0.3), linear()),
        ),
        SEQUENCES,
    ),
}


def losses(model, inputs):
    output = model(*inputs())
    return (output - torch.randn_like(output)).square().flatten(1).mean(1)


def check(model, each_of, **options):
    return check_split(
        model, lambda m: each_of(m).mean(), lambda m: (each := each_of(m)) / len(each), "samples", **options
    )


@pytest.mark.parametrize("name", [*FAST, *SLOW])
def test_parts_equal_plain_autograd(name):
    build, inputs = {**FAST, **SLOW}[name]
    split = check(build().double(), lambda model: losses(model, inputs))
    assert split.parts == list(range(B))
    assert float(split.shares().sum()) == pytest.approx(1)
    assert took_extra_passes(split) == (name in SLOW), str(split)


def test_the_oracle_notices_samples_that_are_swapped():
    model = linear().double()
    with pytest.raises(AssertionError, match="weight"):
        check_split(model, lambda m: losses(m, SEQUENCES).mean(), lambda m: losses(m, SEQUENCES).flip(0) / B, "samples")


def test_the_note_names_the_line_that_mixes():
    split = check(SLOW["softmax over the batch"][0]().double(), lambda model: losses(model, SEQUENCES))
    assert "softmax at test_split_samples.py" in " ".join(str(split).split())


def test_a_reentrant_checkpoint_is_crossed():
    def build(reentrant):
        torch.manual_seed(0)
        block = nn.Sequential(nn.BatchNorm1d(T), nn.Dropout(0.3), linear())
        return Net(
            lambda m, x: checkpoint(m.block, m.block(m.first(x)), use_reentrant=reentrant), first=linear(), block=block
        ).double()

    check(build(True), lambda model: losses(model, SEQUENCES), twin=build(False))


@pytest.mark.parametrize("name", ["encoder", "tied", "convolutions", "batch norm", "checkpoint", "lstm"])
def test_autocast(name):
    build, inputs = {**FAST, **SLOW}[name]

    def each(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=name != "lstm"):  # a float32 LSTM is one fused node
            return losses(model, lambda: [x.float() if x.is_floating_point() else x for x in inputs()]).float()

    # The gradient of a bias before a batch norm is all rounding.
    check(build(), each, rtol={"lstm": 1e-4, "batch norm": 0.15}.get(name, 5e-2))


def test_samples_along_the_second_axis():
    def each(model):
        return model(torch.randn(3, B, D, dtype=torch.float64)).sin().mean((0, 2))

    assert not took_extra_passes(check(encoder(False).double(), each, batch_dim=1))


@pytest.mark.parametrize("selects", [False, True])
def test_a_language_loss_with_flattened_time_and_padding(selects):
    (x,) = ids()
    targets = x[:, 1:].masked_fill(x[:, 1:] == 0, -100)

    def loss(model):
        logits = model(x)[:, :-1]
        if selects:
            return F.cross_entropy(logits[targets >= 0], targets[targets >= 0])
        return F.cross_entropy(logits.reshape(-1, 6), targets.reshape(-1))

    def parts(model):
        return F.cross_entropy(model(x)[:, :-1].mT, targets, reduction="none").sum(1) / (targets >= 0).sum()

    assert not took_extra_passes(check_split(tied().double(), loss, parts, "samples"))


@pytest.mark.parametrize("name", ["in place", "batch norm"])
@pytest.mark.parametrize("count", [1, B])
def test_weight_decay_and_a_loss_weight_are_the_rest(name, count):
    build, inputs = {**FAST, **SLOW}[name]
    model = build().double()
    model.log_variance = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))

    def parts(model):
        each = losses(model, lambda: [inputs()[0][:count]]) / count
        return [*each, 0.1 * sum(p.square().sum() for p in model.parameters()) + model.log_variance]

    assert check_split(model, lambda m: sum(parts(m)), parts, "samples").parts == [*range(count), "rest"]


def test_a_loss_that_is_summed_in_a_loop():
    def parts(model):
        return [output.square().sum() for output in model(torch.randn(B, D, dtype=torch.float64))]

    assert not took_extra_passes(check_split(linear().double(), lambda m: sum(parts(m)), parts, "samples"))


def test_a_contrastive_loss_goes_by_rows_and_by_columns():
    def each(model, reduction="none"):
        left, right = (F.normalize(model(torch.randn(B, D, dtype=torch.float64))) for _ in range(2))
        logits, labels = left @ right.T, torch.arange(B)
        return sum(F.cross_entropy(each, labels, reduction=reduction) for each in (logits, logits.T))

    check_split(linear().double(), lambda m: each(m, "mean"), lambda m: each(m) / B, "samples")


@pytest.mark.parametrize("calls", [1, 3])
def test_a_loss_of_several_batches_says_what_a_sample_is(calls):
    split = check(linear().double(), lambda model: sum(losses(model, SEQUENCES) for _ in range(calls)))
    assert ("comes from 3 batches" in str(split)) == (calls == 3)


@pytest.mark.parametrize(("first", "inputs"), [(nn.Embedding(6, D), ids), (linear(), SEQUENCES)])
def test_samples_are_followed_into_a_forced_graph(first, inputs):
    model = nn.Sequential(first.requires_grad_(False), linear()).double()
    assert not took_extra_passes(check(model, lambda model: losses(model, inputs), force_grad=True))


@pytest.mark.parametrize("hooked", ["weight", "penalty"])
def test_a_hook_between_the_samples_and_a_weight_counts(hooked):
    def parts(model):
        tensors = {"weight": model.w.tanh(), "penalty": model.w.square().sum()}
        tensors[hooked].register_hook(lambda gradient: 3 * gradient)
        return [*(model(*SEQUENCES()) @ tensors["weight"]).square().mean((1, 2)), tensors["penalty"]]

    check_split(Net(lambda m, x: x, w=weight(D, D)).double(), lambda m: sum(parts(m)), parts, "samples")


def test_a_residual_of_derivatives():
    def each(model):
        x = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return (slope.sum(1) - u[:, 0]).square()

    check(nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double(), each)


@pytest.mark.parametrize("factor", [1e-25, 1e22])
def test_sizes_whose_squares_leave_float32(factor):
    model = nn.Sequential(nn.Linear(D, 64), nn.Tanh(), nn.Linear(64, 64))
    check(model, lambda model: factor * model(torch.randn(B, D)).square().mean(1), rtol=1e-4)


def test_a_nan_stays_with_its_sample():
    model, x = nn.Sequential(linear(), nn.LayerNorm(D), linear()), torch.randn(B, T, D)
    x[2, 1, 0] = torch.nan
    with gradtap.trace(model, split="samples") as t:
        model(x).square().mean().backward()
    assert t.split.norms().isnan().tolist() == [False, False, True, False]
    assert str(t.split).splitlines()[2].split()[:2] == ["2", "NaN"]


def test_each_micro_batch_has_its_own_parts_in_true_units():
    model, scaler = linear().double(), torch.amp.GradScaler("cpu")
    twin, batches = copy.deepcopy(model), torch.randn(2, B, D, dtype=torch.float64)
    with gradtap.trace(model, split="samples") as t:
        for x in batches:
            scaler.scale(model(x).square().mean() / 2).backward()
    for one, x in zip(t.passes, batches, strict=True):
        assert_agrees(one.split, plain_parts(twin, lambda m, x=x: m(x).square().mean(1) / B / 2), 1e-9)
    with pytest.raises(gradtap.GradtapError, match=r"t.passes\[0\].split"):
        _ = t.split


def test_the_noise_scale_of_a_problem_where_it_is_known():
    """With the loss |w - x|² / 2, a sample's gradient is w - x. So the scale is the variance of x over |w - mean|²."""
    model = Net(lambda m, x: m.w - x, w=nn.Parameter(torch.full((16,), 0.5)))
    with gradtap.trace(model, split="samples") as t:
        (model(2 * torch.randn(8192, 16)).square().sum(1).mean() / 2 + model.w.square().sum()).backward()
    assert t.split.noise_scale == pytest.approx(4 * 16 / (0.25 * 16), rel=0.06)


def test_no_tensor_has_the_gradients_of_the_whole_batch():
    model, x = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)), torch.randn(16, 128, 256)
    with torch.profiler.profile(profile_memory=True) as profile, gradtap.trace(model, keep="stats", split="samples"):
        model(x).square().mean().backward()
    events = profile.profiler.kineto_results.events()
    assert max(event.nbytes() for event in events if event.name() == "[memory]") < 16 * model[0].weight.nbytes
