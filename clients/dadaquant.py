"""DAdaQuant's client: use the width that the server chose, and report the received model's loss."""

import torch

from fl_lightning.codecs.payload import Payload, decode_count, encode_number, part
from fl_lightning.data.batches import InOrder, Shard
from fl_lightning.data.items import predict
from fl_lightning.data.lazy import datamodule_in
from fl_lightning.link.client import Received
from fl_lightning.link.store import Store
from fl_lightning.models.lightning_module import testing
from fl_lightning.settings.whole_model import DAdaQuantSettings
from fl_lightning.tasks.base import build_task

from .base import require_finite
from .fedavg import FedAvgClient


class DAdaQuantClient(FedAvgClient[DAdaQuantSettings]):
    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        coder = self.link.format.uplink.with_settings(bits=decode_count(part(payload, "bits")))
        self.load(received.weights)
        reply = {"received_loss": encode_number(self._loss(shard))}
        reply |= self.train(received.weights, round_, shard)
        return reply | self.link.reply(received, self.tensors, state, coder)

    @torch.no_grad()
    def _loss(self, shard: Shard) -> float:
        total, size = torch.zeros((), device=self.device), self.config.train.batch_size
        draw, terms = shard.draw("received loss"), torch.zeros_like(total)
        task = build_task(shard.task)
        datamodule = datamodule_in(shard.examples.inputs)
        with (
            draw.as_default(self.device),
            testing(self.model, self.config, self.device, datamodule) as prepare,
        ):
            for batch in InOrder(shard.examples, shard.normalise, size, draw):
                scores, targets = predict(self.model, prepare(batch), task)
                sums, counts = task.summed_losses(scores, targets)
                total, terms = total + sums.sum(), terms + counts.sum()
        require_finite([total])
        return float(total) / max(1, float(terms))
