"""Thrift: FedAvg with every change, up and down, sent through `ThriftCodec`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from torch import Tensor, nn

from fl_lightning.data.examples import Task
from fl_lightning.models.build import is_pretrained
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import ThriftSettings
from fl_lightning.wire.payload import Payload, Tensors, part, plain_size
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.statistics import statistic_names
from fl_lightning.wire.thrift import ThriftCodec, changed, new_error

from .averaging import average_replies
from .base import Metrics, Replies
from .ledger import Ledger, LedgerStrategy


class Thrift(LedgerStrategy):
    """`target` is the first model plus every mean update. Each lane's replica follows it.

    A lane is a share of the clients with a downlink of its own. Each lane has its own rotation and
    takes back some of the others' noise, so their errors largely cancel in the mean update.

    `weights`, which is tested and saved, lies halfway between the target and the mean replica.
    Training has already put right a part of the replicas' error, which the target counts twice.
    """

    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.settings = cast(ThriftSettings, config.method)
        self.up, self.down = ThriftCodec.pair(self.settings.bits, self.settings.entropy)
        self.statistics = statistic_names(self.weights)
        self.parameters = [name for name in self.weights if name not in self.statistics]
        lanes = min(self.settings.lanes, config.data.clients)
        self.target = self.weights
        self.replicas = [self.weights] * lanes
        pretrained = is_pretrained(config, task, model)
        self.ledgers = [Ledger(checks_models=True, is_pretrained=pretrained) for _ in range(lanes)]

    def ledger_of(self, client: int) -> Ledger:
        return self.ledgers[self.settings.lane(client)]

    def replica_of(self, client: int) -> Tensors:
        return self.replicas[self.settings.lane(client)]

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        if self.ledgers[0].version == 0:  # Flower's `Strategy.start` may have brought other weights
            self.target, self.replicas = self.weights, [self.weights] * len(self.ledgers)
        payloads: dict[int, Payload] = {}
        for lane, (ledger, replica) in enumerate(zip(self.ledgers, self.replicas, strict=True)):
            payloads |= ledger.catch_up(
                [k for k in clients if self.settings.lane(k) == lane], replica
            )
        return payloads

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        def decode(client: int, payload: Payload) -> Tensors:
            """Return the change to the parameters, and the new running statistics."""
            base, version = self.replica_of(client), self.ledger_of(client).version
            key = Draw(self.config.seed, "uplink", round_, version, client).key
            change = self.up.decode(part(payload, "codes"), base, key)
            return change | {name: base[name] + change[name] for name in self.statistics}

        mean, metrics = average_replies(self.acknowledged(replies), decode, self.target)
        if mean:
            owed: Tensors = {}
            # The last lane in line gets the most noise, so the order turns.
            for lane in sorted(range(len(self.replicas)), reverse=round_ % 2 == 0):
                owed = new_error(owed, mean, self._send(lane, mean, owed))
            self.target = mean | {name: self.target[name] + mean[name] for name in self.parameters}
            self.weights = {name: self._halfway(name) for name in self.weights}
        return metrics

    def _send(self, lane: int, mean: Tensors, owed: Tensors) -> Tensors:
        """Return what the lane decodes. `owed` is what this round's lanes have missed so far."""
        ledger, base = self.ledgers[lane], self.replicas[lane]
        change = mean | {name: mean[name] - base[name] for name in self.statistics}
        error = {
            name: self.target[name] - base[name] + owed.get(name, 0) for name in self.parameters
        }
        key = Draw(self.config.seed, "downlink", ledger.version, lane).key
        data, decoded = self.down.encode(change, base, error, key)
        self.replicas[lane] = changed(base, decoded)
        ledger.advance({"codes/model": data}, budget=plain_size(base))
        return decoded

    def _halfway(self, name: str) -> Tensor:
        target = self.target[name]
        if name in self.statistics:
            return target
        return target + sum(replica[name] - target for replica in self.replicas) / (
            2 * len(self.replicas)
        )

    def state_dict(self) -> dict[str, Any]:
        lanes = {"replicas": self.replicas, "ledgers": [asdict(each) for each in self.ledgers]}
        return super().state_dict() | {"target": self.target} | lanes

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.target, self.replicas = state["target"], list(state["replicas"])
        self.ledgers = [Ledger.from_state(each) for each in state["ledgers"]]
