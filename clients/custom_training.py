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
from fl_lightning.settings.train import TrainSettings

from .training import StepHook, after_step, before_step, trainable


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
    """Sums the loss, and runs the hooks around each optimizer's step."""

    def __init__(
        self, batches: Batches, settings: TrainSettings, round_: int, hooks: Sequence[StepHook]
    ) -> None:
        self.loss_sum: Tensor | float = 0.0
        self.examples = 0
        """Those of the steps that returned a loss."""
        self._batches, self._hooks = batches, hooks
        self._stepped: dict[str, Tensor] = {}
        self._lr_factor = settings.lr_factor(round_)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._after_step)
            for group in optimizer.param_groups:
                for key in group.keys() & {"lr", "initial_lr"}:
                    group[key] = group[key] * self._lr_factor
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # it may watch a validation metric, and there is none here
            if rates := getattr(config.scheduler, "base_lrs", None):
                config.scheduler.base_lrs = [rate * self._lr_factor for rate in rates]

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._stepped = {name: p for name, p in trainable(module).items() if id(p) in own}
        before_step(self._hooks, self._stepped)

    def _after_step(self, *_: object) -> None:
        after_step(self._hooks, self._stepped)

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
        self._hooks = ()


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
    hooks: Sequence[StepHook],
) -> tuple[Tensor | float, int]:
    """Return the sum of the examples' losses, and their number.

    A new Trainer lets the module count from epoch 0.
    """
    watch = _callback(package)(batches, settings, round_, hooks)
    trainer = trainer_on(device, settings.precision, package, [watch], logs=True)
    fit(trainer, module, _Epochs(batches, module), math.ceil(len(batches) / batches.steps_an_epoch))
    return watch.loss_sum, watch.examples
