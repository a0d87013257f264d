"""Faults to plant on a module's output. The line to blame ends with `# fault`; the kind is the decorator's."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FAULTS = []


def fault(kind):
    def register(function):
        FAULTS.append((kind, function))
        return function

    return register


def zeros(h):
    """Zeros that are part of the graph."""
    return h * 0


@fault("nonfinite")
def root_of_negative(h):
    centred = h - h.mean()
    return centred.sqrt()  # fault


@fault("nonfinite")
def distance_to_itself(h):
    squares = zeros(h).square().sum(-1, keepdim=True)
    distance = squares.sqrt()  # fault
    return h + distance


@fault("nonfinite")
def log_of_zero(h):
    active = (h - h.mean()).relu()
    logs = active.log()  # fault
    return h + logs


@fault("nonfinite")
def entropy_of_one_hot(h):
    p = (h * 1e9).softmax(-1)
    logs = p.log()  # fault
    return h + p * logs


@fault("nonfinite")
def unselected_root(h):
    centred = h - h.mean()
    root = centred.sqrt()  # fault
    return torch.where(centred > 0, root, centred)


@fault("nonfinite")
def unselected_exp(h):
    large = (h - h.mean()) / h.std() * 1e3
    negative_branch = large.exp() - 1  # fault
    return torch.where(large < 0, negative_branch, h)


@fault("nonfinite")
def unselected_division(h):
    divisor = h * (h > h.mean())
    quotient = 1e-6 / divisor  # fault
    return h + quotient.masked_fill(divisor == 0, 0).clamp(-1, 1)


@fault("nonfinite")
def angle_at_one(h):
    cosine = h / h.abs().max().detach()
    angle = cosine.acos()  # fault
    return h + angle


@fault("nonfinite")
def arcsine_beyond_one(h):
    scaled = 2 * h / h.abs().max()
    return scaled.asin()  # fault


@fault("nonfinite")
def inverse_tanh_of_saturated(h):
    squashed = (h * 1e9).tanh()
    return squashed.atanh()  # fault


@fault("nonfinite")
def normalising_a_zero_vector(h):
    empty = zeros(h)
    length = empty.norm(dim=-1, keepdim=True)
    return h + empty / length  # fault


@fault("nonfinite")
def rsqrt_without_eps(h):
    variance = zeros(h).var(-1, keepdim=True, correction=0)
    return h * variance.rsqrt()  # fault


@fault("nonfinite")
def fractional_power(h):
    magnitude = zeros(h).abs() + zeros(h)
    compressed = magnitude**0.3  # fault
    return h + compressed


@fault("nonfinite")
def naive_softmax(h):
    logits = h / h.abs().max() * 1e3
    weights = logits.abs().exp()  # fault
    return weights / weights.sum(-1, keepdim=True)


@fault("nonfinite")
def cast_to_half(h):
    large = h / h.abs().max() * 1e6
    small = large.half()  # fault
    return small.float()


@fault("nonfinite")
def square_in_half(h):
    values = (h / h.abs().max() * 1e3).half()
    squares = values * values  # fault
    return squares.float()


@fault("nonfinite")
def fully_masked_row(h):
    keep = torch.ones_like(h, dtype=torch.bool)
    keep[0] = False
    scores = h.masked_fill(~keep, -math.inf)
    return scores.softmax(-1)  # fault


@fault("nonfinite")
def mask_by_product(h):
    allowed = torch.ones_like(h)
    infinite = torch.full_like(h, -math.inf)
    mask = (1 - allowed) * infinite  # fault
    return h + mask


@fault("nonfinite")
def mean_of_nothing(h):
    chosen = h[h > 1e30]
    return h + chosen.mean()  # fault


@fault("nonfinite")
def spread_of_one_entry(h):
    first = h.flatten()[:1]
    return h / first.std()  # fault


@fault("nonfinite")
def all_targets_ignored(h):
    logits = h.flatten(1)
    extra = F.cross_entropy(logits, torch.full((len(h),), -100))  # fault
    return h * extra


@fault("cut")
def detached(h):
    return h.detach()  # fault


@fault("cut")
def data_attribute(h):
    raw = h.data  # fault
    return raw * 1


@fault("cut")
def under_no_grad(h):
    with torch.no_grad():  # fault
        scaled = h * 0.5
    return scaled


@fault("cut")
def rewrapped(h):
    return torch.tensor(h, requires_grad=True) * 1  # fault


@fault("cut")
def made_a_parameter(h):
    wrapped = nn.Parameter(h)  # fault
    return wrapped * 1


@fault("cut")
def through_numpy(h):
    array = h.detach().numpy()  # fault
    clipped = np.clip(array, -5, 5)
    return torch.from_numpy(clipped)


@fault("cut")
def through_a_list(h):
    values = h.tolist()  # fault
    return torch.tensor(values)


@fault("cut")
def through_a_number(h):
    level = h.abs().mean().item()  # fault
    scale = 1 + level
    return torch.randn(h.shape) * scale


@fault("cut")
def hard_choice(h):
    winner = h.argmax(-1)  # fault
    return F.one_hot(winner, h.shape[-1]).float()


@fault("cut")
def integer_cast(h):
    levels = (h * 100).to(torch.int32)  # fault
    return levels.float() / 100


@fault("cut")
def threshold(h):
    above = h > h.mean()  # fault
    return above.float()


@fault("cut")
def rounding(h):
    steps = (h * 100).round()  # fault
    return steps / 100


@fault("cut")
def floor_division(h):
    return torch.div(h, 0.01, rounding_mode="floor") / 100  # fault


@fault("overwritten")
def residual_onto_a_sigmoid(h):
    gate = h.sigmoid()
    gate += h  # fault
    return gate


@fault("overwritten")
def slice_of_a_softmax(h):
    weights = h.softmax(-1)
    weights[..., 0] = 0  # fault
    return weights


@fault("overwritten")
def dropout_after_relu(h):
    active = h.relu()
    return F.dropout(active, inplace=True)  # fault


@fault("overwritten")
def normalised_in_place(h):
    values = h + 1
    length = values.norm(dim=-1, keepdim=True)
    values /= length + 1  # fault
    return values


@fault("overwritten")
def reused_buffer(h):
    buffer = torch.ones_like(h)
    first = h * buffer
    buffer.fill_(2)  # fault
    return first + h * buffer


@fault("overwritten")
def silent_data_write(h):
    values = h + 1
    squares = values * values
    values.data.mul_(2)  # fault
    return squares


@fault("overwritten")
def silent_numpy_write(h):
    squashed = h.tanh()
    result = squashed * 1
    view = squashed.detach().numpy()
    view[...] = 0  # fault
    return result


@fault("freed")
def auxiliary_backward(h):
    shared = h.tanh()
    shared.mean().backward()
    return shared * 2  # fault


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):  # fault of missing_term
        return grad * ctx.saved_tensors[0].sigmoid()


@fault("wrong_backward")
def missing_term(h):
    return _Swish.apply(h)


class _Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0, keepdim=True)

    @staticmethod
    def backward(ctx, grad):  # fault of wrong_dimension
        return grad - grad.mean(-1, keepdim=True)


@fault("wrong_backward")
def wrong_dimension(h):
    return _Centre.apply(h)


@fault("vanishing")
def saturated_tanh(h):
    shifted = h / h.abs().max() + 12
    return shifted.tanh()  # fault


@fault("exploding")
def high_frequencies(h):
    phase = h / h.std().detach() * 1e6  # fault
    return phase.sin()


@fault("dead")
def dead_relu(h):
    shifted = h - h.max().detach() - 1
    return shifted.relu()  # fault
