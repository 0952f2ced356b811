"""Cutting a model in two, with a bottleneck at the cut if the method has one.

At the cut, an image's channels or any other activation's last axis are its width.
"""

from collections import OrderedDict
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.errors import InputError
from fl_lightning.models.architectures import BatchNorm, LastAxisNorm, convolution
from fl_lightning.models.tensors import copy_model
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import ConflictError
from fl_lightning.settings.split import HetBLSettings, SplitSettings
from fl_lightning.tasks.spec import TaskSpec

ENCODER = "encoder.weight"
PER_FILTER = (ENCODER, "encoder_norm.running_mean", "encoder_norm.running_var")
"""The first p rows of these are the narrow bottleneck of p channels."""

Layers = list[tuple[str, nn.Module]]


def _layers(model: nn.Module) -> Layers:
    return cast(Layers, list(model._modules.items()))  # `named_children` skips one that is reused


def _joined(layers: Layers) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def halves(model: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
    """Return the front and the back of what `prepared_for_split` made, with its layers' names."""
    layers, end = _layers(model), cast(int, model.front_layers)
    return _joined(layers[:end]), _joined(layers[end:])


def prepared_for_split(model: nn.Module, config: Config, task: TaskSpec) -> nn.Module:
    """Return the model with its bottleneck, and a note of where it is cut."""
    settings, layers = cast(SplitSettings, config.method), _layers(model)
    if config.model.is_own:
        end = _own_cut(model, config.model.cut, task)
        shape = output_shape(_joined(layers[:end]), task)
        channels, is_image = shape[-1], len(shape) == 3
        try:
            settings.check_cut(channels)
        except ConflictError as conflict:
            raise InputError(str(conflict)) from None
    else:
        end = [name for name, _ in layers].index(f"block{config.model.cut}") + 1
        channels, is_image = config.model.cuts()[int(config.model.cut)], config.model.name != "mlp"
    if widths := settings.widths():
        may_norm = is_image and _uses_batch_statistics(_joined(layers[:end]))
        is_normed = may_norm and cast(HetBLSettings, settings).encoder_norm
        encoder, decoder = _bottleneck(channels, widths[-1], is_image, is_normed)
        added = encoder | decoder
        prefix = "own_"
        while {prefix + name for name in added} & dict(layers).keys():
            prefix += "_"
        layers = [(prefix + name if name in added else name, layer) for name, layer in layers]
        model, end = _joined([*layers[:end], *added.items(), *layers[end:]]), end + len(encoder)
    model.front_layers = end  # type: ignore[assignment]
    return model


def _uses_batch_statistics(front: nn.Module) -> bool:
    """Any other front computes the same on every client, which a BatchNorm would spoil."""
    return any(
        isinstance(layer, _BatchNorm) and not vars(layer).get("stays_in_eval")
        for layer in front.modules()
    )


def _bottleneck(
    channels: int, width: int, is_image: bool, is_normed: bool
) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Return the layers that end the front, and those that begin the back."""

    def layer(inputs: int, outputs: int) -> nn.Module:
        return convolution(inputs, outputs) if is_image else nn.Linear(inputs, outputs, bias=False)

    encoder = {"encoder": layer(channels, width)}
    if is_normed:
        encoder["encoder_norm"] = BatchNorm(width, affine=False)
    norm = (BatchNorm if is_image else LastAxisNorm)(channels)
    return encoder, {"decoder": layer(width, channels), "decoder_norm": norm}


def _own_cut(model: nn.Module, cut: int | str, task: TaskSpec) -> int:
    if type(model).forward is not nn.Sequential.forward:
        raise InputError("a split method needs an nn.Sequential, with no forward of its own")
    if task.shape == ():
        raise InputError("a split method needs data whose input is one tensor")
    layers = _layers(model)
    weighted = [index for index, (_, layer) in enumerate(layers) if list(layer.parameters())]
    if len(weighted) < 2:
        raise InputError("a split method needs two or more layers with parameters")
    end = weighted[len(weighted) // 2] if cut == "auto" else int(cut)
    if not weighted[0] < end <= weighted[-1]:
        raise InputError(
            f"model.cut = {cut}: must be between {weighted[0] + 1} and {weighted[-1]}, so that "
            "both halves have parameters"
        )
    if set(_joined(layers[:end]).parameters()) & set(_joined(layers[end:]).parameters()):
        raise InputError(f"model.cut = {end}: a parameter is tied across the cut")
    return end


def narrowed(front: nn.Sequential, width: int | None) -> nn.Sequential:
    """Return a copy of the front that has only the first `width` filters of its encoder."""
    front = copy_model(front)
    if width is not None:
        weight = nn.Parameter(front.get_parameter(ENCODER)[:width].detach().clone())
        front.get_submodule("encoder").weight = weight
        if isinstance(front[-1], BatchNorm):  # its statistics come with the server's front
            front.encoder_norm = BatchNorm(width, affine=False, device=weight.device)
    return front


def with_own_norms(back: nn.Sequential) -> nn.Sequential:
    """Return a back that shares every tensor with this one but those of its BatchNorms."""
    shared = {
        id(tensor): tensor
        for layer in back.modules()
        if not isinstance(layer, _BatchNorm)
        for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
    }
    return copy_model(back, shared)


@torch.no_grad()
def output_shape(front: nn.Module, task: TaskSpec) -> tuple[int, ...]:
    """Return the shape of one example's activations, with their width last."""
    device = next(front.parameters()).device
    output = copy_model(front).eval()(task.probe().to(device))
    if not isinstance(output, Tensor) or output.dim() < 2:
        raise InputError("what crosses model.cut must be one tensor, with a row for each example")
    return tuple(width_last(output).shape[1:])


@torch.no_grad()
def output_width(model: nn.Module, task: TaskSpec) -> int:
    """Return how many values a model gives for one example."""
    device = next(model.parameters()).device
    return int(copy_model(model).eval()(task.probe().to(device)).shape[1:].numel())


def width_last(activations: Tensor) -> Tensor:
    return activations.permute(0, 2, 3, 1) if activations.dim() == 4 else activations


def as_input(activations: Tensor) -> Tensor:
    """Undo `width_last`."""
    return activations.permute(0, 3, 1, 2) if activations.dim() == 4 else activations
