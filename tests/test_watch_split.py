"""Whose gradient it is, in a watch and from the command: against plain autograd on the whole batch."""

import copy
import math
import warnings

import pytest
import torch
from helpers import flat, only
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from training import Net, batch, loss_of, rows_of, train

import gradtap
from gradtap._measure.sketches import fold
from gradtap._torch import READS_RAW


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def terms(model, x, y):
    out = model(x)
    fit, size = F.mse_loss(out, y), out.abs().mean()
    return fit + 0.3 * size, [fit, 0.3 * size]


def gradients(parts, weights):
    found = [torch.autograd.grad(part, list(weights), retain_graph=True) for part in parts]
    return torch.stack([nn.utils.parameters_to_vector(each) for each in found]).double()


def assert_terms(run, expected, **columns):
    rows = rows_of(run, "term", **columns)
    assert {row["name"]: row["norm"] for row in rows} == pytest.approx(
        dict(zip(["fit", "size"], expected.norm(dim=1).tolist(), strict=True)), rel=1e-4
    )
    (conflict,) = rows_of(run, "conflict", name="fit", key="size", **columns)
    assert conflict["mean"] == pytest.approx(float(F.cosine_similarity(*expected, dim=0)), abs=1e-4)


@pytest.mark.parametrize("scale", [1.0, 1024.0])
@pytest.mark.parametrize("micro_batches", [1, 4])
def test_terms_are_those_of_the_whole_batch(tmp_path, micro_batches, scale):
    model, expected, logged = network(), {}, {}
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
    with gradtap.watch(model, tmp_path, every=2, split="terms", log=lambda row, step: logged.update(row)):
        for step in range(5):
            x, y = batch(step)
            twin = network()
            twin.load_state_dict(model.state_dict())
            expected[step] = gradients(terms(twin, x, y)[1], [*twin.parameters()])
            for chunk in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
                scaler.scale(terms(model, *chunk)[0] / micro_batches).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    run = gradtap.load(tmp_path)
    assert {row["step"] for row in rows_of(run, "term")} == {0, 2, 4}
    for step in (0, 2, 4):
        assert_terms(run, expected[step], step=step)
    assert logged["gradtap/term/size"] == pytest.approx(float(expected[4][1].norm()), rel=1e-4)
    assert "term size" in flat(run)
    assert "swamped" not in flat(run)


def test_each_optimizer_has_the_terms_of_its_own_parameters(tmp_path):
    model = network()
    expected = [gradients(terms(model, *batch(0))[1], [*model[place].parameters()]) for place in (0, 2)]
    optimizers = [torch.optim.SGD(model[place].parameters(), 0.1) for place in (0, 2)]
    with gradtap.watch(model, tmp_path, split="terms"):
        terms(model, *batch(0))[0].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for number, own in enumerate(expected):
        assert_terms(gradtap.load(tmp_path), own, optimizer=number)


@pytest.mark.parametrize("clear", [nn.Module.zero_grad, lambda model: [p.grad.zero_() for p in model.parameters()]])
def test_a_pass_whose_gradients_were_cleared_does_not_count(tmp_path, clear):
    model = network()
    expected = gradients(terms(model, *batch(0))[1], [*model.parameters()])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradtap.watch(model, tmp_path, split="terms"):
        for step in (1, 0):
            terms(model, *batch(step))[0].backward()
            if step:
                clear(model)
        optimizer.step()
    assert_terms(gradtap.load(tmp_path), expected)


def test_a_loop_with_no_optimizer(tmp_path):
    model = network()
    torch.optim.SGD(network().parameters())  # so that the watch can't tell at once that there is none
    expected = [gradients(terms(model, *batch(step))[1], [*model.parameters()]) for step in range(5)]
    with gradtap.watch(model, tmp_path, every=1, split="terms"):
        for step in range(5):
            terms(model, *batch(step))[0].backward()
            model.zero_grad()
    for step in range(5):
        assert_terms(gradtap.load(tmp_path), expected[step], step=step)


def test_a_swamped_term_is_pointed_out_in_the_report(tmp_path):
    def loss(model, step):
        fit, size = terms(model, *batch(step))[1]
        return fit + 1e-4 * size

    with gradtap.watch(model := network(), tmp_path, every=1, split="terms"):
        train(model, 3, loss=loss)
    assert "size is swamped" in flat(gradtap.load(tmp_path))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_noise_scale_of_linear_regression(tmp_path, micro_batches):
    """With normal inputs, an error `d` in the weights and noise `s`: n + 1 + n s² / |d|², for n weights."""
    model = nn.Linear(8, 1, bias=False)
    nn.init.constant_(model.weight, 8**-0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with gradtap.watch(model, tmp_path, every=1, split="samples"):
        for _ in range(30):
            for _ in range(micro_batches):
                x = torch.randn(1024 // micro_batches, 8)
                F.mse_loss(model(x), 2 * torch.randn(len(x), 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    run = gradtap.load(tmp_path)
    assert rows_of(run, "noise_scale")[-1]["mean"] == pytest.approx(8 + 1 + 8 * 4, rel=0.1)
    assert "A step here has 1,024 samples" in flat(run)


def test_a_trace_has_that_noise_scale_too():
    model, x = nn.Linear(8, 1, bias=False), torch.randn(50_000, 8)
    nn.init.constant_(model.weight, 8**-0.5)
    with gradtap.trace(model, split="samples") as t:
        F.mse_loss(model(x), 2 * torch.randn(len(x), 1)).backward()
    assert t.split.noise_scale == pytest.approx(8 + 1 + 8 * 4, rel=0.1)


@pytest.mark.parametrize("by", ["samples", "terms"])
def test_the_training_is_bit_for_bit_the_same(tmp_path, by):
    model = Net()
    twin, states = copy.deepcopy(model), []
    with gradtap.watch(model, tmp_path, every=2, split=by):
        for each in (model, twin):
            torch.manual_seed(1)
            train(each, 4, loss=lambda m, step: loss_of(m, step) + m.last.weight.square().sum())
            states.append([*each.state_dict().values(), torch.rand(1)])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def twice(model, step):
    out = model(batch(step)[0])
    out.mean().backward(retain_graph=True)
    return out.square().mean()


@pytest.mark.parametrize(
    ("options", "loss", "why"),
    [({"batch_dim": 2}, loss_of, "Pass the batch_dim"), ({}, twice, "through one forward")],
)
def test_what_can_not_be_split_is_one_warning(tmp_path, options, loss, why):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with gradtap.watch(model := network(), tmp_path, every=1, split="samples", **options):
            train(model, 4, loss=loss)
    (warning,) = caught
    run = gradtap.load(tmp_path)
    assert why in str(warning.message)
    assert why in flat(run)
    assert not rows_of(run, "noise_scale")
    assert len(rows_of(run, "param_grad", name="0.weight")) == 4


def test_folded_gradients_keep_their_product():
    """Of rank one, with a column that dominates, which is the worst that a layer gives."""
    column = torch.randn(512).index_fill(0, torch.tensor(7), 100)
    first, second = (torch.outer(torch.randn(2048) + 1, column).flatten() for _ in range(2))
    error = fold(first, 5, 8191) @ fold(second, 5, 8191) - first @ second
    assert abs(error) < 0.04 * first.norm() * second.norm()
    assert fold(first[:99], 0, 8191) @ fold(second[:99], 99, 8191) == 0


# A spike or a NaN


def spoiled_run(path, spoil, model=None, micro_batches=3, **options):
    model, given = model or network(), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gradtap.watch(model, path, every=3, **options):
        for step in range(25):
            for micro_batch in range(micro_batches):
                x, y = batch(step * 10 + micro_batch)
                if (step, micro_batch) == (24, micro_batches // 2):
                    spoil(x, y)
                    given = {"x": x, "y": y}
                F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return gradtap.load(path), given


@pytest.mark.parametrize("options", [{}, {"split": "terms"}, {"split": "samples", "replay": "never"}], ids=str)
def test_a_spike_names_its_micro_batch_and_sample(tmp_path, options):
    run, _ = spoiled_run(tmp_path, lambda x, y: y[5].fill_(3000), **options)
    message = flat(only(run, "spike").message)
    assert "micro-batch 1 of 3" in message
    assert "Sample 5 of 16 has a share of 100%" in message


def test_a_spike_of_the_whole_batch_names_no_sample(tmp_path):
    run, _ = spoiled_run(tmp_path, lambda x, y: y.add_(300), micro_batches=1)
    message = flat(only(run, "spike").message)
    assert "No sample stands out" in message
    assert "micro-batch" not in message


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


@pytest.mark.parametrize(
    ("spoil", "middle"),
    [
        (lambda x, y: x[7].fill_(math.nan), nn.BatchNorm1d(4)),
        (lambda x, y: y[7].fill_(math.inf), nn.BatchNorm1d(4)),
        (lambda x, y: x[7].zero_(), Root()),
    ],
    ids=["input", "target", "backward"],
)
def test_a_nan_names_its_micro_batch_and_sample(tmp_path, spoil, middle):
    run, _ = spoiled_run(tmp_path, spoil, nn.Sequential(nn.Linear(4, 4, bias=False), middle, nn.Linear(4, 2)))
    assert "micro-batch 1 of 3 (the first is 0). It is in sample 7 of 16." in flat(only(run, "nonfinite").message)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.size, self.log_weights = nn.Linear(4, 30), nn.Linear(4, 1), nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.classes(x), self.size(x).squeeze(1)


def test_a_bad_target_of_one_of_two_heads_is_blamed_on_the_loss(tmp_path):
    model = TwoHeads()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with gradtap.watch(model, tmp_path):
        for step in range(12):
            x, y = torch.randn(16, 4), torch.randn(16)
            y[6] += 4000 * (step == 10)
            logits, size = model(x)
            losses = torch.stack([100 * F.cross_entropy(logits, x.argmax(1)), 10 * F.mse_loss(size, y)])
            optimizer.zero_grad()
            (losses * model.log_weights.exp()).sum().backward()
            optimizer.step()
    spike = only(gradtap.load(tmp_path), "spike")
    assert spike.where == "loss"
    assert "Row 6 of the output" in flat(spike.message)


@pytest.mark.parametrize("replay", ["safe", "never"])
def test_a_nan_in_a_traced_first_step_names_its_micro_batch(tmp_path, replay):
    model, batches = nn.Linear(2, 2), torch.ones(2, 4, 2)
    batches[1, 3] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradtap.watch(model, tmp_path, replay=replay):
        for x in batches:
            model(x).sum().backward()
        optimizer.step()
    finding = only(gradtap.load(tmp_path), "nonfinite")
    message = flat(finding.message)
    assert finding.step == 0
    assert "It came in with the data" in message
    assert message.count("micro-batch 1 of 2") == 1
    assert message.count("sample 3 of 4") == (replay == "safe")


def test_a_nan_in_a_model_that_takes_time_first_names_no_sample_for_certain(tmp_path):
    model, x = nn.GRU(2, 2), torch.ones(3, 4, 2)
    x[1, 2] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradtap.watch(model, tmp_path):
        model(x)[0].sum().backward()
        optimizer.step()
    assert "if the samples lie along batch_dim=0" in flat(only(gradtap.load(tmp_path), "nonfinite").message)


@pytest.mark.skipif(not READS_RAW, reason="this PyTorch shows a saved tensor only by unpacking it")
def test_the_saved_batch_has_the_targets(tmp_path):
    _, given = spoiled_run(tmp_path, lambda x, y: y[5].fill_(3000))
    saved = load_file(next(tmp_path.glob("incidents/*.safetensors")))
    assert torch.equal(saved["input"], given["x"])
    assert torch.equal(saved["loss.target"], given["y"])
    assert gradtap.load(next(tmp_path.glob("incidents/*.json"))).split.shares().argmax() == 5


# The command

SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(2):
    for sign in (1, -1):
        out = model(torch.ones(3, 4))
        steady, swinging = out.mean(), sign * out.mean()
        (steady + 2 * swinging).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_command_sums_a_step_s_terms_over_its_micro_batches(invoke, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    printed = invoke("run", "--split", "terms", "--save", "t.json", "train.py").err
    norms = {words[0]: words[2] for words in map(str.split, printed.splitlines()) if len(words) == 5}
    assert (norms["steady"], norms["swinging"]) == ("4.47", "0")  # twice the root of 5
    assert gradtap.load(tmp_path / "t.json").passes[1].split.parts == ["steady", "swinging"]
    assert "The gradient by term" in invoke("report", "t.json").out


def test_the_command_splits_by_sample_and_in_a_watch(invoke, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert "3 samples" in invoke("run", "--split", "samples", "--step", "1", "train.py").err
    assert "term steady" in invoke("run", "--split", "terms", "--watch", "run", "train.py").err
