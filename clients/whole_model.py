"""Clients that train the whole model for a round."""

from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, encode_count, encode_number
from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.items import Batch, predict
from fl_lightning.models.custom import in_training, lightning_package
from fl_lightning.models.lightning_setup import fabric_on
from fl_lightning.models.optimizer import AdamW, Sgd, build_optimizer, clip_gradients
from fl_lightning.models.tensors import Tensors, assign, tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.settings.train import TrainSettings
from fl_lightning.tasks.base import Task, build_task

from .base import Client, S, require_finite
from .custom_training import fit_own
from .proximal import ProximalTerm
from .virtual_bits import VirtualBits


class Learner(LightningModule):
    """A model with its task's loss.

    Fabric drives it, since a Trainer's start and hooks would add a tenth to a small client's round.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Batch, task: Task) -> Tensor:
        return task.loss(*predict(self.model, batch, task))


def _step(
    optimizer: Sgd | AdamW, bits: Sequence[VirtualBits], lr: float, settings: TrainSettings
) -> None:
    if isinstance(optimizer, Sgd):
        # Each takes its weight's gradient away, so the optimizer leaves that weight alone.
        for virtual_bits in bits:
            virtual_bits.step(lr, settings)
        optimizer.step(lr)
        return
    for virtual_bits in bits:
        virtual_bits.lend()
    optimizer.step(lr)
    for virtual_bits in bits:
        virtual_bits.take_back()


class LocalTraining:
    """Trains one model for client after client.

    `tensors` are the model's own parameters and buffers by name, less the frozen ones.
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        self.config, self.model, self.device = config, model, device
        self.tensors = tensors_of(model)
        self._frozen = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._learner = Learner(model).to(device)
        self._fabric = fabric_on(device, config.train.precision)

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
                total = self._fit(batches, build_task(shard.task), round_, bits)
                count = sum(batches.sizes)
        for name, parameter in self._frozen.items():
            if parameter._version != versions[name]:
                raise RuntimeError(f"{name} was frozen, and so is never sent, but it has changed")
        if self.config.model.is_own:
            self._follow_the_model()
        return self.opening(total, count, shard)

    @torch.enable_grad()
    def _fit(
        self, batches: Batches, task: Task, round_: int, bits: Sequence[VirtualBits]
    ) -> Tensor | float:
        """Take a round's steps with a fresh optimizer, and return the examples' summed loss."""
        learner, settings = in_training(self._learner), self.config.train
        learner.zero_grad()
        parameters, lr = list(learner.parameters()), settings.lr * settings.lr_factor(round_)
        optimizer = build_optimizer(parameters, settings)
        proximal = ProximalTerm(parameters, settings.proximal)
        total: Tensor | float = 0.0
        for batch, size in zip(batches, batches.sizes, strict=True):
            with self._fabric.autocast():
                loss = learner.training_step(batch, task)
            self._fabric.backward(loss)
            proximal.add_gradient(parameters)
            clip_gradients(parameters, settings)
            _step(optimizer, bits, lr, settings)
            total = total + loss.detach() * size  # on the device, which is not waited for
        return total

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
