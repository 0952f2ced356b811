"""Standard layers, made to accept the smallest images and batches."""

import torch.nn.functional as F
from torch import Tensor, nn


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
