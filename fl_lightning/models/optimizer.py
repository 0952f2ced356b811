"""The optimizers that clients and the split server both use."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fl_lightning.models.tensors import assign
from fl_lightning.settings.train import TrainSettings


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

    def state(self) -> dict[str, Tensor]:
        """Return the live momentum buffers, at zero if there has been no step yet."""
        count = len(self._parameters) if self._momentum else 0
        return {str(index): self._velocity(index) for index in range(count)}

    def used_state(self) -> dict[str, Tensor]:
        """Return `state` for the parameters that have been stepped, and not for frozen ones."""
        return {str(index): velocity for index, velocity in self._velocities.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key in state:
            self._velocity(int(key)).copy_(state[key])

    def _velocity(self, index: int) -> Tensor:
        if index not in self._velocities:
            self._velocities[index] = torch.zeros_like(self._parameters[index])
        return self._velocities[index]


class AdamW:
    """`torch.optim.AdamW` with its default β and ε, and a state that a checkpoint can hold."""

    def __init__(self, parameters: Iterable[Tensor], settings: TrainSettings) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._decay = settings.weight_decay
        self._states: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        stepped = {
            i: p.grad.to_dense() for i, p in enumerate(self._parameters) if p.grad is not None
        }
        if not stepped:
            return
        parameters = [self._parameters[index] for index in stepped]
        means, squares, counts = map(list, zip(*map(self._state, stepped), strict=True))
        adamw(
            *(parameters, list(stepped.values()), means, squares, [], counts),
            fused=parameters[0].is_cpu or None,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """Return the live moments and counts, at zero if there has been no step yet."""
        return {
            f"{index}.{kind}": tensor
            for index in range(len(self._parameters))
            for kind, tensor in zip(("mean", "square", "count"), self._state(index), strict=True)
        }

    used_state = state

    def load(self, state: Mapping[str, Tensor]) -> None:
        own = self.state()
        assign({key: own[key] for key in state}, state)

    def _state(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        if index not in self._states:
            mean, square = (torch.zeros_like(self._parameters[index]) for _ in range(2))
            self._states[index] = mean, square, torch.zeros(())
        return self._states[index]


def build_optimizer(parameters: Iterable[Tensor], settings: TrainSettings) -> Sgd | AdamW:
    return (AdamW if settings.optimizer == "adamw" else Sgd)(parameters, settings)


def clip_gradients(parameters: Iterable[Tensor], settings: TrainSettings) -> None:
    if settings.clip_norm:
        torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
