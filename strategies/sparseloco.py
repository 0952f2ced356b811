"""SparseLoCo (Sarfi et al., 2025): workers exchange the largest of their accumulated changes.

    w ← w + lr · (the mean of each value over the workers that sent it)

The server relays each round's messages, and so its model and every worker's follow from the same
bytes. A worker is not sent its own. The link replays the rounds that one has missed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fl_lightning.codecs.payload import Payload, part
from fl_lightning.codecs.sparseloco import without_own
from fl_lightning.models.tensors import Tensors
from fl_lightning.settings.whole_model import SparseLoCoSettings

from .base import Metrics
from .fedavg import FedAvg


class SparseLoCo(FedAvg[SparseLoCoSettings]):
    def __init__(self, *job: Any) -> None:
        super().__init__(*job)
        self._messages: dict[str, list[bytes]] = {}
        self._places: dict[int, int] = {}
        """Where each client's last message lies among those of its round."""

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        payloads = dict(super().downlink(round_, clients))
        for client, payload in payloads.items():
            if "base" in payload and client in self._places:
                # The first difference is that of the round in which the client last replied.
                own = [f"codes/{name}@0" for name in self.format.uplink.names]
                place = self._places[client]
                payloads[client] = payload | {key: without_own(payload[key], place) for key in own}
        return payloads

    def decode(self, client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
        for name in self.format.uplink.names:
            messages = self._messages.setdefault(name, [])
            self._places[client] = len(messages)
            messages.append(part(payload, f"codes/{name}"))
        return super().decode(client, payload)

    def take_step(self, mean: Tensors) -> Metrics:
        """Of `mean`, only the running statistics count. The downlink's codec sets the rest."""
        self.link.downlink.coder = self.format.downlink.with_settings(messages=self._messages)
        self._messages = {}
        return super().take_step(mean)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"places": self._places}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._places = dict(state["places"])
