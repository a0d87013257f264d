"""Whether cost is linear: per call at ten times the size, a long run's reading time, the pages, and the import.

python benchmarks/scaling.py [calls] [runs] [import]
"""

import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import msgspec
import torch
from torch import nn

import gradtap

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


class Nested(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.fc, self.inner = nn.Linear(16, 16), inner

    def forward(self, x):
        return self.inner(torch.tanh(self.fc(x)) + x)


class Recurrent(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.cell, self.steps = nn.GRUCell(16, 16), steps

    def forward(self, x):
        hidden = torch.zeros_like(x)
        for _ in range(self.steps):
            hidden = self.cell(x, hidden)
        return hidden


def deep(size):
    return nn.Sequential(*(Nested(nn.Tanh()) for _ in range(size)))


def nested(size):
    model = nn.Tanh()
    for _ in range(size):
        model = Nested(model)
    return model


def traced(model):
    with gradtap.trace(model, keep="stats") as t:
        model(torch.randn(4, 16)).sum().backward()
    return t.findings, t.rows(), t


def watched(model):
    with tempfile.TemporaryDirectory() as folder, gradtap.watch(model, folder, every=1):
        model(torch.randn(4, 16)).sum().backward()  # the first step searches for optimizers
        return seconds(lambda: model(torch.randn(4, 16)).sum().backward())


def hooked(model):
    with gradtap.hook(model, "**", grad_input=gradtap.rules.scale(1)):
        model(torch.randn(4, 16)).sum().backward()


def seconds(job, *args):
    gc.collect()
    start = time.perf_counter()
    own = job(*args)
    return own if isinstance(own, float) else time.perf_counter() - start


def peak(job, *args):
    tracemalloc.start()
    job(*args)
    return tracemalloc.get_traced_memory()[1], tracemalloc.stop()


def calls():
    print("Time (Python memory) for each call at ten times the size, over that at the small size.\n")
    print("| | trace | watch | hook |\n|---|---|---|---|")
    for label, build, size in (("depth", deep, 100), ("nesting", nested, 20), ("time steps", Recurrent, 200)):
        small, large, cells = build(size), build(10 * size), []
        for job in (traced, watched, hooked):
            job(small)
            ratio = statistics.median(seconds(job, large) / seconds(job, small) / 10 for _ in range(11))
            cells.append(f"{ratio:.2f} ({peak(job, large)[0] / peak(job, small)[0] / 10:.2f})")
        print(f"| {label}, {size} to {10 * size:,} |", " | ".join(cells), "|")


def long_run(folder, steps):
    """Forty real samples of 500 series, repeated in a random order under new step numbers."""
    model = nn.Sequential(*(layer for _ in range(50) for layer in (nn.Linear(32, 32), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with gradtap.watch(model, folder, every=1):
        for _ in range(40):
            optimizer.zero_grad()
            model(torch.randn(32, 32)).square().mean().backward()
            optimizer.step()
    (path,) = Path(folder).glob("*.jsonl")
    header, *lines = map(msgspec.json.decode, path.read_bytes().splitlines())
    pairs = list(zip(lines[::2], lines[1::2], strict=True))
    with open(path, "wb") as file:
        file.write(msgspec.json.encode(header) + b"\n")
        for step in range(steps):
            file.writelines(msgspec.json.encode({**line, "step": step}) + b"\n" for line in random.choice(pairs))
    return len(lines[1]["name"]), path.stat().st_size


def page(label, result, folder):
    from browser import chromium
    from playwright.sync_api import sync_playwright

    path = Path(folder, "page.html")
    writing = seconds(result.save, path)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium(playwright)).new_page()
        opening = seconds(lambda: (tab.goto(path.as_uri()), tab.wait_for_selector("#view svg"), tab.screenshot()))
    print(
        f"{label}: a page of {path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s, drawn in {opening:.1f} s"
    )


def runs():
    for steps in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            series, size = long_run(folder, steps)
            reading = min(seconds(lambda: str(gradtap.load(folder))) for _ in range(2))
            label = f"{steps:,} sampled steps of {series} series"
            print(f"{label} ({size / 1e6:.0f} MB): opened and summarised in {reading:.2f} s")
            if steps == 10_000:
                page(label, gradtap.load(folder), folder)
                t = traced(deep(1667))[2]
                page(f"A trace of {len(t.calls):,} calls", t, folder)


def importing():
    with tempfile.TemporaryDirectory() as cache:  # with bytecode, as an installed package has it
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for line in ("import gradtap", "from gradtap import trace, hook, watch"):
            code = f"import torch, time; start = time.perf_counter(); {line}; print(time.perf_counter() - start)"
            times = [float(subprocess.check_output([sys.executable, "-c", code], env=variables)) for _ in range(7)]
            print(f"{line}, after torch: {1e3 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["calls", "runs", "import"]:
        {"calls": calls, "runs": runs, "import": importing}[part]()
        print()
