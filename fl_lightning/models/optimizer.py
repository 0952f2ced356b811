"""The SGD that clients and the split server both use."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fl_lightning.settings.sections import TrainSettings


class Sgd:
    """The arithmetic of `torch.optim.SGD`, whose bookkeeping costs more than a small step."""

    def __init__(self, parameters: Iterable[Tensor], settings: TrainSettings) -> None:
        self._parameters = list(parameters)
        self._momentum, self._decay = settings.momentum, settings.weight_decay
        self._velocities: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Move each parameter that has a gradient, and take that gradient away."""
        stepped = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        if not stepped:
            return
        parameters, changes = [self._parameters[i] for i in stepped], list(stepped.values())
        if self._decay:
            changes = list(torch._foreach_add(changes, parameters, alpha=self._decay))
        if self._momentum:
            velocities = [self._velocity(i) for i in stepped]
            torch._foreach_mul_(velocities, self._momentum)
            torch._foreach_add_(velocities, changes)
            changes = velocities
        torch._foreach_add_(parameters, changes, alpha=-lr)
        for parameter in parameters:
            parameter.grad = None

    def momentum(self) -> dict[str, Tensor]:
        """Return the live momentum buffers, at zero if there has been no step yet."""
        count = len(self._parameters) if self._momentum else 0
        return {str(index): self._velocity(index) for index in range(count)}

    def _velocity(self, index: int) -> Tensor:
        if index not in self._velocities:
            self._velocities[index] = torch.zeros_like(self._parameters[index])
        return self._velocities[index]
