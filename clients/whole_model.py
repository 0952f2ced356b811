"""Clients that train the whole model for a round, under a Lightning Trainer."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from clients.base import Client, require_finite
from clients.lightning_setup import fit
from fl_lightning.data.batches import Batch, Batches, Shard
from fl_lightning.models.optimizer import sgd
from fl_lightning.models.tensors import tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.settings.sections import TrainSettings
from fl_lightning.wire.payload import Payload, encode_count, encode_number


class Classifier(LightningModule):
    """One round of SGD on cross-entropy. The optimizer starts afresh."""

    def __init__(self, model: nn.Module, settings: TrainSettings, round_: int) -> None:
        super().__init__()
        self.model, self.settings = model, settings
        self.lr = settings.lr * settings.lr_factor(round_)
        # Summed on the device: `self.log` costs more than a small model's whole step.
        self.loss_sum: Tensor | float = 0.0

    def training_step(self, batch: Batch) -> Tensor:
        inputs, labels = batch
        loss = F.cross_entropy(self.model(inputs), labels)
        self.loss_sum = self.loss_sum + loss.detach() * len(labels)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return sgd(self.model.parameters(), self.lr, self.settings)

    def on_train_end(self) -> None:
        """Let go of all that is large: a module and its Trainer wait for the cycle collector."""
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
        self.model.zero_grad()


class WholeModelClient(Client):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.tensors = tensors_of(model)

    def train(self, module: Classifier, round_: int, shard: Shard) -> Payload:
        """Train `self.model` in place; return the example count and mean loss that open a reply."""
        epochs = self.config.train.local_epochs
        with shard.draw("dropout", round_).as_default(self.device):
            fit(module, Batches(shard, round_, epochs), self.device)
        loss = torch.as_tensor(module.loss_sum) / (epochs * len(shard))
        require_finite([loss, *self.tensors.values()])
        return {"examples": encode_count(len(shard)), "loss": encode_number(float(loss))}
