"""SCAFFOLD's client, with the paper's option II.

Each step follows g − c_k + c. Afterwards c_k ← c_k − c + (w_received − w) / Σ lr.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.data.batches import Shard
from fl_lightning.link.client import Received
from fl_lightning.link.store import Store
from fl_lightning.models.tensors import Tensors, trained_names
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.wire.formats import CONTROL, with_controls

from .fedavg import FedAvgClient
from .training import Parameters, StepHook


class DriftCorrection(StepHook):
    def __init__(self, corrections: Tensors) -> None:
        self._corrections = corrections

    def before_step(self, parameters: Parameters) -> None:
        for name, parameter in parameters.items():
            correction, gradient = self._corrections[name], parameter.grad
            parameter.grad = correction.clone() if gradient is None else correction + gradient


class ScaffoldClient(FedAvgClient[MethodSettings]):
    def spec(self) -> ModelSpec:
        return with_controls(super().spec())

    def with_extras(self, tensors: Mapping[str, Tensor]) -> Tensors:
        controls = {CONTROL + n: torch.zeros(tensors[n].shape) for n in trained_names(self.model)}
        return {**tensors, **controls}

    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        sent, names, own = received.weights, trained_names(self.model), state.get("control") or {}
        corrections = {n: (sent[CONTROL + n] - own.get(n, 0)).to(self.device) for n in names}
        weights = {name: sent[name] for name in self.tensors}
        reply = self.train(weights, round_, shard, hooks=[DriftCorrection(corrections)])
        settings = self.config.train
        # Momentum makes each gradient move the weights 1 / (1 − β) times as far.
        length = sum(settings.rates(round_, settings.steps(len(shard)))) / (1 - settings.momentum)
        drifts = {n: (weights[n] - self.tensors[n].detach().cpu()) / length for n in names}
        state.put("control", {n: drifts[n] - corrections[n].cpu() for n in names})
        # The link sends the change from c, and drift − c is Δc_k.
        trained = self.tensors | {CONTROL + n: drift.to(self.device) for n, drift in drifts.items()}
        return reply | self.link.reply(received, trained, state)
