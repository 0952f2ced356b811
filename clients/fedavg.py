"""FedAvg's client: receive the model, train it, send it back."""

from clients.whole_model import Classifier, WholeModelClient
from fl_lightning.data.batches import Shard
from fl_lightning.models.tensors import assign
from fl_lightning.wire.payload import Payload, read_plain, write_plain
from fl_lightning.wire.state import ClientState


class FedAvgClient(WholeModelClient):
    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        assign(self.tensors, read_plain(payload, self.tensors))
        reply = self.train(Classifier(self.model, self.config.train, round_), round_, shard)
        return reply | write_plain(self.tensors)
