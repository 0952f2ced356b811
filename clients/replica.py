"""Clients that follow the server's differences on a copy of the model."""

from abc import abstractmethod

from fl_lightning.data.batches import Shard
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import copy_of, tensors_of
from fl_lightning.wire.chains import unchain
from fl_lightning.wire.payload import (
    Payload,
    Tensors,
    WireError,
    checksum,
    decode_count,
    part,
    read_plain,
)
from fl_lightning.wire.state import ClientState

from .whole_model import WholeModelClient


class ReplicaClient(WholeModelClient):
    @abstractmethod
    def apply(self, weights: Tensors, version: int, difference: Payload, client: int) -> Tensors:
        """Return the version of the model that follows this one."""

    @abstractmethod
    def upload(
        self, received: Tensors, version: int, round_: int, shard: Shard, state: ClientState
    ) -> Payload:
        """Train from the current version, and return the reply."""

    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        if "version" in payload:
            version, weights = decode_count(payload["version"]), read_plain(payload, self.tensors)
            if "checksum" in payload and payload["checksum"] != checksum(weights):
                raise WireError("the model is damaged")
        else:
            version = decode_count(part(payload, "base"))
            weights = self._held(version, payload, shard, state)
            if not weights:
                return {"stale": payload["base"]}
            for difference in unchain(payload):
                weights = self.apply(weights, version, difference, shard.client)
                version += 1
        state.spill_to_disk("model", {"version": version, "weights": weights})
        return self.upload(weights, version, round_, shard, state)

    def _held(self, version: int, payload: Payload, shard: Shard, state: ClientState) -> Tensors:
        """Return that version of the model, or nothing if this client does not have it."""
        held = state.get("model")
        if held and held["version"] == version:
            return dict(held["weights"])
        if version == 0:
            first = copy_of(tensors_of(build_model(self.config, shard.task)))
            agrees = decode_count(part(payload, "checksum")) == decode_count(checksum(first))
            return first if agrees else {}
        return {}
