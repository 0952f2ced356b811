"""Clients that train the whole model for a round."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, encode_count, encode_number
from fl_lightning.data.batches import Batches, Shard
from fl_lightning.models.custom import in_training, lightning_package
from fl_lightning.models.lightning_setup import fabric_on
from fl_lightning.models.optimizer import build_optimizer
from fl_lightning.models.tensors import assign, tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.tasks.base import build_task

from .base import Client, S, require_finite
from .custom_training import fit_own
from .training import Learner, StepHook, hooks_for, train, trainable


class LocalTraining:
    """Trains one model for client after client.

    `tensors` are the model's own parameters and buffers by name, less the frozen ones.
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        self.config, self.model, self.device = config, model, device
        self.tensors = tensors_of(model)
        self._frozen = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._fabric = fabric_on(device, config.train.precision)

    def train(
        self,
        weights: Mapping[str, Tensor],
        round_: int,
        shard: Shard,
        *,
        hooks: Sequence[StepHook] = (),
    ) -> Payload:
        """Train `tensors`, starting from `weights`. Return the count and loss that open a reply."""
        assign(self.tensors, weights)
        versions = {name: tensor._version for name, tensor in self._frozen.items()}
        self.model.zero_grad()
        with shard.draw("dropout", round_).as_every_default(self.device):
            total, count = self._fit(round_, shard, hooks)
        self.model.zero_grad()
        for name, parameter in self._frozen.items():
            if parameter._version != versions[name]:
                raise RuntimeError(f"{name} was frozen, and so is never sent, but it has changed")
        if self.config.model.is_own:
            self._follow_the_model()
        return self.opening(total, count, shard)

    def _fit(
        self, round_: int, shard: Shard, hooks: Sequence[StepHook]
    ) -> tuple[Tensor | float, int]:
        """Take a round's steps, and return the examples' summed loss and their number."""
        settings, batches = self.config.train, Batches(shard, round_)
        hooks = [*hooks_for(settings, trainable(self.model)), *hooks]
        if package := lightning_package(self.model):
            return fit_own(self.model, package, batches, self.device, settings, round_, hooks)
        learner = Learner(in_training(self.model), build_task(shard.task), self._fabric)
        optimizer = build_optimizer(self.model.parameters(), settings)
        rates = settings.rates(round_, len(batches))
        return train(learner, batches, hooks, optimizer, rates)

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
