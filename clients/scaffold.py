"""SCAFFOLD's client. Each step follows g − c_k + c, and the round's mean g is the next c_k.

Under plain SGD that is the paper's option II, c_k − c + (w_received − w) / (K · lr).
"""

from collections import Counter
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
        self._corrections, self._steps = corrections, Counter[str]()
        self._sums = {name: torch.zeros_like(each) for name, each in corrections.items()}

    def before_step(self, parameters: Parameters) -> None:
        for name, parameter in parameters.items():
            if name not in self._corrections:  # it is local
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self._sums[name] += gradient
            self._steps[name] += 1
            parameter.grad = self._corrections[name] + gradient

    def mean_gradients(self) -> Tensors:
        return {name: total.cpu() / max(1, self._steps[name]) for name, total in self._sums.items()}


class ScaffoldClient(FedAvgClient[MethodSettings]):
    def spec(self) -> ModelSpec:
        return with_controls(super().spec())

    def with_extras(self, tensors: Mapping[str, Tensor]) -> Tensors:
        controls = {CONTROL + n: torch.zeros(tensors[n].shape) for n in self._trained()}
        return {**tensors, **controls}

    def _trained(self) -> list[str]:
        return [name for name in trained_names(self.model) if name in self.tensors]

    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        sent, names, own = received.weights, self._trained(), state.get("control") or {}
        corrections = {name: sent[CONTROL + name] - own.get(name, 0) for name in names}
        hook = DriftCorrection({name: each.to(self.device) for name, each in corrections.items()})
        reply = self.train({name: sent[name] for name in self.tensors}, round_, shard, hooks=[hook])
        state.put("control", own := hook.mean_gradients())
        # The link sends each tensor's change from what was received, which here makes Δc_k.
        controls = {CONTROL + n: (corrections[n] + own[n]).to(self.device) for n in names}
        return reply | self.link.reply(received, self.tensors | controls, state)
