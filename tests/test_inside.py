"""`trace(inside=True)`, against the fused ops, transformers' eager attention and a loop of cells."""

import copy

import pytest
import torch
from helpers import Fn, flat, leaf, problems
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradtap
from gradtap._ops import opened
from gradtap._ops.event import flatten


def run(model, forward):
    """The results, the gradients and the random state."""
    torch.manual_seed(1)
    model.zero_grad()
    results = flatten((forward(model),), {})
    sum((result * result.detach().cos()).sum() for result in results if result.requires_grad).backward()
    layouts = [(result.dtype, result.is_contiguous()) for result in results]
    return layouts, (results, [parameter.grad for parameter in model.parameters()], torch.get_rng_state())


def agrees(model, forward, where="**", **tolerance):
    layouts, expected = run(model, forward)
    with gradtap.trace(model, where, inside=True, keep="all") as t:
        found_layouts, found = run(model, forward)
    assert found_layouts == layouts
    assert_close(found, expected, **tolerance)
    assert not {op.kind for op in t._record.ops} & opened.IN_PARTS.keys()
    assert (problems(t), [note for note in t._record.notes if "out_proj" not in note]) == ([], [])
    return t


def attention(heads=2, **options):
    def forward(m, x):
        q, k, v = (
            part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in m.qkv(x).split([4, 2 * heads, 2 * heads], -1)
        )
        return F.scaled_dot_product_attention(q, k, v, **options)

    return Fn(forward, qkv=nn.Linear(4, 4 + 4 * heads))


X = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
ALLOWED = torch.ones(5, 5).tril().bool()
BLIND = ALLOWED.index_fill(0, torch.tensor(2), False)
PADDING = torch.arange(5) >= torch.tensor([[5], [3], [4]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": ALLOWED, "dropout_p": 0.4},
        {"attn_mask": BLIND},
        {"attn_mask": X[0] @ X[1].T},
        {"heads": 1, "enable_gqa": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_attention(options):
    t = agrees(attention(**options), lambda m: m(X), torch.softmax)
    (call,) = t.calls
    rows = BLIND.any(1).float() if options.get("attn_mask") is BLIND else torch.ones(5)
    assert (call.address, call.grad_output.shape) == ("/softmax", (3, 2, 5, 5))
    assert_close(call.output.sum(-1), rows.expand(3, 2, 5))


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {"key_padding_mask": PADDING, "attn_mask": ~ALLOWED}),
        ({"dropout": 0.3}, {"average_attn_weights": False}),
        ({"dropout": 0.3}, {"need_weights": False, "attn_mask": ~BLIND}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}),
        ({"bias": False}, {"need_weights": False, "is_causal": True, "attn_mask": ~ALLOWED}),
    ],
)
def test_multihead_attention(options, given):
    t = agrees(nn.MultiheadAttention(4, 2, batch_first=True, **options), lambda m: m(X, X, X, **given), torch.softmax)
    assert len(t.calls) == 1


def test_a_row_that_gives_nan_still_does():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    with gradtap.trace(layer, inside=True, keep="all"):
        found = layer(X, X, X, attn_mask=~BLIND)
    assert found[0].isnan().any()
    assert_close(found, layer(X, X, X, attn_mask=~BLIND), equal_nan=True)


def test_an_encoder_layer_with_its_fused_call_and_its_parts_selected():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    t = agrees(
        model, lambda m: m(X, src_key_padding_mask=PADDING), [F.scaled_dot_product_attention, "self_attn/softmax"]
    )
    assert [call.address for call in t] == ["self_attn/scaled_dot_product_attention", "self_attn/softmax"]
    assert "softmax" in t.explain()


def test_attention_weights_are_those_of_eager_attention():
    architectures = pytest.importorskip("architectures")
    config = architectures.hf.LlamaConfig(**architectures.SMALL, num_key_value_heads=1, vocab_size=50, use_cache=False)
    fused, batch = architectures.hf.LlamaForCausalLM(config), architectures.tokens()
    eager = copy.deepcopy(fused)
    fused.set_attn_implementation("sdpa")
    eager.set_attn_implementation("eager")
    output = eager(**batch, output_attentions=True)
    with gradtap.trace(fused, torch.softmax, inside=True, keep="all") as t:
        fused(**batch).loss.backward()
    assert [call.address for call in t] == [f"model.layers.{layer}.self_attn/softmax" for layer in (0, 1)]
    assert_close([call.output for call in t], output.attentions)
    assert_close([call.grad_output for call in t], torch.autograd.grad(output.loss, output.attentions))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.RNN(4, 3, 2, nonlinearity="relu", bias=False, batch_first=True),
        lambda: nn.GRU(4, 3, 2, dropout=0.4, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(4, 3, 2, dropout=0.4),
        lambda: nn.LSTM(4, 3, proj_size=2, bidirectional=True),
    ],
)
def test_recurrent_layers(build, is_packed):
    x = pack_padded_sequence(X, [3, 5, 2], batch_first=True, enforce_sorted=False) if is_packed else X
    agrees(build(), lambda m: m(x))


@pytest.mark.parametrize(
    ("layer", "cell", "function"),
    [
        (nn.RNN, nn.RNNCell, torch.rnn_tanh_cell),
        (nn.GRU, nn.GRUCell, torch.gru_cell),
        (nn.LSTM, nn.LSTMCell, torch.lstm_cell),
    ],
)
def test_time_steps_are_those_of_a_loop_of_cells(layer, cell, function):
    layer, cell = layer(4, 6), cell(4, 6)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    state, hidden = None, []
    for x in X:
        state = cell(x, state)
        hidden.append(flatten((state,), {})[0])
    with gradtap.trace(layer, function, inside=True) as t:
        layer(X)[0][-1].square().sum().backward()
    found = [next(iter(call.grad_outputs.values())) for call in t]
    assert_close(found, torch.autograd.grad(hidden[-1].square().sum(), hidden))
    assert t.calls[2].address == f"/{function.__name__}#2"


@pytest.mark.parametrize("build", [attention, lambda: nn.GRU(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0)])
def test_under_autocast(build):
    def forward(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(X)

    agrees(build(), forward, atol=0.3, rtol=0.1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing(reentrant):
    inner = attention(dropout_p=0.3)
    model = Fn(
        lambda m, x: checkpoint(m.inner, m.first(x), use_reentrant=reentrant), first=nn.Linear(4, 4), inner=inner
    )
    (call,) = agrees(model, lambda m: m(X), torch.softmax).calls
    assert call.grad_output.shape == (3, 2, 5, 5)
    _, (_, expected, _) = run(model, lambda m: m(X))

    def forward_alone(model):
        with gradtap.trace(model, inside=True, keep="all"):
            return model(X)

    assert_close(run(model, forward_alone)[1][1], expected)


def test_bad_arguments_raise_as_they_would():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    with pytest.raises(RuntimeError, match="shape of the 2D attn_mask"), gradtap.trace(layer, inside=True):
        layer(X, X, X, attn_mask=torch.zeros(1, 5))


def test_parts_that_disagree_are_noticed(monkeypatch):
    monkeypatch.setattr(opened, "_causal", lambda query, key: torch.zeros(5, 5))
    model = attention(is_causal=True)
    with gradtap.trace(model, inside=True) as t:
        model(X).sum().backward()
    assert "scaled_dot_product_attention differs from a plain run's" in flat(t)


def test_a_selector_that_misses_the_parts_says_to_open_them():
    model = attention()
    with pytest.warns(gradtap.GradtapWarning, match="pass inside=True"), gradtap.trace(model, torch.softmax):
        model(X).sum().backward()


def test_the_fast_path_is_left_alone_and_noted():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with gradtap.trace(layer, inside=True, keep="all") as t, torch.no_grad():
        layer(X)
    assert "takes PyTorch's fast path" in flat(t)


# Through time


def last_step(layer, x, **options):
    with gradtap.trace(layer, **options) as t:
        layer(x)[1][0].square().sum().backward()
    return t


@pytest.mark.parametrize("is_packed", [False, True])
def test_sizes_along_time_need_no_gradient_of_the_input(is_packed):
    layer, x = nn.LSTM(4, 6, 2, batch_first=True), leaf(3, 9, 4)

    def given(x):
        return pack_padded_sequence(x, [9, 7, 7], batch_first=True) if is_packed else x

    for each in (x, x.detach()):
        (step,) = (step for step in last_step(layer, given(each))._record.passes[0].steps if step.by_time)
        assert_close(torch.tensor(step.by_time), x.grad.norm(dim=(0, 2)))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("x", [torch.randn(60, 3, 4), leaf(60, 3, 4) * 1], ids=["constant", "computed"])
def test_a_gradient_that_vanishes_through_time_is_found(x, inside):
    x = x.detach().requires_grad_(x.requires_grad).clone()
    assert [finding.kind for finding in last_step(nn.LSTM(4, 8), x, inside=inside).findings] == ["vanishing"]
    assert last_step(nn.LSTM(4, 8), x[:6].detach(), inside=inside).findings == []


def test_a_bidirectional_layer_can_lose_the_middle():
    (finding,) = last_step(nn.LSTM(4, 8, bidirectional=True), torch.randn(120, 3, 4)).findings
    assert "the middle time steps" in flat(finding)


def test_where_time_cannot_be_measured_it_says_so():
    layer = nn.GRU(4, 8)
    with gradtap.trace(layer) as t:
        for output in [layer(torch.randn(6, 3, 4))[0] for _ in range(9)][:1]:
            output.sum().backward()
    assert "Not checked: the gradient through time in gru" in flat(t)


SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.ModuleDict({{"rnn": torch.nn.LSTM(4, 8, 2, dropout=0.1), "head": torch.nn.Linear(8, 1)}})
for name, bias in model.rnn.named_parameters():
    if name.startswith("bias_hh"):
        bias.data[8:16] = {forget}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(4):
    x = torch.randn(60, 8, 4)
    loss = (model.head(model.rnn(x)[0][-1]) - x[0, :, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print([parameter.sum().item() for parameter in model.parameters()], torch.rand(()).item())
"""


@pytest.mark.parametrize("forget", [0, 3])
def test_check_finds_it_and_changes_nothing(forget, invoke, tmp_path, capfd):
    (tmp_path / "train.py").write_text(script := SCRIPT.format(forget=forget))
    exec(script, {})
    plain = capfd.readouterr().out
    checked = invoke("check", "train.py")
    assert checked.out == plain
    assert ("vanishing" in checked.err, "with its dropout off" in flat(checked.err)) == (not forget, not forget)
