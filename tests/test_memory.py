"""`t.memory()` against `saved_tensors_hooks`, which is shown every tensor that is saved for the backward."""

import contextlib
import functools
import json
import weakref

import pytest
import torch
from helpers import ROOT, Fn, flat, leaf, line_marked, mlp
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradtap
from gradtap import _torch

reads_packed = pytest.mark.skipif(not _torch.READS_RAW, reason="PyTorch 2.9 doesn't show what a hook packed")


def by_hooks(model, forward):
    """The size of each storage that is saved, parameters aside."""
    storages = {}

    def pack(tensor):
        storages.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage())
        return tensor.detach()

    torch.manual_seed(1)
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sorted(storage.nbytes() for storage in storages.values() if storage.nbytes())


def traced(model, forward):
    torch.manual_seed(1)
    with gradtap.trace(model, keep="stats") as t:
        forward().backward()
    return t


def sizes(t):
    return sorted(row["bytes"] for row in t.memory())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.square(), x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] * grad


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad


def autocast(m, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return m.net(m.net(x)).float()


def written_views(m, x):
    h = m.net(x)
    h[0].mul_(x[1])
    h = h * 1
    h[1:].sin_()
    h[:, torch.tensor([0, 2])] = 0
    h[..., 0] = 1
    F.dropout(h[1], inplace=True)
    return F.relu(m.net(h), inplace=True)


def nested(m, x, reentrant):
    return checkpoint(lambda h: checkpoint(m.net, h.sin(), use_reentrant=reentrant), x * 2, use_reentrant=reentrant)


def penalised(m, x):
    (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
    return slope * m.net(x)


FORWARDS = {
    "views": lambda m, x: functools.reduce(torch.mul, m.net(x).chunk(2, -1)).mT.sin(),
    "numbers": lambda m, x: (m.net(x) * 2.5 / 3) * torch.tensor(2.0, dtype=torch.float64),
    "detached weight": lambda m, x: m.net(x @ m.net[0].weight.detach()),
    "autocast": autocast,
    "written views": written_views,
    "Functions": lambda m, x: Exp.apply(Cube.apply(m.net(Cube.apply(x)))),
    "reentrant": lambda m, x: checkpoint(m.net, x * 2, use_reentrant=True),
    "non-reentrant": lambda m, x: checkpoint(m.net, x * 2, use_reentrant=False),
    "nested reentrant": functools.partial(nested, reentrant=True),
    "nested non-reentrant": functools.partial(nested, reentrant=False),
    "Function in a checkpoint": lambda m, x: checkpoint(lambda h: Cube.apply(m.net(h)), x * 2, use_reentrant=False),
    "second order": penalised,
    "dropped branch": lambda m, x: (x.exp().sum().item(), m.net(x))[1],
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", FORWARDS)
def test_it_agrees_with_hooks(name):
    model, x = Fn(FORWARDS[name], net=mlp()), leaf(2, 3, 4)

    def forward():
        return model(x).square().sum()

    t = traced(model, forward)
    assert sizes(t) == by_hooks(model, forward) != []
    assert "Not counted" not in str(t.memory())
    assert ("No backward went through" in str(t.memory())) == (name == "dropped branch")


@pytest.mark.parametrize("name", ["resnet", "gpt2", "llama"])
def test_it_agrees_with_hooks_on_stock_models(name):
    build, batch = pytest.importorskip("architectures").MODELS[name]
    model, inputs = build(), batch()
    t = traced(model, lambda: model(**inputs).loss)
    assert sizes(t) == by_hooks(model, lambda: model(**inputs).loss)
    assert max(map(len, str(t.memory()).splitlines())) <= 80


@pytest.mark.parametrize("layer", [nn.LSTM(4, 4, 2), nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 8)], ids=type)
def test_it_agrees_with_hooks_on_fused_ops(layer):
    x = leaf(5, 2, 4)
    assert sizes(traced(layer, lambda: layer(x)[0].sum())) == by_hooks(layer, lambda: layer(x))


def test_a_storage_counts_once_at_the_first_op_that_saved_it():
    def forward(m, x):
        h = x + 1
        first = h[:2].sin()  # first
        return first.sum() + h.cos().sum()

    model = nn.Sequential(Fn(forward))
    t = traced(model, lambda: model(leaf(8, 4)).exp())  # outside
    inner, outer = t.memory()
    where = {"address": "0", "op": "sin", "file": __file__, "line": line_marked("first")}
    assert inner == {**where, "shape": (2, 4), "dtype": "float32", "bytes": 8 * 4 * 4}
    assert (outer["address"], outer["op"], outer["line"]) == ("loss", "exp", line_marked("outside"))
    assert "sin: float32 [2, 4] in a larger storage" in str(t.memory())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_holds_its_input_at_its_own_line(reentrant):
    model = Fn(lambda m, x: checkpoint(m.net, x + 1, use_reentrant=reentrant), net=mlp())  # here
    t = traced(model, lambda: model(leaf(8, 4)).sum())
    found = [(row["address"], row["op"], row["line"], row["bytes"]) for row in t.passes[0].memory()]
    assert found == [("", "checkpoint", line_marked("here"), 128)]


def test_what_selective_checkpointing_keeps_is_counted():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    t = traced(model, lambda: checkpoint(model, leaf(8, 4), use_reentrant=False, context_fn=contexts).sum())
    assert [(row["address"], row["shape"]) for row in t.memory()] == [("loss", (8, 4)), ("0", (8, 6)), ("2", (8, 2))]


def test_a_tensor_kept_on_ctx_is_counted_and_a_sparse_one_by_its_parts():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = x > 0
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.mask

    t = traced(None, lambda: torch.sparse.mm(torch.eye(3).to_sparse(), Keeps.apply(leaf(3, 5))).sum())
    found = [(row["dtype"], row["bytes"]) for row in t.memory()]
    assert found[0] == ("bool", 15)
    assert {("int64", 48), ("float32", 12)} <= set(found)


@pytest.mark.parametrize("pack", [pytest.param("half", marks=reads_packed), "away"])
def test_users_hooks_are_not_run_again_and_what_they_keep_is_counted(pack):
    elsewhere, unpacked = [], []

    def put(tensor):
        elsewhere.append(tensor.detach())
        return {"data": tensor.detach().half()} if pack == "half" else len(elsewhere) - 1

    def get(packed):
        unpacked.append(packed)
        return packed["data"].float() if pack == "half" else elsewhere[packed]

    with gradtap.trace() as t, saved_tensors_hooks(put, get):
        leaf(8).sin().sum().backward()
    assert len(unpacked) == 1
    assert [(row["dtype"], row["bytes"]) for row in t.memory()] == ([("float16", 16)] if pack == "half" else [])
    assert ("Not counted" in str(t.memory())) == (pack == "away")


@reads_packed
def test_offloading_to_the_host():
    model, x = mlp(), leaf(8, 4)
    with torch.autograd.graph.save_on_cpu():
        t = traced(model, lambda: model(x).sum())
    assert sizes(t) == by_hooks(model, lambda: model(x))


def test_it_needs_no_backward_and_keeps_nothing_alive():
    with pytest.warns(gradtap.GradtapWarning, match="No backward"), gradtap.trace(keep="stats") as t:  # noqa: PT031
        y = Exp.apply(leaf(8).sin())
        assert [row["op"] for row in t.memory()] == ["sin", "Exp"]
        storage = weakref.ref(y.untyped_storage())
        del y
        assert storage() is None
    assert sizes(t) == [32, 32]


def test_each_pass_has_its_own_graph_and_a_saved_trace_keeps_it(tmp_path, invoke):
    model, x = mlp(), leaf(8, 4)
    with gradtap.trace(model) as t:
        model(x).sum().backward()
        model(x).exp().sum().backward()
    assert (sizes(t), sizes(t.passes[0]), sizes(t.passes[1])) == ([128] * 4, [128] * 2, [128] * 3)
    assert "over 2 passes. The largest graph, of pass 1, held 384 B" in flat(t.memory())
    t.save(tmp_path / "t.json")
    t.passes[1].save(tmp_path / "one.json")
    assert gradtap.load(tmp_path / "t.json").memory() == t.memory()
    assert gradtap.load(tmp_path / "one.json").memory() == t.passes[1].memory()
    assert invoke("report", "t.json", "--memory").out.strip() == str(t.memory()).strip()
    rows = json.loads(invoke("report", "t.json", "--memory", "--json").out)["memory"]
    assert [row["bytes"] for row in rows] == [128] * 4


def test_a_trace_or_run_without_it_says_so(invoke):
    old = ROOT / "tests" / "samples" / "trace-v1.json"
    assert "no record of memory" in invoke("report", old, "--memory", status=2).err


class Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_names_the_largest_lines(where):
    with contextlib.closing(gradtap.trace(keep="stats")):
        leaf(4096).exp().sum().backward()  # freed by now
        y = Hungry.apply(leaf(8)).sin()
        y = y.repeat(128).exp()  # large
        with pytest.raises(RuntimeError, match="memory") as caught:
            y.sum().backward() if where == "backward" else y.repeat(1 << 45)
    (note,) = caught.value.__notes__
    assert "4.03 KiB had been saved" in note
    assert note.splitlines()[1].split()[:3] == ["4", "KiB", f"{__file__}:{line_marked('large')}:"]


def test_another_error_gets_no_note():
    with pytest.raises(RuntimeError) as caught, gradtap.trace():
        leaf(3).exp() @ leaf(4)
    assert not hasattr(caught.value, "__notes__")
