"""Small models for the attribution tests, and a slow textbook AttnLRP."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def optional(name):
    """Like `importorskip`, but a torchvision built for another torch raises RuntimeError."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"{name} can't be imported: {error}")


def zennit_module(name):
    """Only Zennit's canonizers for stock models need torchvision, but its `__init__` imports them."""
    if "zennit" not in sys.modules and importlib.util.find_spec("torchvision") is None:
        sys.modules["zennit.torchvision"] = types.ModuleType("zennit.torchvision")
    return optional(f"zennit.{name}")


def ready(model):
    """In float64 and eval mode, with norms that are not the identity. Some batch norm scales are negative."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 1.5)
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
            nn.init.normal_(module.weight, 0.8, 0.6)
            nn.init.normal_(module.bias, 0, 0.3)
    return model.double().eval()


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Net(nn.Module):
    """`forward(self, *inputs)` as a module with these children."""

    def __init__(self, forward, **children):
        super().__init__()
        self.function = forward
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def around(function, width=6):
    """A function of a (samples, 4, width) tensor, between two dense layers."""

    def forward(self, x):
        y = function(self.first(x)).flatten(1)
        return self.last(F.pad(y, (0, 200 - y.shape[1])))

    return ready(Net(forward, first=nn.Linear(width, width), last=nn.Linear(200, 3)))


def convnet(activation=nn.ReLU, pool=nn.MaxPool2d):
    layers = [nn.Conv2d(3, 6, 3, padding=1), activation(), pool(2), nn.Conv2d(6, 8, 3), activation()]
    return ready(nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 4 * 4, 10), activation(), nn.Linear(10, 4)))


def residual_net(*, in_place):
    """With `in_place`, written as stock ResNets are: one ReLU module, used again and again, and `+=`."""

    def forward(self, x):
        x = self.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(x))
        if in_place:
            y += x
        return self.head(self.relu(y if in_place else y + x).mean((2, 3)))

    convs = {"conv1": nn.Conv2d(3, 5, 3), "conv2": nn.Conv2d(5, 5, 3, padding=1, bias=False)}
    norms = {"norm1": nn.BatchNorm2d(5), "norm2": nn.BatchNorm2d(5)}
    return ready(Net(forward, **convs, **norms, relu=nn.ReLU(in_place), head=nn.Linear(5, 4)))


def text_model(prepare=lambda ids: ids):
    def forward(self, ids, mask=None):
        x = self.embed(prepare(ids))
        return self.head((x if mask is None else x * mask[..., None]).tanh().sum(1))

    return ready(Net(forward, embed=nn.Embedding(20, 5), head=nn.Linear(5, 3)))


IDS = torch.tensor([[3, 4, 4, 9], [7, 1, 2, 0]])


def dense_net():
    """A DenseNet's pattern, for where torchvision is missing: each layer norms and reads all the maps before it."""

    def layer(channels):
        return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.Conv2d(channels, 4, 3, padding=1))

    def forward(self, x):
        maps = [F.max_pool2d(self.stem(x), 3, 2, 1)]
        for each in self.layers:
            maps.append(each(torch.cat(maps, 1)))
        return self.head(F.adaptive_avg_pool2d(F.relu(self.norm(torch.cat(maps, 1)), inplace=True), 1).flatten(1))

    layers = nn.ModuleList(map(layer, (4, 8, 12)))
    return Net(forward, stem=nn.Conv2d(3, 4, 3, 2), layers=layers, norm=nn.BatchNorm2d(16), head=nn.Linear(16, 4))


class Block(nn.Module):
    """A causal pre-norm transformer block with a gated MLP, a fused norm and a hand-written one."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.norm = nn.LayerNorm(6)
        self.q, self.k, self.v, self.gate, self.up, self.down, self.head = (nn.Linear(6, 6) for _ in range(7))

    def forward(self, x):
        n = self.norm(x)
        q, k, v = self.q(n), self.k(n), self.v(n)
        if self.fused:
            h = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            h = x + (q @ k.mT / 6**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v
        r = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.head(h + self.down(F.silu(self.gate(r)) * self.up(r)))[:, -1]


@torch.no_grad()
def textbook_attnlrp(block, x, target, eps):
    """Relevance for one sample of `Block`, message by message with no autograd (Achtibat et al., ICML 2024)."""

    def stable(z):
        return z + eps * torch.where(z < 0, -1, 1)

    def dense(layer, inputs, relevance):
        terms = inputs[:, None, :] * layer.weight  # position, output, input
        return (terms * (relevance / stable(layer(inputs)))[:, :, None]).sum(1)

    def matmul(left, right, relevance):
        messages = left[:, :, None] * right * (relevance / stable(2 * left @ right))[:, None, :]
        return messages.sum(2), messages.sum(0)

    n = block.norm(x)
    q, k, v = block.q(n), block.k(n), block.v(n)
    scores, past = q @ k.T / 6**0.5, torch.ones(len(x), len(x)).tril().bool()
    weights = scores.masked_fill(~past, -torch.inf).softmax(-1)
    attended = weights @ v
    h = x + attended
    r = h / (h.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
    gated = F.silu(block.gate(r)) * block.up(r)
    mlp = block.down(gated)
    start = torch.zeros_like(x)
    start[-1, target] = block.head(h + mlp)[-1, target]

    of_sum = dense(block.head, h + mlp, start)
    of_gated = dense(block.down, gated, of_sum * mlp / (h + mlp))
    of_r = dense(block.gate, r, of_gated / 2) + dense(block.up, r, of_gated / 2)  # uniform, then identity for SiLU
    of_h = of_sum * h / (h + mlp) + of_r  # identity for the norm
    of_weights, of_v = matmul(weights, v, of_h * attended / h)
    of_scores = scores * (of_weights - weights * of_weights.sum(-1, keepdim=True))
    of_q, of_k = matmul(q, k.T, of_scores)
    of_n = dense(block.q, n, of_q) + dense(block.k, n, of_k.T) + dense(block.v, n, of_v)
    of_centred = of_n * (n - block.norm.bias) / n
    terms = x[:, None, :] * (torch.eye(6, dtype=x.dtype) - 1 / 6)
    return of_h * x / h + (terms * (of_centred / terms.sum(2))[:, :, None]).sum(1)
