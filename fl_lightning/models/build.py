"""A job's first model."""

from collections.abc import Callable

import torch
from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.models.cnn import cnn
from fl_lightning.models.resnet import PaddedShortcut, resnet
from fl_lightning.models.split import with_bottleneck
from fl_lightning.models.vgg import vgg11
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.sections import ModelSettings
from fl_lightning.settings.split import SplitSettings

_ARCHITECTURES: dict[str, Callable[[Task, ModelSettings], nn.Sequential]] = {
    "cnn": lambda task, settings: cnn(task, settings.widths),
    "vgg11": lambda task, _: vgg11(task),
    "vgg11-half": lambda task, _: vgg11(task, base_width=32),
    "resnet18": lambda task, _: resnet(task, (2, 2, 2, 2)),
    "resnet34": lambda task, _: resnet(task, (3, 4, 6, 3)),
    "resnet20": lambda task, _: resnet(task, (3, 3, 3), base_width=16, shortcut=PaddedShortcut),
}


def build_model(config: Config, task: Task) -> nn.Sequential:
    """Return the model on the CPU. The same seed gives the same weights in every process."""
    with Draw(config.seed, "model").as_default():
        model = _ARCHITECTURES[config.model.name](task, config.model)
        if isinstance(config.method, SplitSettings) and (widths := config.method.widths()):
            cut = int(config.model.cut)
            model = with_bottleneck(model, cut, config.model.cuts()[cut], widths[-1])
    return model


def place(model: nn.Module, device: torch.device) -> None:
    """Move a model to where it will run, in the memory format that convolves fastest."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def model_bytes(config: Config, task: Task) -> int:
    """Return the size of the model's tensors at 4 bytes a value, without allocating them."""
    with torch.device("meta"):
        return 4 * sum(tensor.numel() for tensor in build_model(config, task).state_dict().values())
