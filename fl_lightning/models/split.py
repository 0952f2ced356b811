"""Cutting a model in two, with a bottleneck at the cut if the method has one."""

import copy
from collections import OrderedDict

import torch
from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.models.layers import BatchNorm, convolution
from fl_lightning.models.tensors import tensors_of

ENCODER = "encoder.weight"
"""Its first p filters are the narrow bottleneck of p channels."""


def halves(model: nn.Module, cut: int) -> tuple[nn.Sequential, nn.Sequential]:
    """Return the client's front and the server's back. They keep its layers and their names."""
    layers = list(model.named_children())
    names = [name for name, _ in layers]
    end = names.index("encoder" if "encoder" in names else f"block{cut}") + 1
    return nn.Sequential(OrderedDict(layers[:end])), nn.Sequential(OrderedDict(layers[end:]))


def with_bottleneck(model: nn.Module, cut: int, channels: int, width: int) -> nn.Sequential:
    front, back = halves(model, cut)
    bottleneck = {
        "encoder": convolution(channels, width),
        "decoder": convolution(width, channels),
        "decoder_norm": BatchNorm(channels),
    }
    layers = [*front.named_children(), *bottleneck.items(), *back.named_children()]
    return nn.Sequential(OrderedDict(layers))


def narrowed(front: nn.Sequential, width: int | None) -> nn.Sequential:
    """Return a copy of the front that has only the first `width` filters of its encoder."""
    front = copy.deepcopy(front)
    if width is not None:
        encoder = front.get_submodule("encoder")
        encoder.weight = nn.Parameter(tensors_of(front)[ENCODER][:width].detach().clone())
    return front


def with_own_norms(back: nn.Sequential) -> nn.Sequential:
    """Return a back that shares every tensor with this one but those of its BatchNorms."""
    shared = {
        id(tensor): tensor
        for layer in back.modules()
        if not isinstance(layer, nn.BatchNorm2d)
        for tensor in layer.parameters(recurse=False)
    }
    return copy.deepcopy(back, shared)


def output_shape(front: nn.Sequential, task: Task) -> tuple[int, int, int]:
    """Return the height, width and channels of one example's activations."""
    probe = torch.empty(1, task.channels, task.height, task.width, device="meta")
    _, channels, height, width = copy.deepcopy(front).to("meta").eval()(probe).shape
    return height, width, channels
