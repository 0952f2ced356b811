"""A job's model and data as they are usually written, for the rivals. It needs only torch."""

import os
import tomllib
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch import Tensor, nn

JOB = tomllib.loads(Path(os.environ["BENCHMARK_JOB"]).read_text(encoding="utf-8"))
CLIENTS, TRAIN = JOB["data"]["clients"], JOB["train"]
DEVICE, WORKERS = JOB["engine"]["device"], JOB["engine"]["workers"]


def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first = normed(inputs, outputs, stride=outputs // inputs)
        self.main = nn.Sequential(first, nn.ReLU(inplace=True), normed(outputs, outputs))
        self.skip = nn.Identity() if inputs == outputs else normed(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


def network() -> nn.Sequential:
    if JOB["model"]["name"] == "resnet18":
        blocks = [Block(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
        return nn.Sequential(normed(3, 64), nn.ReLU(inplace=True), *blocks, *head)
    layers = []
    for pair in pairwise([3, 16, 32, 64]):
        layers += [normed(*pair), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))


@cache
def _arrays() -> dict[str, np.ndarray]:
    return dict(np.load(JOB["data"]["root"]))


def examples(client: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a client's pixels and labels, or with None the test set's."""
    split, rows = (
        ("test", slice(None)) if client is None else ("train", slice(client, None, CLIENTS))
    )
    return _arrays()[f"x_{split}"][rows], _arrays()[f"y_{split}"][rows]
