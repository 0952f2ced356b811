"""VGG11 with BatchNorm, as it is used on 32×32 images."""

from torch import nn

from fl_lightning.models.layers import convolution_block, halved_area
from fl_lightning.tasks.spec import TaskSpec

_WIDTHS = (1, 2, 4, 4, 8, 8, 8, 8)
_POOLED = (1, 2, 4, 6, 8)


def vgg11(task: TaskSpec, base_width: int = 64) -> nn.Sequential:
    model, inputs = nn.Sequential(), task.channels
    for number, width in enumerate(_WIDTHS, 1):
        block = convolution_block(inputs, width * base_width, pool=number in _POOLED, bias=True)
        model.add_module(f"block{number}", block)
        inputs = width * base_width
    head = nn.Sequential(
        nn.Dropout(),
        nn.Linear(inputs * halved_area(task.height, task.width, len(_POOLED)), inputs),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(inputs, inputs),
        nn.ReLU(inplace=True),
        nn.Linear(inputs, task.outputs),
    )
    model.add_module("flatten", nn.Flatten())
    model.add_module("classifier", head)
    return model
