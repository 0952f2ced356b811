"""Training a user's LightningModule by its own `training_step` and optimizers."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fl_lightning.data.batches import Batches
from fl_lightning.data.items import Batch
from fl_lightning.models.lightning_setup import fit, trainer_on
from fl_lightning.models.optimizer import clip_gradients
from fl_lightning.settings.train import TrainSettings

from .proximal import ProximalTerm
from .virtual_bits import VirtualBits


class _Epochs:
    """The batches of whichever epoch the module is in, so that its schedulers see epochs."""

    def __init__(self, batches: Batches, module: Any) -> None:
        self._batches, self._module = batches, module

    def __len__(self) -> int:
        return min(len(self._batches), self._batches.steps_an_epoch)

    def __iter__(self) -> Iterator[Batch]:
        yield from map(
            self._batches.__getitem__, self._batches.steps_of(self._module.current_epoch)
        )


class _Watch:
    """Sums the loss, and lends the optimizer the virtual bits in place of their weights."""

    def __init__(
        self,
        batches: Batches,
        settings: TrainSettings,
        round_: int,
        bits: Sequence[VirtualBits],
        proximal: ProximalTerm,
    ) -> None:
        self.loss_sum: Tensor | float = 0.0
        self.examples = 0
        """Those of the steps that returned a loss."""
        self._batches, self._settings, self._bits, self._proximal = (
            batches,
            settings,
            bits,
            proximal,
        )
        self._lr_factor = settings.lr_factor(round_)
        self._lent: list[VirtualBits] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._take_back)
            for group in optimizer.param_groups:
                for key in group.keys() & {"lr", "initial_lr"}:
                    group[key] = group[key] * self._lr_factor
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # it may watch a validation metric, and there is none here
            if rates := getattr(config.scheduler, "base_lrs", None):
                config.scheduler.base_lrs = [rate * self._lr_factor for rate in rates]

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        self._proximal.add_gradient(stepped.values())
        clip_gradients(stepped.values(), self._settings)
        self._lent = [bits for bits in self._bits if id(bits.weight) in stepped]
        for bits in self._lent:
            bits.lend()

    def _take_back(self, *_: object) -> None:
        while self._lent:
            self._lent.pop().take_back()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            size = self._batches.sizes[self._batches.steps_of(module.current_epoch)[index]]
            self.loss_sum = self.loss_sum + loss.detach().float().mean() * size
            self.examples += size

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Let go of all that is large: a Trainer waits for the cycle collector."""
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        module.zero_grad()
        self._bits, self._proximal = (), ProximalTerm((), 0)


@cache
def _callback(package: str) -> Any:
    """Lightning comes under two names, and a Trainer takes only its own one's classes."""
    return type("Watch", (_Watch, importlib.import_module(package).Callback), {})


def fit_own(
    module: Any,
    package: str,
    batches: Batches,
    device: torch.device,
    settings: TrainSettings,
    round_: int,
    bits: Sequence[VirtualBits],
) -> tuple[Tensor | float, int]:
    """Return the sum of the examples' losses, and their number.

    A new Trainer lets the module count from epoch 0.
    """
    proximal = ProximalTerm(module.parameters(), settings.proximal)
    watch = _callback(package)(batches, settings, round_, bits, proximal)
    trainer = trainer_on(device, settings.precision, package, [watch], logs=True)
    fit(trainer, module, _Epochs(batches, module), math.ceil(len(batches) / batches.steps_an_epoch))
    return watch.loss_sum, watch.examples
