"""The jobs' data sets and models."""

import itertools
import os
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.harm.kinds import Examples
from fl_lightning.data.published import read_published


@cache
def fashion() -> Examples:
    """The first 12,000 and 5,000 images of Fashion-MNIST, which is downloaded if need be."""
    dataset = read_published("fashion-mnist", Path(os.environ.get("FASHION_MNIST", "data")))
    tensors = []
    for split, count in ((dataset.train, 12000), (dataset.test, 5000)):
        pixels = split.inputs[:count].reshape(-1, 1, 28, 28) / 255
        tensors += [(pixels - 0.29) / 0.35, split.labels[:count]]
    return Examples(*tensors)


@cache
def digits() -> Examples:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x, y = (x[order] / 16).float().view(-1, 1, 8, 8), y[order]
    return Examples(x[:1000], y[:1000], x[1000:], y[1000:])


def linear(inputs: int, outputs: int = 1, rows: int = 5000) -> Examples:
    """Targets that are a random linear map of the inputs, with noise of 0.1."""
    x = torch.randn(rows + 1000, inputs)
    y = x @ torch.randn(inputs, outputs) + 0.1 * torch.randn(len(x), outputs)
    return Examples(x[:rows], y[:rows], x[rows:], y[rows:])


def mlp(*widths: int) -> nn.Sequential:
    layers = ((nn.ReLU(), nn.Linear(*pair)) for pair in itertools.pairwise(widths))
    return nn.Sequential(nn.Flatten(), *[*itertools.chain(*layers)][1:])


def cnn(*widths: int) -> nn.Sequential:
    """Convolutions with BatchNorm, each of which halves the image."""
    blocks = (
        (nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in itertools.pairwise((1, *widths))
    )
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * widths[-1], 10)
    return nn.Sequential(*itertools.chain(*blocks), *head)


def lenet() -> nn.Sequential:
    """The network of Flower's PyTorch examples, for grey images."""
    first = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, *mlp(400, 120, 84, 10))
