"""The client of FedAvg, and of every method that only codes its messages otherwise.

receive the model -> train it -> upload it, or its change
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.data.batches import Shard
from fl_lightning.link.client import STALE, ClientLink, Received
from fl_lightning.link.store import Store
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import spec_of, tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.wire.formats import link_format, serial_of

from .base import S
from .whole_model import WholeModelClient


class FedAvgClient(WholeModelClient[S]):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.link = ClientLink(link_format(config, self.spec()))

    def spec(self) -> ModelSpec:
        """Describe what travels."""
        return spec_of(self.model).only(self.tensors)

    def with_extras(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Add the first values of whatever travels beside the model."""
        return tensors

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        if (received := self.receive(payload, round_, shard, state)) is None:
            return STALE
        return self.answer(received, payload, round_, shard, state)

    def preview(
        self, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Mapping[str, Tensor] | None:
        received = self.receive(payload, round_, shard, state)
        return received.weights if received else None

    def receive(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Received | None:
        """Return the model that a payload leads to, or None if the client lacks its base."""

        def first() -> Mapping[str, Tensor]:
            tensors = tensors_of(build_model(self.config, shard.task))
            return self.with_extras({name: tensors[name].detach() for name in self.tensors})

        serial = serial_of(self.config, round_, shard.client)
        return self.link.receive(payload, serial, state, self.with_extras(self.tensors), first)

    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        reply = self.train(received.weights, round_, shard)
        return reply | self.link.reply(received, self.tensors, state)
