"""DAdaQuant's client: use the width that the server chose, and report the received model's loss."""

import torch
import torch.nn.functional as F

from fl_lightning.codecs.payload import Payload, decode_count, encode_number, part
from fl_lightning.data.batches import Shard, in_order
from fl_lightning.data.items import classify
from fl_lightning.models.tensors import assign
from fl_lightning.settings.whole_model import DAdaQuantSettings
from fl_lightning.wire.pipeline import build_uplink
from fl_lightning.wire.replica import Replica
from fl_lightning.wire.uplink import Uplink

from .base import require_finite
from .fedavg import FedAvgClient


class DAdaQuantClient(FedAvgClient[DAdaQuantSettings]):
    def before_training(self, replica: Replica, shard: Shard) -> Payload:
        assign(self.tensors, replica.weights)
        return {"received_loss": encode_number(self._loss(shard))}

    def uplink_for(self, payload: Payload) -> Uplink:
        return build_uplink(self.config, self.spec, bits=decode_count(part(payload, "bits")))

    @torch.no_grad()
    def _loss(self, shard: Shard) -> float:
        self.model.eval()
        total, size = torch.zeros((), device=self.device), self.config.train.batch_size
        draw = shard.draw("received loss")
        with draw.as_default(self.device):
            for batch in in_order(shard.examples, shard.normalise, size, draw):
                total += F.cross_entropy(*classify(self.model, batch), reduction="sum")
        require_finite([total])
        return float(total) / len(shard)
