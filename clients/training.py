"""The clients' training loop, and the hooks by which a method changes its steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.data.batches import Batches
from fl_lightning.data.items import Batch, predict
from fl_lightning.models.optimizer import AdamW, Sgd
from fl_lightning.models.tensors import trained_names
from fl_lightning.privacy.dp_sgd import PrivateBatches
from fl_lightning.settings.train import TrainSettings
from fl_lightning.tasks.base import Task

Parameters = Mapping[str, Tensor]
"""The parameters that an optimizer steps, by their names in the model."""


class StepHook:
    """What a method does around each optimizer step, in our loop or under a module's Trainer.

    Hooks run in the order given and without autograd, after FedProx's term and `train.clip_norm`.
    A module with several optimizers calls them for each, with that optimizer's parameters.

    Example:
        class SignsOnly(StepHook):
            def before_step(self, parameters):
                for parameter in parameters.values():
                    parameter.grad.sign_()
    """

    def before_step(self, parameters: Parameters) -> None:
        """The gradients are ready, and may be changed. An unused parameter's is None."""

    def after_step(self, parameters: Parameters) -> None:
        """The optimizer has moved the parameters."""


class ProximalTerm(StepHook):
    """FedProx (Li et al., 2020), which adds μ/2 · ‖w − w_received‖² to a client's loss."""

    def __init__(self, received: Parameters, mu: float) -> None:
        self._mu = mu
        self._received = {name: tensor.detach().clone() for name, tensor in received.items()}

    def before_step(self, parameters: Parameters) -> None:
        for name, parameter in parameters.items():
            pull = (parameter - self._received[name]).mul_(self._mu)
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)


class Clipping(StepHook):
    def __init__(self, norm: float) -> None:
        self._norm = norm

    def before_step(self, parameters: Parameters) -> None:
        nn.utils.clip_grad_norm_(parameters.values(), self._norm)


def hooks_for(settings: TrainSettings, model: nn.Module) -> list[StepHook]:
    """Return the hooks that `[train]` asks for, whatever the method."""
    hooks: list[StepHook] = []
    if settings.proximal:
        received = {name: model.get_parameter(name) for name in trained_names(model)}
        hooks.append(ProximalTerm(received, settings.proximal))
    if settings.clip_norm:
        hooks.append(Clipping(settings.clip_norm))
    return hooks


@torch.no_grad()
def before_step(hooks: Sequence[StepHook], parameters: Parameters) -> None:
    for hook in hooks:
        hook.before_step(parameters)


@torch.no_grad()
def after_step(hooks: Sequence[StepHook], parameters: Parameters) -> None:
    for hook in hooks:
        hook.after_step(parameters)


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in model.named_parameters()
        if tensor.requires_grad and tensor.numel()
    }


class Learner(LightningModule):
    """A model with its task's loss.

    Fabric drives it, since a Trainer's start and hooks would add a tenth to a small client's round.
    """

    def __init__(self, model: nn.Module, task: Task, driver: Fabric) -> None:
        super().__init__()
        self.model, self.task, self.driver = model, task, driver

    def training_step(self, batch: Batch) -> dict[str, Any]:
        scores, targets = predict(self.model, batch, self.task)
        return {"loss": self.task.loss(scores, targets), "size": self.task.scored_examples(targets)}

    def take_gradients(self, batch: Batch) -> tuple[Tensor | float, Tensor | int]:
        """Return the examples' summed loss and their number."""
        with self.driver.autocast():
            loss, size = self.training_step(batch).values()
        self.driver.backward(loss)
        return loss.detach() * size, size


class PrivateLearner(Learner):
    """DP-SGD. Its gradients are clipped and noisy before any hook sees them."""

    def __init__(self, model: nn.Module, task: Task, driver: Fabric, steps: PrivateBatches) -> None:
        super().__init__(model, task, driver)
        self._steps, self._trained = steps, trainable(model)

    def take_gradients(self, batch: Iterable[Batch]) -> tuple[float, int]:
        """No example counts in the round's loss, which would tell of it."""
        for part in batch:
            with self.driver.autocast():
                losses = self.task.example_losses(*predict(self.model, part, self.task))
            self.driver.backward(losses.sum())
            self._steps.clip(self._trained, len(losses))
        self._steps.privatise(self._trained)
        return 0.0, 0


@torch.enable_grad()
def train(
    learner: Learner,
    batches: Batches,
    hooks: Sequence[StepHook],
    optimizer: Sgd | AdamW,
    rates: Iterable[float],
) -> tuple[Tensor | float, int]:
    """Take a step on each batch at its rate. Return the examples' summed loss and their number."""
    parameters = trainable(learner.model)
    total: Tensor | float = 0.0
    count: Tensor | int = 0
    for batch, lr in zip(batches, rates, strict=True):
        loss, size = learner.take_gradients(batch)
        before_step(hooks, parameters)
        optimizer.step(lr)
        after_step(hooks, parameters)
        total = total + loss  # on the device, which is not waited for
        count = count + size
    return total, int(count)
