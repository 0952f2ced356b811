"""Training a user's LightningModule by its own `training_step` and optimizers."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fl_lightning.data.batches import Batches
from fl_lightning.data.items import Batch, label_key
from fl_lightning.settings.sections import TrainSettings

from .lightning_setup import fit, trainer_on
from .proximal import ProximalTerm
from .virtual_bits import VirtualBits


class _Epochs:
    """The batches of whichever epoch the module is in, so that its schedulers see epochs."""

    def __init__(self, batches: Batches, module: Any) -> None:
        self._batches, self._module = batches, module

    def __len__(self) -> int:
        return self._batches.steps_an_epoch

    def __iter__(self) -> Iterator[Batch]:
        yield from self._batches.epoch(self._module.current_epoch)


class _Watch:
    """Sums the loss, and lends the optimizer the virtual bits in place of their weights."""

    def __init__(
        self, lr_factor: float, bits: Sequence[VirtualBits], proximal: ProximalTerm
    ) -> None:
        self.loss_sum: Tensor | float = 0.0
        self._lr_factor, self._bits, self._proximal = lr_factor, bits, proximal
        self._lent: list[VirtualBits] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._take_back)
            for group in optimizer.param_groups:
                for key in group.keys() & {"lr", "initial_lr"}:
                    group[key] = group[key] * self._lr_factor
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # nothing is logged here for a scheduler to watch
            if rates := getattr(config.scheduler, "base_lrs", None):
                config.scheduler.base_lrs = [rate * self._lr_factor for rate in rates]

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        self._proximal.add_gradient(stepped.values())
        self._lent = [bits for bits in self._bits if id(bits.weight) in stepped]
        for bits in self._lent:
            bits.lend()

    def _take_back(self, *_: object) -> None:
        while self._lent:
            self._lent.pop().take_back()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, _: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            self.loss_sum = self.loss_sum + loss.detach().float().mean() * len(
                batch[label_key(batch)]
            )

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
) -> Tensor | float:
    """Return the sum of the examples' losses. A new Trainer lets the module count from epoch 0."""
    proximal = ProximalTerm(module.parameters(), settings.proximal)
    watch = _callback(package)(settings.lr_factor(round_), bits, proximal)
    trainer = trainer_on(device, settings.precision, package, [watch])
    fit(trainer, module, _Epochs(batches, module), settings.local_epochs)
    return watch.loss_sum
