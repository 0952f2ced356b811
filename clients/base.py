"""What every client is: a function from a payload to a payload."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from fl_lightning.codecs.payload import Payload, read_plain
from fl_lightning.data.batches import Shard
from fl_lightning.errors import DIVERGED
from fl_lightning.link.store import Store
from fl_lightning.models.personal import FIRST_VALUES, LOCAL, shared_and_local
from fl_lightning.models.tensors import all_finite
from fl_lightning.settings.config import Config
from fl_lightning.settings.method_settings import MethodSettings

S = TypeVar("S", bound=MethodSettings)


class Client(ABC, Generic[S]):
    """Answers the messages of any number of clients, one at a time.

    A worker has one instance and one model for all its clients, so whatever belongs to one client
    lives in its `Store`. `model` is scratch space: it starts as the job's first model, and
    others overwrite it between messages.
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        self.config, self.model, self.device = config, model, device
        self.settings = cast(S, config.method)
        self.memory = Store()
        """The store of the client that is being answered."""

    def serve(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        """Call `respond`. Training keeps a client's optimizer in its store, whatever the method."""
        self.memory = state
        if self.config.model.local and self.config.model.weights:
            payload = self._take_first_values(payload)
        return self.respond(payload, round_, shard, state)

    def _take_first_values(self, payload: Payload) -> Payload:
        """Keep the local tensors that a new client is sent, and return the rest of the payload."""
        rest = {name: data for name, data in payload.items() if not name.startswith(FIRST_VALUES)}
        if len(rest) < len(payload) and self.memory.held(LOCAL) is None:
            first = {n.removeprefix(FIRST_VALUES): payload[n] for n in payload if n not in rest}
            _, local = shared_and_local(self.model, self.config.model)
            self.memory.put(LOCAL, read_plain(first, local))
        return rest

    def preview(
        self, payload: Payload, round_: int, shard: Shard, state: Store
    ) -> Mapping[str, Tensor] | None:
        """Return the model that a strategy's `preview` leads to, if this client can tell."""
        return None

    @abstractmethod
    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        """Return the reply of the client that owns `shard` and `state`."""


def require_finite(tensors: Iterable[Tensor]) -> None:
    """Stop before a quantizer can turn NaN into codes that look valid."""
    if not all_finite(tensors):
        raise FloatingPointError(DIVERGED)
