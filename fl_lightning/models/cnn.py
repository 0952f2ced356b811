"""A small convolutional network for any image size and channel count."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from fl_lightning.models.layers import convolution_block, halved_area
from fl_lightning.tasks.spec import TaskSpec


def cnn(task: TaskSpec, widths: Sequence[int]) -> nn.Sequential:
    model = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise([task.channels, *widths]), 1):
        model.add_module(f"block{number}", convolution_block(inputs, outputs, pool=True))
    features = widths[-1] * halved_area(task.height, task.width, len(widths))
    model.add_module("flatten", nn.Flatten())
    model.add_module("classifier", nn.Linear(features, task.outputs))
    return model
