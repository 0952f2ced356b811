"""Clients that take one step together, as one computation over their stacked weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.data.batches import Batches, Shard
from fl_lightning.models.optimizer import build_optimizer
from fl_lightning.models.stacking import one_after_another, side_by_side, stacked
from fl_lightning.models.tensors import Tensors, tensors_of
from fl_lightning.settings.config import Config


@dataclass(eq=False)
class Member:
    """One client during one round. Once it is in a cohort, its tensors are views of that's."""

    shard: Shard
    batches: Batches
    weights: Tensors
    momentum: Tensors = field(default_factory=dict)
    """Its optimizer's state, which is empty before its first step."""

    def __post_init__(self) -> None:
        counts = (int(tensor) for tensor in self.momentum.values() if not tensor.dim())
        self.earlier_steps = max(counts, default=0)
        """AdamW's count as the round began. A cohort has one count, so its members must agree."""


class Cohort(LightningModule):
    """Its members have batches of one size. It takes and returns their rows one after another."""

    def __init__(self, model: nn.Module, members: Sequence[Member], config: Config) -> None:
        super().__init__()
        self.members, self._settings = tuple(members), config.train
        self._layout = torch.contiguous_format if config.model.is_own else torch.channels_last
        self.layers = stacked(model, len(members))
        self.optimizer = build_optimizer(self.layers.parameters(), config.train)
        _take_over(tensors_of(self.layers), [member.weights for member in members])
        _take_over(self.optimizer.state(), [member.momentum for member in members])

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = side_by_side(inputs, len(self.members))
        inputs = inputs.clone(memory_format=self._layout) if inputs.dim() == 4 else inputs
        return one_after_another(self.layers(inputs), len(self.members))

    def step(self, lr: float) -> None:
        if self._settings.clip_norm:
            self._clip(self._settings.clip_norm)
        self.optimizer.step(lr)

    def _clip(self, most: float) -> None:
        """Do for each member what `clip_grad_norm_` does."""
        gradients = [p.grad for p in self.layers.parameters() if p.grad is not None]
        own = [gradient.unflatten(0, (len(self.members), -1)) for gradient in gradients]
        if own:
            norms = [torch.linalg.vector_norm(g, dim=[*range(1, g.dim())]) for g in own]
            factors = (most / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp(max=1)
            for gradient in own:
                gradient.mul_(factors.view(-1, *[1] * (gradient.dim() - 1)))


@torch.no_grad()
def _take_over(stack: Tensors, owners: Sequence[Tensors]) -> None:
    """Copy the owners' tensors into the stack, and give them views of it in their place."""
    for name, whole in stack.items():
        shares = whole.detach().chunk(len(owners)) if whole.dim() else repeat(whole.detach())
        views = list(zip(owners, shares, strict=False))
        parts = [own.get(name, view) for own, view in views]
        if whole.dim():
            whole.copy_(torch.cat(parts))
        else:
            whole.fill_(parts[0])
        for own, view in views:
            own[name] = view
