"""Thrift: FedAvg with every change, up and down, sent through `ThriftCodec`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import ThriftSettings
from fl_lightning.wire.payload import Payload, Tensors, part
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.thrift import ThriftCodec, changed
from strategies.averaging import average_replies
from strategies.base import Metrics, Replies
from strategies.ledger import LedgerStrategy


class Thrift(LedgerStrategy):
    """`replica` is the model that clients hold, and `error` what the downlink owes them.

    `weights`, the model that is tested and saved, is the replica plus half of that error. The whole
    error would count twice the part of it that clients' training has already put right.
    """

    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        settings = cast(ThriftSettings, config.method)
        self.codec = ThriftCodec(settings.bits, settings.entropy)
        self.replica: Tensors = self.weights
        self.error: Tensors = {}

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        return self.ledger.catch_up(clients, self.replica)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        def decode(client: int, payload: Payload) -> Tensors:
            key = Draw(self.config.seed, "uplink", round_, client=client).key
            return self.codec.decode(part(payload, "codes"), self.replica, key)

        mean, metrics = average_replies(self.acknowledged(replies), decode, self.replica)
        if mean:
            self._broadcast(mean)
        return metrics

    def _broadcast(self, change: Tensors) -> None:
        before, key = self.replica, Draw(self.config.seed, "downlink", self.ledger.version).key
        data, self.error = self.codec.encode(change, before, self.error, key)
        self.replica = changed(before, self.codec.decode(data, before, key))
        self.weights = {
            name: tensor + self.error[name] / 2
            if name in self.error
            else before[name] + change[name]
            for name, tensor in self.replica.items()
        }
        model_bytes = 4 * sum(tensor.numel() for tensor in before.values())
        self.ledger.advance({"codes/model": data}, budget=model_bytes)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replica": self.replica, "error": self.error}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.replica, self.error = dict(state["replica"]), dict(state["error"])
