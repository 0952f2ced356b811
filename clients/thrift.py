"""Thrift's client: follow the server on a copy of the model, and upload the change to it."""

from typing import cast

import torch
from torch import nn

from fl_lightning.data.batches import Shard
from fl_lightning.models.tensors import copy_of
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import ThriftSettings
from fl_lightning.wire.payload import Payload, Tensors, part
from fl_lightning.wire.state import ClientState
from fl_lightning.wire.thrift import ThriftCodec, changed, new_error

from .replica import ReplicaClient


class ThriftClient(ReplicaClient):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.settings = cast(ThriftSettings, config.method)
        self.up, self.down = ThriftCodec.pair(self.settings.bits, self.settings.entropy)

    def apply(self, weights: Tensors, version: int, difference: Payload, client: int) -> Tensors:
        key = Draw(self.config.seed, "downlink", version, self.settings.lane(client)).key
        return changed(weights, self.down.decode(part(difference, "codes/model"), weights, key))

    def upload(
        self, received: Tensors, version: int, round_: int, shard: Shard, state: ClientState
    ) -> Payload:
        reply = self.train(received, round_, shard)
        change = {name: t.sub_(received[name]) for name, t in copy_of(self.tensors).items()}
        # With the version in the key, the server cannot read a change to the wrong model.
        error, key = state.get("error") or {}, shard.draw("uplink", round_, version).key
        reply["codes"], decoded = self.up.encode(change, received, error, key)
        state.spill_to_disk("error", new_error(error, change, decoded))
        return reply
