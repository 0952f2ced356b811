"""ResNets of basic blocks (He et al., 2016), with the 3×3 stem that suits small images."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.models.layers import BatchNorm, convolution, convolution_block
from fl_lightning.tasks.spec import TaskSpec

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
