"""Why two branches and their sum all get a gradient of one variance, and their input four times that."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import gradtap

torch.manual_seed(0)
x = torch.randn(128, 64, 32, 32, requires_grad=True)
head = nn.Linear(64, 10)

with gradtap.trace() as t:
    gradtap.tap(x, "x")
    left = gradtap.tap(F.relu(x), "left")
    right = gradtap.tap(F.relu(x), "right")
    out = gradtap.tap(torch.add(left, right, alpha=1), "out")
    logits = head(F.adaptive_max_pool2d(out, 1).flatten(1))
    F.cross_entropy(logits, torch.randint(10, (128,))).backward()

taps = {row["name"]: row for row in t.rows() if row["kind"] == "tap"}
for name, row in taps.items():
    print(f"{name:6} mean {row['mean']:10.3e}   variance {row['var']:.3e}")
print(t.explain("x"))

assert taps["left"]["var"] == taps["right"]["var"] == taps["out"]["var"]
assert math.isclose(taps["x"]["mean"], 2 * taps["out"]["mean"], rel_tol=1e-4)
assert math.isclose(taps["x"]["var"], 4 * taps["out"]["var"], rel_tol=1e-4)
