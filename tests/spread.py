"""Trains under torchrun in one of several ways, each into a folder of its own. With no rank it is the reference."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from training import batch

import gradtap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)
        self.talks = False

    def forward(self, x):
        hidden = self.act(self.first(x))
        if self.talks:
            dist.all_reduce(torch.ones(1))
        return self.last((hidden.square() * x[:, :1].abs()).sqrt())  # fragile


def wrapped(way, model):
    if way.startswith("ddp"):
        model.talks = way == "ddp-talking-nan"
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    if way.startswith("fsdp"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.first, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh, {"first": ColwiseParallel(), "last": RowwiseParallel()})


def train(way, folder):
    torch.manual_seed(0)
    model = Net() if way == "alone" else wrapped(way, Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with gradtap.watch(model, folder, every=2):
        for step in range(5):
            x, y = batch(step)
            if way not in ("alone", "tensor"):
                x, y = x.chunk(2)[dist.get_rank()], y.chunk(2)[dist.get_rank()]
                x = x * (not (way.endswith("nan") and step == 3 and dist.get_rank() == 1))
                y = y * (100 if way.endswith("odd") and dist.get_rank() == 1 else 1)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            if way != "tensor":
                nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            optimizer.step()


def train_split(way, folder):
    """Each rank takes two micro-batches."""
    by, wrapping = way.split("-")[1:]
    torch.manual_seed(0)
    model = Net() if wrapping == "alone" else wrapped(wrapping, Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(), gradtap.watch(model, folder, every=1, split=by):
        warnings.filterwarnings("ignore", ".*the parameters are sharded")
        for step in range(3):
            x, y = batch(step)
            chunks = list(zip(x.chunk(4), y.chunk(4), strict=True))
            chunks = [(x, y)] if wrapping == "alone" else chunks[dist.get_rank() :: 2]
            optimizer.zero_grad()
            for x, y in chunks:
                out = model(x)
                fit, size = nn.functional.mse_loss(out, y + 2), out.abs().mean()
                ((fit + size) / len(chunks)).backward()
            optimizer.step()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    for way in sys.argv[2:]:
        (train_split if way.startswith("split") else train)(way, Path(sys.argv[1], way))
    dist.barrier()
    dist.destroy_process_group()
