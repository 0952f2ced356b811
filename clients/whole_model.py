"""Clients that train the whole model for a round, under a Lightning Trainer."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, encode_count, encode_number
from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.items import predict
from fl_lightning.models.custom import lightning_package
from fl_lightning.models.devices import at_precision
from fl_lightning.models.lightning_setup import fit, trainer_on
from fl_lightning.models.optimizer import Sgd, build_optimizer, clip_gradients
from fl_lightning.models.tensors import Tensors, assign, tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.settings.sections import TrainSettings
from fl_lightning.tasks.base import Task, build_task

from .base import Client, S, require_finite
from .custom_training import fit_own
from .proximal import ProximalTerm
from .virtual_bits import VirtualBits

STEPS_A_CALL = 64


class OneRound(LightningModule):
    """One round of training on the task's loss. The optimizer starts afresh.

    The Trainer hands over a stretch of steps at a time, because its hooks around each one would
    add a seventh to a small model's round.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        batches: Batches,
        settings: TrainSettings,
        round_: int,
        bits: Sequence[VirtualBits],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.settings, self.bits = model, settings, bits
        self.task, self.batches = task, batches
        self.optimizer = build_optimizer(model.parameters(), settings)
        self.proximal = ProximalTerm(model.parameters(), settings.proximal)
        self.lr = settings.lr * settings.lr_factor(round_)
        self.loss_sum: Tensor | float = 0.0

    def training_step(self, first: int) -> None:
        batches, settings, total = self.batches, self.settings, self.loss_sum
        for step in range(first, min(first + STEPS_A_CALL, len(batches))):
            if self.trainer.received_sigterm:
                break
            with at_precision(self.trainer.strategy.root_device, settings.precision):
                loss = self.task.loss(*predict(self.model, batches[step], self.task))
            loss.backward()
            self.proximal.add_gradient(self.model.parameters())
            clip_gradients(self.model.parameters(), settings)
            self._step()
            # On the device, which is not waited for.
            total = total + loss.detach() * batches.sizes[step]
        self.loss_sum = total

    def _step(self) -> None:
        if isinstance(self.optimizer, Sgd):
            # Each takes its weight's gradient away, so the optimizer leaves that weight alone.
            for virtual_bits in self.bits:
                virtual_bits.step(self.lr, self.settings)
            self.optimizer.step(self.lr)
            return
        for virtual_bits in self.bits:
            virtual_bits.lend()
        self.optimizer.step(self.lr)
        for virtual_bits in self.bits:
            virtual_bits.take_back()

    def configure_optimizers(self) -> None:
        """Give the Trainer none: `training_step` steps its own."""

    def on_train_end(self) -> None:
        """Let go of all that is large: the Trainer keeps this module until its next `fit`."""
        self.optimizer, self.bits = Sgd((), self.settings), ()
        self.proximal = ProximalTerm((), 0)


class LocalTraining:
    """Trains one model for client after client.

    `tensors` are the model's own parameters and buffers by name, less the frozen ones.
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        self.config, self.model, self.device = config, model, device
        self.tensors = tensors_of(model)
        self._frozen = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._trainer: Any = None

    def train(
        self, weights: Tensors, round_: int, shard: Shard, *, bits: Sequence[VirtualBits] = ()
    ) -> Payload:
        """Train `tensors`, starting from `weights`. Return the count and loss that open a reply.

        A weight that has `bits` is trained through them.
        """
        assign(self.tensors, weights)
        settings, versions = self.config.train, {n: p._version for n, p in self._frozen.items()}
        batches = Batches(shard, round_)
        with shard.draw("dropout", round_).as_every_default(self.device):
            if package := lightning_package(self.model):
                total, count = fit_own(
                    self.model, package, batches, self.device, settings, round_, bits
                )
            else:
                module = OneRound(
                    self.model, build_task(shard.task), batches, settings, round_, bits
                )
                # Building one costs as much as a small model's step. One that fails is not kept.
                trainer, self._trainer = self._trainer, None
                trainer = trainer or trainer_on(self.device)
                fit(trainer, module, range(0, len(batches), STEPS_A_CALL))
                self._trainer, total, count = trainer, module.loss_sum, sum(batches.sizes)
        for name, parameter in self._frozen.items():
            if parameter._version != versions[name]:
                raise RuntimeError(f"{name} was frozen, and so is never sent, but it has changed")
        if self.config.model.is_own:
            self._follow_the_model()
        return self.opening(total, count, shard)

    def opening(self, total_loss: Tensor | float, count: int, shard: Shard) -> Payload:
        """Check the trained `tensors`, and return the count and the mean loss that open a reply."""
        loss = torch.as_tensor(total_loss, device=self.device) / max(1, count)
        require_finite([loss, *self.tensors.values()])
        # A module's step may return no loss.
        told = {"loss": encode_number(float(loss))} if count else {"no-loss": b""}
        return {"examples": encode_count(len(shard))} | told

    def _follow_the_model(self) -> None:
        """A model may assign new buffers as it trains. New parameters would never be sent."""
        now = tensors_of(self.model)
        if now.keys() != self.tensors.keys() or any(
            isinstance(old, nn.Parameter) and now[name] is not old
            for name, old in self.tensors.items()
        ):
            raise RuntimeError(
                "the model replaced, froze or thawed layers in training; do so in __init__"
            )
        self.tensors.update(now)


class WholeModelClient(LocalTraining, Client[S]):
    """The base of our own clients that train the whole model, and code it on its device."""

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        Client.__init__(self, config, model, device)
        LocalTraining.__init__(self, config, model, device)
