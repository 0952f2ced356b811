"""Many copies of a model as one wider model, which takes as many device operations as one copy.

The copies' tensors are joined along their first axis, and their activations along the axis that
follows the batch. Convolutions become grouped ones, and most other layers need no change, since
they treat each channel by itself. These are ordinary kernels, unlike some that `torch.vmap` needs.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.models.architectures import BatchNorm, Halve, PaddedShortcut, ResidualBlock
from fl_lightning.models.custom import has_users_hooks
from fl_lightning.models.tensors import copy_model

_OF_ANY_INPUT = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.GroupNorm, nn.BatchNorm1d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, ResidualBlock),
)
_OF_SEQUENCES = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d)
_OF_IMAGES = (
    *(nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.BatchNorm2d),
    *(BatchNorm, Halve, PaddedShortcut),
)
_INPUT_AXES = dict.fromkeys(_OF_SEQUENCES, 3) | dict.fromkeys(_OF_IMAGES, 4)
"""With one axis fewer, a pool would take the copies' axis for a side of the image."""


def stacking_obstacle(model: nn.Module, probe: Tensor | None) -> str | None:
    """Say why `stacked` would not compute what the copies do. A user's model needs a `probe` input.

    Only known layers pass: any other might mix the copies' channels without an error.
    """
    return next(chain(_unknown_layers(model), _misused_layers(model, probe)), None)


def _unknown_layers(model: nn.Module) -> Iterator[str]:
    for name, layer in model.named_modules():
        described = f"its layer {name} ({type(layer).__name__})" if name else "the model"
        if has_users_hooks(layer) or "forward" in vars(layer):
            yield f"{described} has hooks"
        elif type(layer) not in (*_OF_ANY_INPUT, *_INPUT_AXES):
            yield f"{described} has no batched form" if name else "it is no nn.Sequential"
        elif isinstance(layer, nn.Flatten) and layer.start_dim < 1:
            yield f"{described} joins the examples"


@torch.no_grad()
def _misused_layers(model: nn.Module, probe: Tensor | None) -> Iterator[str]:
    if probe is None:
        return
    model, misused = copy_model(model).eval(), []

    def check(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].dim() != _INPUT_AXES.get(type(layer), max(2, inputs[0].dim())):
            misused.append(f"a {type(layer).__name__} of it gets inputs without channels")

    for layer in model.modules():
        layer.register_forward_pre_hook(check)
    model(probe)
    yield from misused


def stacked(model: nn.Module, copies: int) -> nn.Module:
    """Return that many copies as one model, whose tensors have the same names.

    A tensor without axes, such as BatchNorm's count of batches, is shared by all copies.
    """
    tensors: dict[int, Any] = {id(buffer): _repeated(buffer, copies) for buffer in model.buffers()}
    for parameter in model.parameters():
        tensors[id(parameter)] = nn.Parameter(_repeated(parameter, copies), parameter.requires_grad)
    stand_ins: dict[int, nn.Module] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            bias = tensors.get(id(layer.bias))
            stand_ins[id(layer)] = _StackedLinear(tensors[id(layer.weight)], bias, copies)
        elif isinstance(layer, PaddedShortcut):
            stand_ins[id(layer)] = _ForEachCopy(layer, copies)
    model = copy_model(model, tensors | stand_ins)
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            layer.groups *= copies
        elif isinstance(layer, nn.GroupNorm):
            layer.num_groups *= copies
        elif isinstance(layer, _BatchNorm):
            layer.num_features *= copies
    return model


def side_by_side(rows: Tensor, copies: int) -> Tensor:
    """Turn the copies' batches, one after another, into the input of a stacked model."""
    return rows.unflatten(0, (copies, -1)).transpose(0, 1).flatten(1, 2)


def one_after_another(output: Tensor, copies: int) -> Tensor:
    """Undo `side_by_side`."""
    return output.unflatten(1, (copies, -1)).transpose(0, 1).flatten(0, 1)


def _repeated(tensor: Tensor, copies: int) -> Tensor:
    """`cat` keeps the memory format."""
    return torch.cat([tensor.detach()] * copies) if tensor.dim() else tensor.detach().clone()


class _StackedLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, copies: int) -> None:
        super().__init__()
        self.weight, self.bias, self.copies = weight, bias, copies

    def forward(self, x: Tensor) -> Tensor:
        rows = one_after_another(x, self.copies)
        inputs = rows.reshape(self.copies, -1, rows.shape[-1])
        weights = self.weight.unflatten(0, (self.copies, -1)).mT
        if self.bias is None:
            outputs = inputs @ weights
        else:
            outputs = torch.baddbmm(self.bias.view(self.copies, 1, -1), inputs, weights)
        return side_by_side(outputs.view(*rows.shape[:-1], -1), self.copies)


class _ForEachCopy(nn.Module):
    """A layer without tensors that moves channels, given each copy's as examples of their own."""

    def __init__(self, layer: nn.Module, copies: int) -> None:
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, x: Tensor) -> Tensor:
        return side_by_side(self.layer(one_after_another(x, self.copies)), self.copies)
