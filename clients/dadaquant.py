"""DAdaQuant's client: use the width that the server chose, and report the received model's loss."""

from typing import cast

import torch
import torch.nn.functional as F

from fl_lightning.data.batches import Shard, in_order
from fl_lightning.data.items import classify
from fl_lightning.models.tensors import assign
from fl_lightning.settings.whole_model import DAdaQuantSettings
from fl_lightning.wire.codecs import FixedWidth
from fl_lightning.wire.payload import Payload, decode_count, encode_number, part, read_plain
from fl_lightning.wire.state import ClientState

from .base import require_finite
from .updates import UpdateClient


class DAdaQuantClient(UpdateClient):
    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        received = read_plain(payload, self.tensors)
        assign(self.tensors, received)
        reply = {"received_loss": encode_number(self._loss(shard))}
        entropy = cast(DAdaQuantSettings, self.config.method).entropy
        codec = FixedWidth(decode_count(part(payload, "bits")), entropy)
        return reply | self.train_and_encode(received, round_, shard, state, codec)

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
