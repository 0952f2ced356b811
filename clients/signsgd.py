"""SignSGD's client: follow the server's votes on a copy of the model, and upload signs."""

from typing import cast

from clients.updates import UpdateClient
from fl_lightning.data.batches import Shard
from fl_lightning.models.build import build_model
from fl_lightning.models.tensors import copy_of, tensors_of
from fl_lightning.settings.whole_model import SignSGDSettings
from fl_lightning.wire.payload import (
    Payload,
    Tensors,
    checksum,
    decode_count,
    part,
    read_plain,
)
from fl_lightning.wire.state import ClientState
from fl_lightning.wire.votes import apply_vote


class SignSGDClient(UpdateClient):
    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        if "version" in payload:
            version, weights = decode_count(payload["version"]), read_plain(payload, self.tensors)
        else:
            version = decode_count(part(payload, "base"))
            weights = self._held(version, payload, shard, state)
            if not weights:
                return {"stale": payload["base"]}
            if payload.keys() - {"base", "checksum"}:
                step = cast(SignSGDSettings, self.config.method).step
                version, weights = version + 1, apply_vote(weights, payload, self.trained, step)
        state.stow("model", {"version": version, "weights": weights})
        return self.upload(weights, round_, shard)

    def _held(self, version: int, payload: Payload, shard: Shard, state: ClientState) -> Tensors:
        """Return that version of the model, or nothing if this client does not have it."""
        if version == 0:
            first = copy_of(tensors_of(build_model(self.config, shard.task)))
            agrees = decode_count(part(payload, "checksum")) == decode_count(checksum(first))
            return first if agrees else {}
        held = state.get("model")
        return held["weights"] if held and held["version"] == version else {}
