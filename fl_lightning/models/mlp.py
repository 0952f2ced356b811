"""A multilayer perceptron, for tables or any other input of floats."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from fl_lightning.tasks.spec import TaskSpec


def mlp(task: TaskSpec, widths: Sequence[int]) -> nn.Sequential:
    model = nn.Sequential()
    model.add_module("flatten", nn.Flatten())
    for number, (inputs, outputs) in enumerate(pairwise([math.prod(task.input_shape), *widths]), 1):
        model.add_module(f"block{number}", nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU()))
    model.add_module("head", nn.Linear(widths[-1], task.outputs))
    return model
