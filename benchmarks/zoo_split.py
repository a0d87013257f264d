"""Holds `split` against one plain `autograd.grad` for each sample and each term, on the zoo's architectures.

A library's model gives only its whole loss, so the reference finds the parts in ways of its own. The terms are the
operands of the scalar sums that ran. The samples are equal blocks of rows, in what the model returns and in what a loss
function is given.

Arguments are names or globs of the models to run; with none, all run.
"""

import copy
import fnmatch
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from zoo import precision
from zoo_models import ZOO, enable_checkpointing

import gradtap

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from split_oracle import assert_agrees, plain_parts, state_after, took_extra_passes

FLOAT32, BFLOAT16 = 2e-3, 0.1  # relative to a parameter's largest part


class Witness(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sums, self.rows = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        operands = [arg for arg in args[:2] if isinstance(arg, torch.Tensor) and arg.requires_grad]
        is_sum = func.__name__.strip("_") in ("add", "radd", "iadd") and len(operands) == 2
        if is_sum and all(operand.numel() == 1 for operand in operands):
            self.sums.append(operands)
            return operands[0] + operands[1]  # never in place, so that both stay as they are
        if func is F.cross_entropy:  # a copy of its own, which no other loss takes
            args = (args[0].clone(), *args[1:])
            self.rows.append(args[0])
        return func(*args, **(kwargs or {}))


def loss_of(animal, model):
    np.random.seed(0)
    with precision(animal):
        return animal.loss(model)


def terms(animal, model):
    with Witness() as witness:
        loss = loss_of(animal, model)
    operands = [operand for pair in witness.sums for operand in pair]

    def slopes(value):
        others = [operand for operand in operands if operand is not value]
        return torch.autograd.grad(value, others, retain_graph=True, allow_unused=True) if others else ()

    ends = [operand for operand in operands if all(slope is None for slope in slopes(operand))]
    weighed = [(end, slope) for end, slope in zip(operands, slopes(loss), strict=True) if slope is not None]
    return [(end * slope).sum() for end, slope in weighed if any(end is other for other in ends)] or [loss]


def samples(animal, model, count):
    """Only a detector's backbone has equal blocks of rows, so there only its parameters are compared."""
    outputs, is_detector = [], is_torchvision_detector(animal)
    watched = model.backbone if is_detector else model
    with watched.register_forward_hook(lambda *call: outputs.append(call[2])), Witness() as witness:
        loss = loss_of(animal, model)
    ends = [t for t in [*tree_leaves(outputs), *([] if is_detector else witness.rows)] if torch.is_tensor(t)]
    ends = list({id(t): t for t in ends if t.requires_grad and t.dim() and len(t) % count == 0}.values())
    direct = {}

    def stop(place, received):
        direct[place] = received[ends[place].output_nr]
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in received)

    handles = [t.grad_fn.register_prehook(lambda received, n=n: stop(n, received)) for n, t in enumerate(ends)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    for handle in handles:
        handle.remove()
    seeded = [(ends[place] * seed).float() for place, seed in direct.items() if seed is not None]
    return sum(each.reshape(count, -1).sum(1) for each in seeded)


def is_torchvision_detector(animal):
    return (animal.library, animal.task) == ("torchvision", "detection")


def examine(animal, by):
    torch.manual_seed(0)
    model = animal.build().train()
    with torch.no_grad():  # many models start with layers of zeros, behind which any check would pass
        for weight in model.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
    if animal.precision == "bfloat16":
        model.bfloat16()
    twin = copy.deepcopy(model)  # with no checkpoint, since `autograd.grad` can't cross a reentrant one
    if animal.checkpointing:
        enable_checkpointing(model, reentrant=animal.checkpointing == "reentrant")
    wanted = state_after(copy.deepcopy(model), lambda model: loss_of(animal, model).backward())
    with gradtap.trace(model, keep="stats", split=by) as t:
        got = state_after(model, lambda model: loss_of(animal, model).backward())
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    try:
        split = t.split
    except gradtap.GradtapError as error:
        return "refused", str(error)
    torch.manual_seed(1)
    rtol = BFLOAT16 if animal.precision else FLOAT32
    if by == "terms":
        expected = plain_parts(twin, lambda model: terms(animal, model))
        sizes = torch.cat(list(expected.values()), 1).norm(dim=1)
        assert len(sizes) == len(split.parts), (sizes, split.parts)
        order = sizes.argsort()[split.norms().argsort().argsort()]  # the reference has them in the order of their sums
        assert_agrees(split, {name: rows[order] for name, rows in expected.items()}, rtol)
        return "exact", ", ".join(split.parts)
    expected = plain_parts(twin, lambda model: samples(animal, model, len(split.parts)))
    where = "backbone" if is_torchvision_detector(animal) else "**"
    assert_agrees(split, {n: rows for n, rows in expected.items() if n.startswith(where.strip("*"))}, rtol, where)
    return "exact by extra passes" if took_extra_passes(split) else "exact in the pass", ""


def main(patterns):
    names = [name for name in ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    verdicts = {"samples": Counter(), "terms": Counter()}
    for name in names:
        for by, counts in verdicts.items():
            try:
                verdict, detail = examine(ZOO[name], by)
            except Exception:
                verdict, detail = "FAILED", traceback.format_exc(limit=-2)[-700:]
            counts[verdict] += 1
            print(f"{name:38}{by:9}{verdict:23}{detail}", flush=True)
    for by, counts in verdicts.items():
        print(f"By {by}, of {len(names)} runs: " + ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
    if any("FAILED" in counts for counts in verdicts.values()) or not names:
        sys.exit(1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    main(sys.argv[1:])
