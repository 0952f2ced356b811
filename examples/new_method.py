"""A whole method: FedAvg with momentum on the server.

fl-lightning run digits method.name=examples/new_method.py:fedavgm method.momentum=0.5
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import Field
from torch import Tensor

import fl_lightning
from fl_lightning import average_replies, read_plain, write_plain

Payload = dict[str, bytes]


class Settings(fl_lightning.MethodSettings):
    momentum: float = Field(0.6, ge=0, lt=1)


class Server(fl_lightning.Strategy):
    def __init__(self, *job: Any) -> None:
        super().__init__(*job)
        self.velocity: dict[str, Tensor] = {}

    def downlink(self, round_: int, clients: Sequence[int]) -> dict[int, Payload]:
        return dict.fromkeys(clients, write_plain(self.weights))

    def aggregate(self, round_: int, replies: Iterable[tuple[int, Payload]]) -> dict[str, float]:
        mean, metrics = average_replies(
            replies, lambda client, payload: read_plain(payload, self.weights), self.weights
        )
        for name, value in mean.items():
            if name.endswith(("weight", "bias")):  # running statistics are only averaged
                value = value + self.config.method.momentum * self.velocity.get(name, 0)
                self.velocity[name] = value - self.weights[name]
            self.weights[name] = value
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"velocity": self.velocity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.velocity = dict(state["velocity"])


class Client(fl_lightning.Client):
    def respond(self, payload: Payload, round_: int, shard: Any, state: Any) -> Payload:
        reply = self.train(read_plain(payload, self.tensors), round_, shard)
        return reply | write_plain(self.tensors)


fedavgm = fl_lightning.Method(Server, Client, Settings)
