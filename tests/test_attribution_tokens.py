"""Integer inputs, from the ids to their embeddings."""

import copy

import pytest
import torch
from attribution_models import IDS, Net, ready, text_model
from torch import nn
from torch.nn import functional as F

from gradtap import GradtapWarning, attribute


@pytest.mark.parametrize("method", ["gradient", "deeplift", "lrp"])
def test_a_token_gets_the_sum_over_its_embedding(method):
    model, mask = text_model(), IDS.ne(0).long()
    values = attribute(model, {"ids": IDS, "mask": mask}, 1, method=method).values
    vectors, plain = model.embed(IDS).detach(), copy.deepcopy(model)
    plain.embed = nn.Identity().eval()
    expected = attribute(plain, (vectors, mask), 1, method=method).values[0]
    assert torch.allclose(values["ids"], (expected * vectors if method == "gradient" else expected).sum(-1))
    assert values["mask"] is None


@pytest.mark.parametrize(
    "prepare",
    [
        lambda ids: ids.T.contiguous().int().T.flip(1),
        lambda ids: ids.view(-1)[None].reshape(2, 4) + 0,
        lambda ids: torch.cat([torch.ones(2, 1, dtype=torch.long), ids], 1),
    ],
)
def test_tokens_are_followed_to_the_embedding(prepare):
    model, plain = text_model(prepare), text_model()
    plain.load_state_dict(model.state_dict())
    ours, theirs = (attribute(each, IDS, 1, method="deeplift") for each in (model, plain))
    assert torch.allclose(ours.values, theirs.values)
    assert ours.residual.abs().max() < 1e-12


def shifted(ids):
    moved = ids.new_zeros(2, 5)
    moved[:, 1:] = ids.clone()
    moved[:, 0] = 2
    return moved


def copied(ids):
    moved = ids.new_zeros(2, 5)
    moved[:, 1:].copy_(ids)
    return moved


def twice_embedded(second):
    """As an encoder-decoder that makes its decoder's ids from the input's."""

    def forward(self, ids):
        return self.head(self.a(ids).sum(1) + self.b(second(ids)).sum(1))

    return ready(Net(forward, a=nn.Embedding(20, 5), b=nn.Embedding(20, 5), head=nn.Linear(5, 3)))


@pytest.mark.parametrize(
    "second", [shifted, lambda ids: F.pad(ids, (1, 2), value=3), lambda ids: torch.where(ids < 20, ids, 0)]
)
def test_a_token_is_credited_at_each_of_its_embeddings(second):
    model = twice_embedded(second)
    expected = (model.a(IDS) + model.b(IDS)) @ model.head.weight[1]
    assert torch.allclose(attribute(model, IDS, 1, method="deeplift").values, expected)


@pytest.mark.parametrize("second", [copied, lambda ids: (3 * ids[:, 1:] + ids[:, :-1]) % 20])
def test_an_embedding_that_tokens_cannot_be_followed_to_gets_a_warning(second):
    with pytest.warns(GradtapWarning, match="also reach 'b/embedding'"):
        attribute(twice_embedded(second), IDS, 1, method="lrp")


def test_positions_made_from_the_ids_are_not_tokens():
    model = twice_embedded(lambda ids: ids.ne(0).cumsum(1).type_as(ids) + torch.ones_like(ids))
    assert torch.allclose(attribute(model, IDS, 1, method="deeplift").values, model.a(IDS) @ model.head.weight[1])


def test_a_baseline_of_token_ids():
    model, baseline = text_model(), torch.tensor([[3, 0, 0, 9]] * 2)
    result = attribute(model, IDS, 1, method="deeplift", baseline=baseline)
    assert torch.equal(result.values == 0, baseline == IDS)
    assert torch.allclose(result.values.sum(1), (model(IDS) - model(baseline))[:, 1])
