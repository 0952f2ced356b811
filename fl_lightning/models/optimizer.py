"""The SGD that clients and the split server both use."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fl_lightning.settings.sections import TrainSettings


def sgd(parameters: Iterable[Tensor], lr: float, settings: TrainSettings) -> torch.optim.SGD:
    decay = settings.weight_decay
    return torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=decay, foreach=True)


def set_lr(optimizer: torch.optim.SGD, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr


def momentum_of(optimizer: torch.optim.SGD) -> dict[str, Tensor]:
    """Return the optimizer's own momentum buffers, at zero if it has not stepped yet."""
    group = optimizer.param_groups[0]
    return {
        str(index): optimizer.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
        for index, p in enumerate(group["params"] if group["momentum"] else ())
    }
