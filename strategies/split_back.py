"""The server's half of a split model, and its optimizer."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fl_lightning.data.batches import row_major
from fl_lightning.models.build import place
from fl_lightning.models.devices import own_device
from fl_lightning.models.optimizer import momentum_of, set_lr, sgd
from fl_lightning.models.own import in_training
from fl_lightning.models.split import with_own_norms
from fl_lightning.models.tensors import tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.wire.payload import Tensors


class Back:
    """All widths share its weights, but each has its own BatchNorms, as in slimmable networks."""

    def __init__(self, config: Config, layers: nn.Sequential, widths: Sequence[int]) -> None:
        self._settings, self.device = config.train, own_device(config.engine)
        place(layers, self.device, config.model)
        self._row_major = config.model.is_own
        self._backs = nn.ModuleDict({str(width): with_own_norms(layers) for width in widths})
        self._optimizer = sgd(in_training(self._backs).parameters(), 0.0, config.train)

    def __call__(self, activations: Tensor, width: int) -> Tensor:
        activations = row_major(activations) if self._row_major else activations
        with torch.autocast(self.device.type, torch.bfloat16, self._settings.precision == "bf16"):
            return cast(Tensor, self._backs[str(width)](activations)).float()

    def step(self, loss: Tensor, round_: int) -> None:
        settings = self._settings
        lr = settings.lr if settings.server_lr == "auto" else settings.server_lr
        set_lr(self._optimizer, lr * settings.lr_factor(round_))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def tensors(self, width: int) -> Tensors:
        return tensors_of(self._backs[str(width)])

    def state(self) -> Tensors:
        """Return the live tensors that a checkpoint saves and restores."""
        momentum = momentum_of(self._optimizer)
        return tensors_of(self._backs) | {f"momentum.{key}": m for key, m in momentum.items()}
