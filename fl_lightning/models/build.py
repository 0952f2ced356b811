"""A job's first model."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn

from fl_lightning.data.custom import datamodule_of
from fl_lightning.models.architectures import PaddedShortcut, cnn, mlp, resnet, vgg11
from fl_lightning.models.custom import build_own
from fl_lightning.models.devices import exact_switches_kept
from fl_lightning.models.huggingface import huggingface
from fl_lightning.models.lightning_module import has_start_hooks, start
from fl_lightning.models.split import prepared_for_split
from fl_lightning.models.tensors import mark_constants, move, tensors_of
from fl_lightning.plugins.loading import error_context
from fl_lightning.plugins.references import GIVEN
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.model import ModelSettings
from fl_lightning.tasks.spec import TaskSpec

_ARCHITECTURES: dict[str, Callable[[TaskSpec, ModelSettings], nn.Sequential]] = {
    "cnn": lambda task, settings: cnn(task, settings.widths),
    "mlp": lambda task, settings: mlp(task, settings.widths),
    "vgg11": lambda task, _: vgg11(task),
    "vgg11-half": lambda task, _: vgg11(task, base_width=32),
    "resnet18": lambda task, _: resnet(task, (2, 2, 2, 2)),
    "resnet34": lambda task, _: resnet(task, (3, 4, 6, 3)),
    "resnet20": lambda task, _: resnet(task, (3, 3, 3), base_width=16, shortcut=PaddedShortcut),
}


def build_model(config: Config, task: TaskSpec) -> nn.Module:
    """Return the model on the CPU. The same seed gives the same weights in every process."""
    settings = config.model
    if settings.name == "huggingface":
        with exact_switches_kept(settings.checkpoint):
            return huggingface(config, task)
    with (
        Draw(config.seed, "model").as_every_default(),
        exact_switches_kept(settings.name),
        error_context("model.name", settings.name) if settings.is_own else nullcontext(),
    ):
        if settings.is_own:
            model = _own_model(config, task)
        else:
            model = _ARCHITECTURES[settings.name](task, settings)
            if settings.init != "auto":
                _start_convolutions(model, settings.init)
        if config.method.splits_model:
            return prepared_for_split(model, config, task)
    return model


def _own_model(config: Config, task: TaskSpec) -> nn.Module:
    model = build_own(config.objects["model"], task)
    if has_start_hooks(model):
        try:
            start(model, config)
        except AttributeError:  # it may ask `trainer.datamodule`, which is costly to set up
            if (datamodule := datamodule_of(config)) is None:
                raise
            model = build_own(config.objects["model"], task)
            start(model, config, datamodule)
        move(model, "cpu", as_float32=True)
        mark_constants(model)
    for name in task.thawed:
        vars(model.get_parameter(name))["is_thawed"] = True
    return model


def _start_convolutions(model: nn.Module, init: float | str) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            if init == "kaiming":
                nn.init.kaiming_normal_(layer.weight)
            else:
                nn.init.normal_(layer.weight, std=float(init))


def meta_model(config: Config, task: TaskSpec) -> nn.Module:
    """Return the model for its shapes alone: one of ours is given no memory."""
    with nullcontext() if config.model.is_external else torch.device("meta"):
        return build_model(config, task)


def is_pretrained(config: Config, task: TaskSpec, model: nn.Module) -> bool:
    """Return whether any of the first model's parameters has learnt values that no seed gave it.

    A Hugging Face checkpoint does not count, since every client loads it. Nor does an instance
    that was passed to `run`, since every client is handed it.
    """
    settings = config.model
    if settings.weights or not settings.is_own:
        return bool(settings.weights)
    if settings.name.startswith(GIVEN) and isinstance(config.objects["model"], nn.Module):
        return False
    other = dict(build_model(config.model_copy(update={"seed": ~config.seed}), task).state_dict())
    return any(
        torch.equal(parameter, other[name]) and bool(parameter.min() < parameter.max())
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.numel()
    )


def place(model: nn.Module, device: torch.device, settings: ModelSettings) -> None:
    """Move a model to where it will run, and one of ours into the format that convolves fastest."""
    layout = torch.preserve_format if settings.is_external else torch.channels_last
    move(model, device, memory_format=layout)


def model_bytes(model: nn.Module) -> int:
    """Return the size of the tensors that travel, at 4 bytes a value."""
    return 4 * sum(tensor.numel() for tensor in tensors_of(model).values())
