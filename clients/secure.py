"""The client of FedAvg under secure aggregation. Its change leaves only under masks."""

from fl_lightning.codecs.payload import Payload, decode_number
from fl_lightning.data.batches import Shard
from fl_lightning.link.client import Received
from fl_lightning.link.store import Store
from fl_lightning.privacy import aggregation

from .base import S
from .fedavg import FedAvgClient


class SecureClient(FedAvgClient[S]):
    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        if aggregation.is_step(payload):
            return aggregation.respond(payload, state, state.secrets)
        return super().respond(payload, round_, shard, state)

    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        loss = self.train(received.weights, round_, shard).get("loss")
        numbers = [decode_number(loss), 1] if loss else [0, 0]
        model = self.link.format, received, self.tensors
        return aggregation.contribute(payload, model, len(shard), numbers, state, state.secrets)
