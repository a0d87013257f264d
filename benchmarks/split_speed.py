"""What a split adds to a trace, in plain forwards and backwards, from interleaved rounds.

python benchmarks/split_speed.py [rounds]
"""

import contextlib
import functools
import random
import sys

import torch
from speed import Workload, measure
from torch import nn
from torch.nn import functional as F

import gradtap

WORDS, WIDTH, TOKENS = 2048, 256, 64


def transformer(samples):
    block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(block, 4), nn.Linear(WIDTH, WORDS))
    ids = torch.randint(WORDS, (samples, TOKENS))

    def loss(logits):
        fit = F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())
        size = logits[:, 0].square().mean()
        return fit + 1e-4 * size

    return model, ids, loss, None


class ForwardAndBackward(Workload):
    def step(self):
        self.optimizer.zero_grad()
        self.loss(self.model(self.x)).backward()

    @contextlib.contextmanager
    def split(self, by):
        def step():
            with gradtap.trace(self.model, keep="stats", split=by) as t:
                self.step()
            return t.findings, by and t.split.shares()

        yield step

    @contextlib.contextmanager
    def forward(self):
        yield lambda: self.loss(self.model(self.x))


def main(rounds):
    random.seed(0)
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads. Times are over a plain forward and backward.\n"
    )
    print("| Batch | Plain | Trace | Samples add | Their memory, over the trace's | Two terms add | A backward |")
    print("|--:" * 7 + "|")
    for samples in (16, 32, 64):
        workload = ForwardAndBackward(functools.partial(transformer, samples))
        tools = {by: functools.partial(workload.split, by) for by in (None, "samples", "terms")}
        found, seconds, _ = measure(workload, tools | {"forward": workload.forward}, max(3, rounds * 16 // samples))
        (trace, memory), (by_samples, their_memory), (by_terms, _), (forward, _) = found.values()
        ratios = (trace, by_samples - trace, their_memory / memory, by_terms - trace, 1 - forward)
        print(
            f"| {samples} × {TOKENS} | {1e3 * seconds:.0f} ms |",
            " | ".join(f"{x:.2f}" for x in ratios),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 45)
