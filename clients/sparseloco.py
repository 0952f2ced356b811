"""SparseLoCo's worker. It is sent the others' messages, and adds its own from its store."""

from fl_lightning.codecs.payload import Payload, decode_count, part
from fl_lightning.data.batches import Shard
from fl_lightning.link.client import Received
from fl_lightning.link.server import FIRST
from fl_lightning.link.store import Store
from fl_lightning.settings.whole_model import SparseLoCoSettings

from .fedavg import FedAvgClient

SENT = "sent"
"""The slot with the worker's last messages, by the serials of the requests that they answered."""


class SparseLoCoClient(FedAvgClient[SparseLoCoSettings]):
    def receive(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Received | None:
        if "base" in payload and (base := decode_count(payload["base"])) != FIRST:
            if (own := (state.get(SENT) or {}).get(base)) is None:
                return None
            payload = payload | {f"{n}@0": part(payload, f"{n}@0") + own[n] for n in own}
        return super().receive(payload, round_, shard, state)

    def answer(
        self, received: Received, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Payload:
        reply = super().answer(received, payload, round_, shard, state)
        # The one before is needed again if this reply is lost.
        sent = {key: own for key, own in (state.get(SENT) or {}).items() if key == received.base}
        sent[received.serial] = {n: data for n, data in reply.items() if n.startswith("codes/")}
        state.put(SENT, sent)
        return reply
