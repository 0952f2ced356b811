"""SignSGD's client: follow the server's votes on a copy of the model, and upload signs."""

from typing import cast

from fl_lightning.data.batches import Shard
from fl_lightning.settings.whole_model import SignSGDSettings
from fl_lightning.wire.payload import Payload, Tensors
from fl_lightning.wire.state import ClientState
from fl_lightning.wire.votes import apply_vote

from .replica import ReplicaClient
from .updates import UpdateClient


class SignSGDClient(ReplicaClient, UpdateClient):
    def apply(self, weights: Tensors, version: int, difference: Payload, client: int) -> Tensors:
        settings = cast(SignSGDSettings, self.config.method)
        return apply_vote(weights, difference, self.trained, settings.step, settings.entropy)

    def upload(
        self, received: Tensors, version: int, round_: int, shard: Shard, state: ClientState
    ) -> Payload:
        return self.train_and_encode(received, round_, shard, state)
