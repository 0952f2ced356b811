"""The server's half of a split model, and its optimizer."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from fl_lightning.data.batches import row_major
from fl_lightning.models.build import place
from fl_lightning.models.custom import in_training
from fl_lightning.models.devices import at_precision, own_device
from fl_lightning.models.optimizer import build_optimizer, clip_gradients
from fl_lightning.models.split import with_own_norms
from fl_lightning.models.tensors import Tensors, tensors_of
from fl_lightning.settings.config import Config


class Back:
    """All widths share its weights, but each has its own BatchNorms, as in slimmable networks."""

    def __init__(self, config: Config, layers: nn.Sequential, widths: Sequence[int]) -> None:
        self._settings, self.device = config.train, own_device(config.engine)
        place(layers, self.device, config.model)
        self._row_major = config.model.is_own
        self._backs = nn.ModuleDict({str(width): with_own_norms(layers) for width in widths})
        self._optimizer = build_optimizer(in_training(self._backs).parameters(), config.train)

    def __call__(self, activations: Tensor, width: int) -> Tensor:
        activations = row_major(activations) if self._row_major else activations
        with at_precision(self.device, self._settings.precision):
            return cast(Tensor, self._backs[str(width)](activations)).float()

    def step(self, loss: Tensor, lr_factor: float) -> None:
        settings = self._settings
        lr = settings.lr if settings.server_lr == "auto" else settings.server_lr
        loss.backward()
        clip_gradients(self._backs.parameters(), settings)
        self._optimizer.step(lr * lr_factor)

    def tensors(self, width: int) -> Tensors:
        return tensors_of(self._backs[str(width)])

    def state(self) -> Tensors:
        """Return the live tensors that a checkpoint saves and restores."""
        momentum = self._optimizer.state()
        return tensors_of(self._backs) | {f"momentum.{key}": m for key, m in momentum.items()}
