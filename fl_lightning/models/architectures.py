"""The built-in models, from layers that accept the smallest images and batches."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.tasks.spec import TaskSpec


class BatchNorm(nn.BatchNorm2d):
    """Uses its running statistics where a batch has one value a channel, and so no variance."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.num_features:
            statistics = self.running_mean, self.running_var
            return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class LastAxisNorm(BatchNorm):
    """For activations that are not images."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.num_features, 1, 1)).view(x.shape)


class Halve(nn.Module):
    """A 2×2 max-pool that leaves a side of one pixel alone."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, (min(2, x.shape[2]), min(2, x.shape[3])))


def halved_area(height: int, width: int, times: int) -> int:
    return max(1, height >> times) * max(1, width >> times)


def convolution(inputs: int, outputs: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)


def convolution_block(inputs: int, outputs: int, pool: bool, bias: bool = False) -> nn.Sequential:
    """Return convolution, BatchNorm, ReLU and, if asked for, a pool."""
    block = nn.Sequential()
    block.add_module("conv", convolution(inputs, outputs, bias=bias))
    block.add_module("norm", BatchNorm(outputs))
    # ReLU and max commute, and after the pool there is a quarter as much to rectify.
    if pool:
        block.add_module("pool", Halve())
    block.add_module("relu", nn.ReLU(inplace=not pool))
    return block


def cnn(task: TaskSpec, widths: Sequence[int]) -> nn.Sequential:
    """Return a small convolutional network for any image size and channel count."""
    model = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise([task.channels, *widths]), 1):
        model.add_module(f"block{number}", convolution_block(inputs, outputs, pool=True))
    features = widths[-1] * halved_area(task.height, task.width, len(widths))
    model.add_module("flatten", nn.Flatten())
    model.add_module("classifier", nn.Linear(features, task.outputs))
    return model


def mlp(task: TaskSpec, widths: Sequence[int]) -> nn.Sequential:
    """Return a multilayer perceptron, for tables or any other input of floats."""
    model = nn.Sequential()
    model.add_module("flatten", nn.Flatten())
    for number, (inputs, outputs) in enumerate(pairwise([math.prod(task.input_shape), *widths]), 1):
        model.add_module(f"block{number}", nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU()))
    model.add_module("head", nn.Linear(widths[-1], task.outputs))
    return model


_VGG_WIDTHS = (1, 2, 4, 4, 8, 8, 8, 8)
_VGG_POOLED = (1, 2, 4, 6, 8)


def vgg11(task: TaskSpec, base_width: int = 64) -> nn.Sequential:
    """Return VGG11 with BatchNorm, as it is used on 32×32 images."""
    model, inputs = nn.Sequential(), task.channels
    for number, width in enumerate(_VGG_WIDTHS, 1):
        block = convolution_block(inputs, width * base_width, pool=number in _VGG_POOLED, bias=True)
        model.add_module(f"block{number}", block)
        inputs = width * base_width
    head = nn.Sequential(
        nn.Dropout(),
        nn.Linear(inputs * halved_area(task.height, task.width, len(_VGG_POOLED)), inputs),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(inputs, inputs),
        nn.ReLU(inplace=True),
        nn.Linear(inputs, task.outputs),
    )
    model.add_module("flatten", nn.Flatten())
    model.add_module("classifier", head)
    return model


Shortcut = Callable[[int, int], nn.Module]


def projection(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), BatchNorm(outputs))


class PaddedShortcut(nn.Module):
    """Every second pixel, with zeros for the new channels: no parameters."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))


class ResidualBlock(nn.Module):
    """Halves the image where it widens."""

    def __init__(self, inputs: int, outputs: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1 = convolution(inputs, outputs, stride=1 if inputs == outputs else 2)
        self.norm1 = BatchNorm(outputs)
        self.conv2 = convolution(outputs, outputs)
        self.norm2 = BatchNorm(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else shortcut(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        return residual.add_(self.shortcut(x)).relu_()


def resnet(
    task: TaskSpec, depths: Sequence[int], base_width: int = 64, shortcut: Shortcut = projection
) -> nn.Sequential:
    """Return a ResNet of basic blocks (He et al., 2016), with a 3×3 stem for small images."""
    model, inputs = nn.Sequential(), base_width
    model.add_module("stem", convolution_block(task.channels, base_width, pool=False))
    widths = [base_width * 2**stage for stage, depth in enumerate(depths) for _ in range(depth)]
    for number, outputs in enumerate(widths, 1):
        model.add_module(f"block{number}", ResidualBlock(inputs, outputs, shortcut))
        inputs = outputs
    model.add_module("pool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("classifier", nn.Linear(inputs, task.outputs))
    return model
