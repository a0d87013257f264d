import copy

import pytest
import torch
from helpers import Fn, mlp, only
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from training import Net, assert_same_rows, batch, fragile_line, loss_of, steps_of, train, watched

import gradtap


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.fc(x)
        hidden += x
        return self.relu(hidden)


def residual(blocks=2):
    return nn.Sequential(nn.Linear(4, 4), *(Block() for _ in range(blocks)), nn.Linear(4, 2))


def test_one_graph_gives_the_rows_of_an_eager_run(tmp_path, backend):
    model, counter = residual(1), CompileCounterWithBackend(backend)
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 5, every=2)
    run = watched(torch.compile(model, fullgraph=True, backend=counter), tmp_path / "compiled", 5, every=2)
    assert counter.frame_count == 1
    assert_same_rows(run.rows(), eager.rows())


def test_a_compiled_loss_function_and_a_late_watch(tmp_path):
    model, counter = residual(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, y: nn.functional.mse_loss(model(x), y), fullgraph=True, backend=counter)
    compiled(*batch(0))
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 5, every=2)
    run = watched(model, tmp_path / "compiled", 5, every=2, loss=lambda _, step: compiled(*batch(step)))
    assert counter.frame_count == 2
    assert_same_rows(run.rows(), eager.rows())
    assert compiled(*batch(0)).isfinite()


def test_blocks_that_are_compiled_one_by_one_share_their_code(tmp_path):
    model, counter = residual(12), CompileCounterWithBackend("aot_eager")
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 3, every=2, clip=0.1)
    for block in model[1:-1]:
        block.compile(fullgraph=True, backend=counter)
    run = watched(model, tmp_path / "compiled", 3, every=2, clip=0.1)
    assert counter.frame_count == 1
    assert_same_rows(run.rows(), eager.rows())


def test_a_model_with_a_graph_break(tmp_path):
    def forward(m, x):
        hidden = m.a(x)
        torch._dynamo.graph_break()
        return m.b(hidden)

    model = Fn(forward, a=mlp(), b=nn.Linear(4, 2))
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 3, every=2)
    run = watched(torch.compile(model, backend="aot_eager"), tmp_path / "compiled", 3, every=2)
    assert_same_rows(run.rows(), eager.rows())


def test_outputs_that_alias_inputs_still_do(tmp_path):
    def forward(m, x):
        hidden = m.fc(x)
        m.same(hidden).add_(1)
        m.flat(hidden.view(4, 4, 4)).mul_(2)
        m.act(hidden)
        return hidden[:, :2]

    model = Fn(forward, fc=nn.Linear(4, 4), same=nn.Identity(), flat=nn.Flatten(), act=nn.ReLU(inplace=True))
    twin = copy.deepcopy(model)
    train(twin, 2)
    watched(torch.compile(model, fullgraph=True, backend="aot_eager"), tmp_path, 2)
    torch.testing.assert_close(model.fc.weight, twin.fc.weight)


def test_a_nan_in_compiled_code_is_replayed_eagerly(tmp_path):
    model = Net()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with gradtap.watch(None, tmp_path):
        train(compiled, 5, loss=lambda m, step: loss_of(m, step, gate=torch.tensor(float(step != 3))))
    run = gradtap.load(tmp_path)
    assert (only(run, "nonfinite").step, only(run, "nonfinite").line) == (3, fragile_line())
    assert steps_of(run, "grad_output", name="Net.last") == [0]


def test_a_tap_in_compiled_code_says_that_it_is_not_recorded(tmp_path):
    model = Fn(lambda m, x: gradtap.tap(m.fc(x), "h"), fc=nn.Linear(4, 2))
    with pytest.warns(gradtap.GradtapWarning, match="tap inside compiled code"):
        watched(torch.compile(model, fullgraph=True, backend="aot_eager"), tmp_path, 1)


def test_a_model_that_is_compiled_in_the_middle_of_a_watch(tmp_path):
    model = residual(1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 7, every=5)
    run = watched(model, tmp_path / "late", 7, every=5, loss=lambda m, step: loss_of(compiled if step > 2 else m, step))
    assert_same_rows(run.rows(), eager.rows())


def test_a_whole_step_that_is_compiled_gains_no_graph_from_step_to_step(tmp_path):
    model, counter, counts = residual(1), CompileCounterWithBackend("aot_eager"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    eager = watched(copy.deepcopy(model), tmp_path / "eager", 6, every=2)

    @torch.compile(backend=counter)
    def step(x, y):
        optimizer.zero_grad()
        model(x * 10).detach()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    with gradtap.watch(model, tmp_path / "compiled", every=2):
        for number in range(6):
            step(*batch(number))
            counts.append(counter.frame_count)
    assert counts[1] == counts[-1] <= 4
    assert_same_rows(gradtap.load(tmp_path / "compiled").rows(), eager.rows())
