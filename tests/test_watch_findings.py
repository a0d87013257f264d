import copy
import random

import pytest
import torch
from helpers import Fn, flat, line_marked, mlp, only, problems
from safetensors.torch import load_file
from torch import nn
from training import Net, assert_same_rows, batch, fragile_line, loss_of, rows_of, steps_of, train, watched

import gradtap
from gradtap import GradtapError


def nan_at(bad):
    return lambda model, step: loss_of(model, step, gate=torch.tensor(float(step != bad)))


def test_a_nan_at_an_unsampled_step_is_blamed_on_its_line(tmp_path, caplog):
    run = watched(Net(), tmp_path, 10, every=50, loss=nan_at(7), clip=1)
    finding = only(run, "nonfinite")
    assert (finding.step, finding.line, finding.where) == (7, fragile_line(), "")
    assert "sqrt" in caplog.text
    (saved,) = tmp_path.glob("incidents/*.safetensors")
    assert torch.equal(load_file(saved)["x"], batch(7)[0])
    (trace,) = tmp_path.glob("incidents/*.trace.json")
    assert only(gradtap.load(trace), "nonfinite").line == fragile_line()
    assert "incidents/step7-nonfinite-rank0.trace.json" in flat(run)


def test_a_replay_leaves_everything_as_it_was(tmp_path):
    class Stateful(Net):
        def forward(self, x, **kwargs):
            self.calls, self.total = self.calls + 1, self.total.add_(1)
            self.seen.append(random.random())
            self.first.weight.data.mul_(0.99)
            return super().forward(x, **kwargs)

    def run(watch):
        torch.manual_seed(0), random.seed(0)
        model, fired = Stateful(), []
        model.calls, model.total, model.seen = 0, torch.zeros(()), []
        model.last.weight.register_hook(fired.append)
        handle = gradtap.watch(model, tmp_path) if watch else None
        train(model, 12, loss=lambda m, step: loss_of(m, step) * (1000 if step == 9 else 1), clip=1)
        if handle:
            handle.close()
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return (
            [tensor.tolist() for tensor in (*tensors, model.total)],
            model.calls,
            model.seen,
            len(fired),
            random.random(),
        )

    assert run(True) == run(False)
    assert list(tmp_path.glob("incidents/step9-spike*.trace.json"))


def test_raise_stops_before_the_update(tmp_path):
    model = Net()
    handle = gradtap.watch(model, tmp_path, on_nonfinite="raise")
    with pytest.raises(GradtapError, match=f"training.py:{fragile_line()}"), handle:
        train(model, 5, loss=nan_at(2))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert only(gradtap.load(tmp_path), "nonfinite").step == 2


def test_the_replay_has_the_same_dropout_mask_and_the_right_micro_batch(tmp_path):
    def forward(m, x):
        return m.fc(x) * (m.drop(m.fc(x).abs() + 1) + x[:, :1].abs()).log()  # born

    model = Fn(forward, fc=nn.Linear(4, 4), drop=nn.Dropout(0.5))
    optimizer, buffer = torch.optim.SGD(model.parameters(), lr=0.01), torch.empty(4, 4)
    with gradtap.watch(model, tmp_path):
        for part in range(9):
            model(buffer.fill_(part != 4)).sum().backward()
            if part % 3 == 2:
                optimizer.step(), optimizer.zero_grad()
    finding = only(gradtap.load(tmp_path), "nonfinite")
    assert (finding.step, finding.line) == (1, line_marked("born"))


def test_a_nan_that_is_born_in_the_last_op_of_the_forward(tmp_path):
    model = Fn(lambda m, x: (m.fc(x) + x.sum()).log(), fc=nn.Linear(4, 2))  # born
    run = watched(
        model, tmp_path, 4, 50, loss=lambda m, step: m(torch.full((2, 4), 5.0 - 9 * (step == 2))).square().sum()
    )
    assert only(run, "nonfinite").line == line_marked("born")


def test_finite_outputs_with_a_bad_gradient_blame_the_loss(tmp_path):
    run = watched(Net(), tmp_path, 4, 50, loss=lambda m, step: (loss_of(m, step) * (step != 2)).sqrt())
    finding = only(run, "nonfinite")
    assert (finding.where, finding.step) == ("loss", 2)
    assert "born in the loss" in finding.message


def test_a_loss_inside_the_model_beside_its_logits(tmp_path):
    def forward(m, x):
        logits = m.fc(x)
        return {"loss": (logits * x).square().sum().sqrt(), "logits": logits}  # born

    model = Fn(forward, fc=nn.Linear(4, 4))
    run = watched(model, tmp_path, 4, 50, loss=lambda m, step: m(batch(step)[0] * (step != 2))["loss"])
    assert only(run, "nonfinite").line == line_marked("born")


def test_bad_data_and_a_chain_of_models(tmp_path):
    first, second = mlp(), Net()
    both = nn.ModuleDict({"first": first, "second": second})
    run = watched(
        both,
        tmp_path / "a",
        4,
        50,
        loss=lambda _, step: second(first(batch(step)[0] / (step != 2) * (step != 2))).sin().sum(),
    )
    assert (only(run, "nonfinite").where, "came in with the data" in only(run, "nonfinite").message) == (
        "first.0",
        True,
    )
    first, second = mlp(), Net()
    both = nn.ModuleDict({"first": first, "second": second})
    run = watched(
        both, tmp_path / "b", 4, 50, loss=lambda _, s: second(first(batch(s)[0]), gate=float(s != 2)).sin().sum()
    )
    assert (only(run, "nonfinite").where, only(run, "nonfinite").line) == ("second", fragile_line())


def test_a_loop_that_skips_bad_steps_itself(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradtap.watch(model, tmp_path):
        for step in range(5):
            optimizer.zero_grad()
            nan_at(2)(model, step).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
    run = gradtap.load(tmp_path)
    assert only(run, "nonfinite").line == fragile_line()
    assert rows_of(run, "loss", step=2)[0]["mean"] < 3


def test_a_spike_that_clipping_hides(tmp_path):
    def loss(model, step):
        return loss_of(model, step, gate=torch.tensor(1e8 if step % 10 == 9 else 1.0)) / (1e4 if step % 10 == 9 else 1)

    run = watched(Net(), tmp_path, 62, every=50, loss=loss, clip=0.1)
    assert [(finding.kind, finding.step) for finding in problems(run)] == [("spike", k) for k in range(9, 62, 10)]
    assert len(list(tmp_path.glob("incidents/*.trace.json"))) == 3
    assert rows_of(run, "total_grad", step=9)[0]["norm"] > 1000
    assert (problems(run)[0].where, problems(run)[0].line) == ("last", fragile_line() + 1)
    assert "Also spike at steps 39, 49, 59" in flat(run)


def test_a_spike_that_is_born_in_a_backward(tmp_path):
    def forward(m, x):
        hidden = m.fc(x)
        return m.out((hidden - hidden.detach() + x.abs().min()).sqrt())  # steep

    model = Fn(forward, fc=nn.Linear(4, 4), out=nn.Linear(4, 2))
    run = watched(
        model, tmp_path, 10, 50, loss=lambda m, s: m(torch.tensor([[1.0, 1, 1, 1e-8 if s == 8 else 1]])).sum()
    )
    assert (only(run, "spike").step, only(run, "spike").line) == (8, line_marked("steep"))


def scaled_training(model, path, steps, loss, *, fused, scale=2.0**10, every=1, unscale=False):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, fused=fused), torch.amp.GradScaler("cpu", scale)
    with gradtap.watch(model, path, every=every):
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(loss(model, step)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    return gradtap.load(path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_values_are_in_true_units_under_a_scaler(tmp_path, fused, unscale):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    plain = watched(copy.deepcopy(model), tmp_path / "plain", 4, every=2)
    scaled = scaled_training(model, tmp_path / "scaled", 4, loss_of, fused=fused, every=2, unscale=unscale)
    assert_same_rows(scaled.rows(), plain.rows())
    assert [row["histogram"] for row in rows_of(scaled, "param_grad")] == [
        row["histogram"] for row in rows_of(plain, "param_grad")
    ]


def in_half(model, step, **kwargs):
    with torch.autocast("cpu", torch.float16):
        return loss_of(model, step, **kwargs)


@pytest.mark.parametrize("fused", [False, True])
def test_routine_overflow_is_a_note_and_never_merges_with_the_next_step(tmp_path, fused):
    run = scaled_training(Net(), tmp_path, 14, in_half, fused=fused, scale=2.0**24)
    skipped = [finding.step for finding in run.findings]
    assert {finding.kind for finding in run.findings} == {"skipped"}
    assert skipped[:6] == list(range(6))
    assert steps_of(run, "update") == [step for step in range(14) if step not in skipped]
    assert [row["numel"] for row in rows_of(run, "activation", name="last")] == [32] * 14
    assert all(row["mean"] < 5 for row in rows_of(run, "loss"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_nan_that_no_scale_mends_is_an_error(tmp_path, fused):
    run = scaled_training(Net(), tmp_path, 9, lambda m, s: in_half(m, s, gate=float(s < 4)), fused=fused, every=50)
    assert only(run, "nonfinite").line == fragile_line()
    assert [finding.step for finding in run.findings if finding.kind == "skipped"] == [4, 5, 6, 7, 8]


def deep(activation, depth=12):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), activation())]
    model = nn.Sequential(*layers, nn.Linear(4, 2))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight), nn.init.zeros_(layer.bias)
    return model


def changing(change):
    def loss(model, step):
        if step == 5:
            with torch.no_grad():
                change(model)
        return loss_of(model, step)

    return loss


def test_vanishing_as_it_develops(tmp_path):
    run = watched(deep(nn.Tanh), tmp_path, 12, 3, loss=changing(lambda m: [m[k].weight.mul_(1e-3) for k in (8, 10)]))
    assert (only(run, "vanishing").step, only(run, "vanishing").where) == (6, "6")


def test_the_depth_is_that_of_all_optimizers_that_share_a_backward(tmp_path):
    """As with Muon for the matrices between the first and last layers, and AdamW for the rest."""
    model = deep(nn.Tanh)
    groups = [[*model[0].parameters(), *model[-1].parameters()], model[1:-1].parameters()]
    optimizers = [torch.optim.SGD(group, 0.01) for group in groups]
    loss = changing(lambda m: [m[k].weight.mul_(1e-3) for k in (8, 10)])
    with gradtap.watch(model, tmp_path, every=3):
        for step in range(12):
            model.zero_grad()
            loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
    finding = only(gradtap.load(tmp_path), "vanishing")
    assert (finding.step, finding.where) == (6, "6")


def test_exploding_along_the_depth(tmp_path):
    model = deep(nn.Identity)
    grow = changing(lambda m: [m[0].weight.mul_(3.0**-12), *(layer.weight.mul_(3) for layer in m[2::2])])
    run = watched(model, tmp_path, 12, 3, loss=grow, optimizer=torch.optim.SGD(model.parameters(), 0))
    assert [(finding.step, finding.where) for finding in run.findings if finding.kind == "exploding"] == [(6, "4")]


def test_a_run_that_diverges(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2))
    run = watched(model, tmp_path, 30, 3, optimizer=torch.optim.SGD(model.parameters(), 2.5))
    assert only(run, "diverging").step < 8


def test_a_gradient_that_grows_while_the_weights_stand_still(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    run = watched(model, tmp_path, 30, 3, optimizer=optimizer, loss=lambda m, step: loss_of(m, step) * 4.0**step)
    assert {finding.kind for finding in run.findings} <= {"exploding", "spike"}
    assert [(f.step < 8, f.where) for f in run.findings if f.kind == "exploding"] == [(True, "0")]


@pytest.mark.parametrize("functional", [False, True])
def test_dead_units_as_they_develop(tmp_path, functional):
    act = Fn(lambda m, x: torch.relu(x)) if functional else nn.ReLU()
    model = nn.Sequential(nn.Linear(4, 16), act, nn.Linear(16, 2))
    run = watched(model, tmp_path, 12, 3, loss=changing(lambda m: m[0].bias.fill_(-50)))
    assert (only(run, "dead").step, only(run, "dead").where) == (6, "1")


def test_a_zero_initialised_layer_is_no_finding(tmp_path):
    model = deep(nn.Tanh, 5)
    nn.init.zeros_(model[-1].weight)
    assert not problems(watched(model, tmp_path, 30, 3))


def test_two_runs_part_at_a_step_and_a_layer(tmp_path, invoke):
    def run(name, **options):
        torch.manual_seed(0)
        return watched(deep(nn.Tanh, 3), tmp_path / name, 9, **options)

    plain = run("a")
    assert gradtap.compare(plain, run("b")).first is None
    parted = gradtap.compare(plain, run("c", loss=changing(lambda m: m[2].weight.mul_(2))))
    assert (parted.step, parted.first) == (5, "2")
    assert "They first part at step 5, in 2." in flat(invoke("diff", "a", "c").out)
    assert gradtap.compare(plain, run("d", every=4, loss=changing(lambda m: m[2].weight.mul_(2)))).step == 5
    assert "optimizers differ" in flat(gradtap.compare(plain, run("e", clip=1e-3)))
    with pytest.raises(GradtapError, match="two traces or two runs"):
        gradtap.compare(plain, "a")


def test_a_nan_affects_the_models_before_the_one_that_it_is_born_in(tmp_path):
    first, second = nn.Linear(4, 4), Net()
    both = nn.ModuleList([first, second])
    optimizer = torch.optim.SGD(both.parameters(), 1e-3)
    with gradtap.watch({"first": first, "second": second}, tmp_path):
        train(both, 6, optimizer, lambda _, step: second(first(batch(step)[0]), gate=float(step < 5)).square().mean())
    spoiled = sum(not parameter.grad.isfinite().all() for parameter in both.parameters())
    assert f"the gradients of {spoiled} parameters: first.weight" in only(gradtap.load(tmp_path), "nonfinite").message


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_the_flat_parameter_behind_fsdps_original_ones_is_not_unused(tmp_path, process_group):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
    assert not watched(model, tmp_path / "run", 4).findings


@pytest.mark.parametrize("culprit", ["batch", "rate"])
def test_a_run_that_is_thrown_off_late_blames_what_did_it(tmp_path, culprit):
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    def loss(model, step):
        x, y = batch(step)
        if step == 40 and culprit == "batch":
            y[5] = -9999
        if step == 40 and culprit == "rate":
            optimizer.param_groups[0]["lr"] = 200
        return nn.functional.mse_loss(model(x), y)

    kinds = {finding.kind for finding in watched(model, tmp_path, 60, 50, optimizer=optimizer, loss=loss).findings}
    assert kinds == ({"spike", "nonfinite"} if culprit == "batch" else {"diverging"})
