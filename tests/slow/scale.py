"""Trains one model under torchrun in one of several ways, each into a folder of its own. "alone" is the reference."""

import logging
import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradtap

STEPS, SPIKE_AT, CLIP, RATE = 9, 7, 0.25, 0.05


def build():
    torch.manual_seed(0)
    layers = {"a": nn.Linear(4, 7), "b": nn.GELU(), "c": nn.Linear(7, 7), "d": nn.GELU(), "e": nn.Linear(7, 3)}
    return nn.Sequential(OrderedDict(layers))


def batch(step, way):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(16, 4, generator=generator), torch.randn(16, 3, generator=generator)
    if "spike" in way and step == SPIKE_AT:
        x[11] *= 300
    return x, y


def own_batch(step, way):
    return [tensor.chunk(2)[dist.get_rank()] for tensor in batch(step, way)]


def train_alone(way, folder):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with gradtap.watch(model, folder, every=2):
        for step in range(STEPS):
            x, y = batch(step, way)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            if "unclipped" not in way:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()


def train_fsdp(way, folder):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, options = build(), {"device_id": torch.device("cpu"), "use_orig_params": "orig" in way}
    model.c = FullyShardedDataParallel(model.c, **options)
    model = FullyShardedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with gradtap.watch(model, folder, every=2):
        for step in range(STEPS):
            optimizer.zero_grad()
            for x, y in zip(*(tensor.chunk(2) for tensor in own_batch(step, way)), strict=True):
                (nn.functional.mse_loss(model(x), y) / 2).backward()
            model.clip_grad_norm_(CLIP)
            optimizer.step()


def train_zero(way, folder):
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # compiling it takes minutes, and gloo will do
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for instructions that only make it fast
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": int(way[4]), "reduce_bucket_size": 64},
        "zero_allow_untested_optimizer": True,
        "fp16": {"enabled": "fp16" in way, "initial_scale_power": 20 if "overflow" in way else 8, "hysteresis": 1},
    }
    model = build()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), RATE), config=config)

    def train():
        for step in range(STEPS):
            for x, y in zip(*(tensor.chunk(2) for tensor in own_batch(step, way)), strict=True):
                engine.backward(nn.functional.mse_loss(engine(x.half() if "fp16" in way else x).float(), y))
                engine.step()

    if "bare" in way:  # for gradtap check
        train()
    elif "traced" in way:
        with gradtap.trace(model, keep="stats") as trace:
            train()
        trace.save(f"{folder}-{dist.get_rank()}.json")
    else:
        with gradtap.watch(engine if "fp16" in way else model, folder, every=2):
            train()


def train_pipeline(way, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    rank = dist.get_rank()
    part = build()[2:] if rank else build()[:2]
    if "renamed" in way:
        part = nn.Sequential(*part)
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = (ScheduleGPipe if "gpipe" in way else Schedule1F1B)(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), RATE)
    with gradtap.watch(part, folder, every=2):
        for step in range(STEPS):
            x, y = batch(step, way)
            optimizer.zero_grad()
            schedule.step(target=y) if rank else schedule.step(x)
            optimizer.step()


def train_ddp(way, folder):
    """With a fault on rank 1."""
    model, is_odd = build(), dist.get_rank() == 1
    if "inputs" in way:
        model = nn.Sequential(nn.LayerNorm(4), model)
    wrapped = model if "byhand" in way else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE / 50)
    with gradtap.watch(wrapped, folder, every=1):
        for step in range(12):
            x, y = own_batch(step, way)
            x = x * (20 if is_odd and "inputs" in way else 1)
            y = y * (15 if is_odd and "late" in way and step >= 8 else 1)
            if is_odd and "rate" in way and step == 5:
                optimizer.param_groups[0]["lr"] /= 2
            if is_odd and "weights" in way and step == 5:
                model.c.weight.data.mul_(0.9)
            optimizer.zero_grad()
            nn.functional.mse_loss(wrapped(x), y).backward()
            for parameter in model.parameters() if "byhand" in way else ():
                dist.all_reduce(parameter.grad)
                parameter.grad /= 2
            optimizer.step()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo")
    trainers = {"fsdp": train_fsdp, "zero": train_zero, "pipe": train_pipeline, "ddp-": train_ddp}
    for way in sys.argv[2:]:
        trainers[way[:4]](way, Path(sys.argv[1], way))
    dist.barrier()
    dist.destroy_process_group()
