"""FedAvg's client: receive the model, train it, send it back."""

from fl_lightning.data.batches import Shard
from fl_lightning.wire.payload import Payload, read_plain, write_plain
from fl_lightning.wire.state import ClientState

from .whole_model import WholeModelClient


class FedAvgClient(WholeModelClient):
    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        reply = self.train(read_plain(payload, self.tensors), round_, shard)
        return reply | write_plain(self.tensors)
