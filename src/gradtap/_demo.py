"""`gradtap demo`. Unlike the rest of the package, this file counts as user code, so its lines are shown."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import gradtap
from gradtap._output.terminal import Lines


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.norm(self.conv(x))
        out += x
        return self.relu(out)


class Net(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.stem(images))
        return self.head(features.mean((2, 3)))


def distance_loss(embeddings: Tensor) -> Tensor:
    differences = embeddings[:, None] - embeddings[None]
    distances = differences.square().sum(-1).sqrt()
    return distances.mean()


def main() -> None:
    torch.manual_seed(0)
    model, images, labels = Net(), torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
    with gradtap.trace(model) as t:
        nn.functional.cross_entropy(model(images), labels).backward()

    lines = Lines()
    lines.wrap(("A residual network with in-place ops, on which PyTorch's own backward hooks raise.", "bold"))
    lines.blank()
    t._write_tables(lines)
    t._write_explanation(lines, "blocks.1")
    with gradtap.trace(model) as faulty:
        distance_loss(model(images)).backward()
    lines.wrap(
        ("The same network with a planted fault: a loss that is finite, and gradients that are all NaN.", "bold")
    )
    faulty._write_findings(lines)
    lines.blank()
    page = Path("gradtap-demo.html").absolute()
    t.save(page)
    lines.add("The first trace as a page, to open in a browser: ", (str(page), "cyan"))
    lines.wrap("Try it on your own script: gradtap run train.py")
    lines.write(sys.stdout)
