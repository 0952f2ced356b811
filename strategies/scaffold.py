"""SCAFFOLD (Karimireddy et al., 2020): FedAvg with control variates against the clients' drift.

    w ← w + optimizer(Σ p_k · Δw_k)        c ← c + s · Σ p_k · Δc_k

where s is the share of all examples that the round's replies hold. The control variate c travels
as further tensors of the model, so any codec serves.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.models.tensors import Tensors
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.wire.formats import CONTROL, with_controls

from .base import Metrics, Replies
from .fedavg import FedAvg


class Scaffold(FedAvg[MethodSettings]):
    def __init__(self, *job: Any) -> None:
        super().__init__(*job)
        self.moving |= {*self.format.spec.names(Role.PARAMETER)}

    def spec_of(self, model: nn.Module) -> ModelSpec:
        return with_controls(super().spec_of(model))

    def first_version(self) -> Tensors:
        shapes = self.format.spec.shapes.items()
        return {n: self.weights[n] if n in self.weights else torch.zeros(s) for n, s in shapes}

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        self._share = 0.0
        return super().aggregate(round_, replies)

    def decode(self, client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
        self._share += self.roster.sizes[client] / sum(self.roster.sizes)
        return super().decode(client, payload)

    def step(self, name: str, change: Tensor, state: Any) -> tuple[Tensor, Any]:
        if name.startswith(CONTROL):
            return self._share * change, None
        return super().step(name, change, state)
