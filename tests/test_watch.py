import copy
import gc
import itertools
import math
import pickle
import re
import sys
import tracemalloc

import pytest
import torch
from helpers import Fn, flat, mlp, problems
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Net, assert_describes, assert_same_rows, batch, loss_of, rows_of, steps_of, train, watched

import gradtap
from gradtap import GradtapError, GradtapWarning
from gradtap._measure import meter, moments


@pytest.mark.usefixtures("each_install")
def test_statistics_match_a_float64_reference(tmp_path):
    model = nn.Sequential(nn.Linear(4, 700), nn.ReLU(inplace=True), nn.Linear(700, 2))
    twin = copy.deepcopy(model).double()
    run = watched(model, tmp_path, 1, clip=1e-3)
    x, y = (tensor.double() for tensor in batch(0))
    hidden = twin[0](x)
    active = hidden.relu()
    loss = nn.functional.mse_loss(output := twin[2](active), y)
    names, params = zip(*twin.named_parameters(), strict=True)
    at_hidden, at_active, at_output, *grads = torch.autograd.grad(loss, [hidden, active, output, *params])
    total = torch.cat([grad.flatten() for grad in grads]).norm().item()
    expected = {("0", "activation"): hidden, ("1", "activation"): active, ("", "activation"): output}
    expected |= {("0", "grad_output"): at_hidden, ("1", "grad_input"): at_hidden, ("2", "grad_input"): at_active}
    expected |= {("2", "grad_output"): at_output, **{(n, "param_grad"): g for n, g in zip(names, grads, strict=True)}}
    for (name, kind), tensor in expected.items():
        (row,) = rows_of(run, kind, name=name)
        assert_describes(row, tensor)
    assert rows_of(run, "total_grad")[0]["norm"] == pytest.approx(total, rel=1e-5)
    assert rows_of(run, "loss")[0]["mean"] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.usefixtures("each_install")
def test_an_update_is_relative_to_its_weight(tmp_path):
    model = Net()
    before = copy.deepcopy(model)
    run = watched(model, tmp_path, 1, optimizer=torch.optim.Adam(model.parameters()))
    old = before.last.weight.double()
    assert_describes(rows_of(run, "update", name="last.weight")[0], (model.last.weight - old) / old.norm())
    (zero,) = rows_of(run, "update", name="norm.bias")
    assert zero["weight_norm"] == 0
    assert_describes(zero, model.norm.bias)


@pytest.mark.usefixtures("each_install")
def test_a_histogram_counts_entries_by_power_of_ten(tmp_path):
    sizes = torch.tensor([3e-7] * 15000 + [-0.2] * 5000 + [0.0] * 10000)[torch.randperm(30000)]
    model = Fn(lambda m, x: x * m.weight, weight=nn.Parameter(torch.ones(30000)))
    run = watched(model, tmp_path, 1, loss=lambda model, step: model(sizes).sum())
    assert dict(rows_of(run, "param_grad")[0]["histogram"]) == pytest.approx({-7: 15000, -1: 5000}, rel=0.35)


@pytest.mark.parametrize("size", [100, 40000])
@pytest.mark.parametrize("device_path", [False, True])
@pytest.mark.parametrize(("scale", "shift"), [(1e-25, 0), (1e25, 0), (1e-2, 1e3)])
@pytest.mark.usefixtures("each_install")
def test_extreme_values(tmp_path, monkeypatch, size, device_path, scale, shift):
    monkeypatch.setattr(meter, "on_host", lambda tensor: not device_path)
    x = torch.randn(size) * scale + shift
    model = Fn(lambda m, x: x * m.weight, weight=nn.Parameter(torch.ones(size)))
    run = watched(model, tmp_path, 2, 2, optimizer=torch.optim.SGD(model.parameters(), 0), loss=lambda m, _: m(x).sum())
    assert_describes(rows_of(run, "param_grad")[0], x)
    rel = 1e-6 if moments.kernel or device_path else 2e-5  # the rounding of a float32 dot product depends on the CPU
    assert [row["norm"] for row in rows_of(run, "total_grad")] == pytest.approx([x.double().norm().item()] * 2, rel, 0)


def test_off_the_host_there_is_one_transfer_a_step(tmp_path, monkeypatch):
    model = Net(2000)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = watched(twin, tmp_path / "host", 7, every=2)
    transfers, transfer = [], meter.transfer
    monkeypatch.setattr(meter, "on_host", lambda tensor: False)
    monkeypatch.setattr(meter, "transfer", lambda tensor: transfers.append(1) or transfer(tensor))
    monkeypatch.setattr("gradtap._watch.pending.on_host", lambda tensor: False)

    def loss(model, step):
        if step == 2:  # the first two are traced
            transfers.clear()
            for reader in ("item", "tolist", "__bool__", "__float__"):
                monkeypatch.setattr(torch.Tensor, reader, lambda self: pytest.fail("a value was read"))
        if step == 6:
            assert len(transfers) == 4
            monkeypatch.undo()
        return loss_of(model, step)

    torch.manual_seed(1)
    run = watched(model, tmp_path / "device", 7, every=2, loss=loss)
    assert_same_rows(*([r for r in each.rows() if r["name"] != "first.bias"] for each in (run, expected)))


@pytest.mark.parametrize("every", [1, 3])
def test_training_is_bit_for_bit_the_same(tmp_path, every):
    model = Net()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    train(twin, 7, torch.optim.AdamW(twin.parameters()))
    state = torch.get_rng_state()
    torch.manual_seed(1)
    run = watched(model, tmp_path, 7, every, optimizer=torch.optim.AdamW(model.parameters()))
    assert all(map(torch.equal, model.state_dict().values(), twin.state_dict().values()))
    assert torch.equal(torch.get_rng_state(), state)
    assert steps_of(run, "total_grad") == steps_of(run, "loss") == list(range(7))
    assert all(steps_of(run, kind) == list(range(0, 7, every)) for kind in ("activation", "grad_input", "update"))
    assert not run.findings
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_micro_batches_merge_into_the_whole_batch_and_evaluation_is_left_out(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    whole = watched(copy.deepcopy(model), tmp_path / "whole", 3, every=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradtap.watch(model, tmp_path / "parts", every=2):
        for step in range(3):
            optimizer.zero_grad()
            for x, y in zip(*(tensor.chunk(4) for tensor in batch(step)), strict=True):
                (nn.functional.mse_loss(model(x), y) / 4).backward()
                model(x * 100)
            optimizer.step()
            with torch.no_grad():
                model(torch.randn(5, 4))
    assert_same_rows(gradtap.load(tmp_path / "parts").rows(), whole.rows())


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SGD])
def test_a_closure_is_one_step(tmp_path, kind):
    model = mlp()
    optimizer, x, losses = kind(model.parameters(), lr=0.1), torch.randn(8, 4), []

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    with gradtap.watch(model, tmp_path, every=2):
        losses = [
            optimizer.step(closure).item(),
            optimizer.step(closure=closure).item(),
            optimizer.step(closure).item(),
        ]
    run = gradtap.load(tmp_path)
    assert [row["mean"] for row in rows_of(run, "loss")] == pytest.approx(losses)
    assert [row["numel"] for row in rows_of(run, "grad_output", name="2")] == [32, 32]
    assert steps_of(run, "update") == [0, 2]


def test_a_subclass_that_calls_super_steps_once(tmp_path):
    class Mine(torch.optim.SGD):
        def step(self):
            return super().step()

    model = Net()
    torch.optim.SGD(mlp().parameters())  # from here on SGD's own step runs hooks too
    run = watched(model, tmp_path, 3, optimizer=Mine(model.parameters(), lr=0.1))
    assert [row["step"] for row in rows_of(run, "total_grad")] == steps_of(run, "update") == [0, 1, 2]


def test_each_optimizer_of_a_gan_counts_its_own_steps(tmp_path):
    G, D = mlp(), mlp()
    for_g, for_d = (torch.optim.SGD(net.parameters(), lr=0.01) for net in (G, D))
    with gradtap.watch({"G": G, "D": D}, tmp_path, every=2):
        for _ in range(3):
            fake = G(torch.randn(8, 4))
            for _ in range(2):
                for_d.zero_grad()
                (D(fake.detach()).mean() - D(torch.randn(8, 4)).mean()).backward()
                for_d.step()
            for_g.zero_grad()
            fake.retain_grad()
            (-D(fake).mean()).backward()
            for_g.step()
    run = gradtap.load(tmp_path)
    assert [steps_of(run, "total_grad", optimizer=k) for k in (0, 1)] == [[0, 1, 2, 3, 4, 5], [0, 1, 2]]
    assert [{row["name"][0] for row in rows_of(run, "param_grad", optimizer=k)} for k in (0, 1)] == [{"D"}, {"G"}]
    assert steps_of(run, "grad_output", name="D", optimizer=0) == [0, 2, 4]
    assert_describes(rows_of(run, "grad_output", name="G", step=2)[0], fake.grad)
    assert_describes(rows_of(run, "activation", name="G", step=2)[0], fake)


def test_two_optimizers_after_one_backward(tmp_path):
    model = Net()
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.first, model.last)]
    with gradtap.watch(model, tmp_path, every=2):
        for step in range(4):
            model.zero_grad()
            loss_of(model, step).backward()
            norm = nn.utils.clip_grad_norm_(model.last.parameters(), 1e-3).item()
            for optimizer in optimizers:
                optimizer.step()
    run = gradtap.load(tmp_path)
    assert rows_of(run, "total_grad", optimizer=1)[-1]["norm"] == pytest.approx(norm)
    assert [row["step"] for row in rows_of(run, "grad_output", name="last")] == [0, 2]
    assert steps_of(run, "update", name="last.bias", optimizer=1) == [0, 2]


def test_with_no_optimizer_each_backward_is_a_step(tmp_path):
    model = Net()
    with gradtap.watch(model, tmp_path, every=2):
        for step in range(5):
            model.zero_grad()
            loss_of(model, step).backward()
    run = gradtap.load(tmp_path)
    assert steps_of(run, "loss", optimizer=None) == [0, 1, 2, 3, 4]
    assert steps_of(run, "grad_output") == [0, 2, 4]
    assert_describes(rows_of(run, "param_grad", name="last.weight")[-1], model.last.weight.grad)


def test_a_gradient_penalty_is_not_part_of_the_loss(tmp_path):
    losses = []

    def penalised(model, step):
        x = batch(step)[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        losses.append(model(x).mean() + slope.square().mean())
        return losses[-1]

    run = watched(mlp(), tmp_path, 2, loss=penalised)
    assert [row["mean"] for row in rows_of(run, "loss")] == pytest.approx([loss.item() for loss in losses])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["a block", "the model"])
def test_checkpointing_changes_no_row(tmp_path, reentrant, around):
    def run(path, wrap):
        torch.manual_seed(0)
        inner, outer = (wrap, lambda f, x: f(x)) if around == "a block" else (lambda f, x: f(x), wrap)
        model = Fn(lambda m, x: inner(m.block, m.first(x)), first=nn.Linear(4, 4), block=mlp())
        return watched(
            model, path, 3, 2, loss=lambda m, step: outer(m, batch(step)[0].requires_grad_()).square().mean()
        )

    ours = run(tmp_path / "a", lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_same_rows(ours.rows(), run(tmp_path / "b", lambda f, x: f(x)).rows())


def test_an_output_that_is_a_view_and_is_written_in_place(tmp_path):
    def run(path, write):
        torch.manual_seed(0)
        return watched(mlp(), path, 3, 2, loss=lambda m, step: write(m(batch(step)[0].view(2, 8, 4))).square().mean())

    assert_same_rows(run(tmp_path / "a", torch.relu_).rows(), run(tmp_path / "b", torch.relu).rows())


def test_taps_selectors_and_a_model_that_is_found(tmp_path):
    model, kept = Net(), []

    def loss(model, step):
        kept.append(gradtap.tap(model(batch(step)[0]) * 3, "tripled"))
        kept[-1].retain_grad()
        return nn.MSELoss()(kept[-1], batch(step)[1])

    with gradtap.watch(None, tmp_path, nn.Linear, every=2):
        train(model, 3, loss=loss)
    run = gradtap.load(tmp_path)
    assert_describes(rows_of(run, "tap", name="tripled", step=2)[0], kept[2].grad)
    for step in (0, 2):
        assert {row["name"] for row in rows_of(run, "activation", step=step)} == {"Net.first", "Net.last"}
    assert len(rows_of(run, "param_grad", step=0)) == 6


def test_sparse_gradients_and_bfloat16(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 2))

    def loss(model, step):
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.tensor([1, 1, 7])).float().square().sum()

    run = watched(model, tmp_path, 4, 3, loss=loss)
    assert_describes(rows_of(run, "param_grad", name="0.weight")[-1], model[0].weight.grad.to_dense())


def test_the_fused_attention_path_stays_on(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x, padding = (
        nn.TransformerEncoder(layer, 2),
        torch.randn(2, 5, 8),
        torch.arange(5) >= torch.tensor([[3], [5]]),
    )
    with gradtap.watch(model, tmp_path, every=1):
        model(x).sum().backward()
        with torch.no_grad():
            inside = model.eval()(x, src_key_padding_mask=padding)
        model.train()(x).sum().backward()
    with torch.no_grad():
        assert torch.equal(inside, model.eval()(x, src_key_padding_mask=padding))
    assert steps_of(gradtap.load(tmp_path), "grad_output", name="layers.0.self_attn") == [0, 1]


def test_a_copy_is_not_watched_and_an_error_leaves_the_next_step_whole(tmp_path):
    model = Net()
    with gradtap.watch(model, tmp_path, every=1):
        train(pickle.loads(pickle.dumps(model)), 2)
        with pytest.raises(RuntimeError):
            model(torch.randn(3, 5))
        loss = loss_of(model, 0)
        handle = model.first.weight.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        handle.remove()
        train(model, 1)
    assert [row["numel"] for row in rows_of(gradtap.load(tmp_path), "grad_output", name="last")] == [32]


def test_a_trace_and_a_hook_work_inside_a_watch(tmp_path):
    model = Net()
    with gradtap.watch(model, tmp_path, every=1), gradtap.hook(model, "last", grad_input=gradtap.rules.scale(3)):
        with gradtap.trace(model) as t:
            train(model, 1)
        train(model, 1)
    assert_describes(rows_of(gradtap.load(tmp_path), "grad_output", name="norm", step=0)[0], t["norm"].grad_output)
    assert not problems(t)


def test_log_gets_flat_floats_with_names_that_loggers_accept(tmp_path):
    model, logged = nn.Sequential(nn.Linear(4, 2)), []
    model.add_module("odd#name<", nn.Tanh())
    with gradtap.watch(model, tmp_path, every=2, log=lambda metrics, *, step: logged.append((step, metrics))):
        train(model, 5)
    assert [step for step, _ in logged] == [0, 2, 4]
    metrics = logged[1][1]
    assert all(re.fullmatch(r"[\w\-./ ]+", name) and type(value) is float for name, value in metrics.items())
    run = gradtap.load(tmp_path)
    assert metrics["gradtap/param_grad/0.weight"] == rows_of(run, "param_grad", name="0.weight", step=2)[0]["norm"]
    assert metrics["gradtap/loss"] == rows_of(run, "loss", step=2)[0]["mean"]


@pytest.mark.parametrize("broken", ["measure", "norms", "collect", "log"])
def test_a_failure_of_its_own_warns_once_and_the_training_goes_on(tmp_path, monkeypatch, broken):
    model = Net()
    twin = copy.deepcopy(model)
    if broken != "log":
        monkeypatch.setattr(meter.Meter, broken, lambda *args: 1 / 0)
    torch.manual_seed(1)
    handle = gradtap.watch(model, tmp_path, every=2, log=lambda metrics, step: 1 / (broken != "log"))
    with pytest.warns(GradtapWarning, match="Training goes on") as caught, handle:
        train(model, 5)
    assert len(caught) == 1
    torch.manual_seed(1)
    train(twin, 5)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


@pytest.mark.parametrize("every", [1, 10])
def test_memory_does_not_grow_with_the_steps(tmp_path, every):
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer, sizes = torch.optim.SGD(model.parameters(), lr=1e-3), []
    with gradtap.watch(model, tmp_path, every=every):
        train(model, 260, optimizer)  # from here on each step's number is an object, which the histories keep
        tracemalloc.start()
        for steps in (140, 80, 80, 80, 80):  # the first round fills the histories
            train(model, steps, optimizer, lambda model, step: (model(torch.ones(1, 4)), loss_of(model, step))[1])
            gc.collect(), sys._clear_type_cache()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    # A leak shows in every round, and Python's own new caches in some.
    assert min(after - before for before, after in itertools.pairwise(sizes)) < 10_000
    assert math.isfinite(rows_of(gradtap.load(tmp_path), "loss", step=719)[0]["mean"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must"),
        ({"on_nonfinite": "stop"}, "'continue' or 'raise'"),
        ({"log": 3}, "such as wandb.log"),
        ({"where": "lsat"}, "Near names: 'last'"),
        ({"path": __file__}, "Can't keep a run in"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(GradtapError, match=message):
        gradtap.watch(Net(), **{"path": tmp_path, **options})


def test_a_watch_that_saw_nothing_says_so(tmp_path):
    with pytest.warns(GradtapWarning, match="saw no step"):
        gradtap.watch(Net(), tmp_path).close()
    assert "No step has been recorded" in flat(gradtap.load(tmp_path))
