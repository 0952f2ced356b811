"""The client of FedAvg, and of every method that only codes its messages otherwise.

receive the model -> train it -> upload it, or its change
"""

from typing import Any

import torch
from torch import nn

from fl_lightning.codecs.payload import Payload, borrow_plain, checksum, decode_count
from fl_lightning.data.batches import Shard
from fl_lightning.link.meter import coding
from fl_lightning.link.store import Store
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import copy_of, spec_of, tensors_of
from fl_lightning.settings.config import Config
from fl_lightning.settings.pipeline import CODECS
from fl_lightning.wire.pipeline import build_downlink_format, build_uplink, uplink_key
from fl_lightning.wire.replica import Replica
from fl_lightning.wire.uplink import Uplink

from .base import S
from .whole_model import WholeModelClient


class FedAvgClient(WholeModelClient[S]):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.spec = spec_of(model)
        self.down = build_downlink_format(config, self.spec)
        is_plain = config.coding("uplink").codec == CODECS["float32"].path
        self._only_copies = is_plain and not self.down.coded.shapes
        """Whether no codec ever sees the received model."""

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        if (replica := self.receive(payload, shard, state)) is None:
            return {"stale": payload["base"]}
        reply = self.before_training(replica, shard) | self.train(replica.weights, round_, shard)
        return reply | self.upload(replica, payload, round_, shard, state)

    def receive(self, payload: Payload, shard: Shard, state: Store) -> Replica | None:
        """Return the model that a payload leads to, or None if the client lacks its base."""
        if self._only_copies and "base" not in payload:
            with coding():
                return Replica(0, borrow_plain(payload, self.tensors))
        replica = self.down.follow(
            payload,
            shard.client,
            self.tensors,
            lambda version: self._held(version, payload, shard, state),
        )
        if replica and self.down.coded.shapes:
            state.put("model", replica._asdict())
        return replica

    def before_training(self, replica: Replica, shard: Shard) -> Payload:
        """Return any parts of the reply that describe the received model."""
        return {}

    def uplink_for(self, payload: Payload) -> Uplink:
        return build_uplink(self.config, self.spec)

    def _held(self, version: int, payload: Payload, shard: Shard, state: Store) -> Replica | None:
        """Return that version of the model, if this client has it or can build it from the seed."""
        held = state.get("model")
        if held and held["version"] == version:
            return Replica(**held)
        if version == 0 and "checksum" in payload:
            first = copy_of(tensors_of(build_model(self.config, shard.task)))
            if decode_count(payload["checksum"]) == decode_count(checksum(first)):
                return Replica(0, first)
        return None

    def upload(
        self, replica: Replica, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        """A server that keeps codec state for this client names the ``turn`` that it is from.

        If that is not this client's last, a reply or its memory was lost, and both start afresh.
        """
        uplink, (turn, codec_state) = self.uplink_for(payload), _uplink_state(state)
        expected = 0 if uplink.codec.receiver_state(codec_state) is None else turn
        notes = {}
        if expected != (decode_count(payload["turn"]) if "turn" in payload else 0):
            notes, codec_state = {"restart": b""}, None
        key = uplink_key(self.config, uplink, round_, replica.version, shard.client)
        parts, codec_state = uplink.encode(self.tensors, replica.weights, codec_state, key)
        if codec_state is not None:
            state.put("uplink", [round_, codec_state])
        return parts | notes


def _uplink_state(state: Store) -> tuple[int, Any]:
    """Return the round of the last upload, and the codec's state after it."""
    if error := state.pop("residuals") or state.pop("error"):  # from a checkpoint of format 1
        return 0, {"error": error, "inner": None}
    turn, codec_state = state.get("uplink") or (0, None)
    return turn, codec_state
