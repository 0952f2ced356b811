"""The base class of a user's own client, which never has to know where the model trains."""

import torch
from torch import nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.data.batches import Shard
from fl_lightning.models.devices import CPU
from fl_lightning.models.tensors import Tensors, assign, copy_of
from fl_lightning.settings.config import Config
from fl_lightning.settings.method_settings import MethodSettings

from .base import Client
from .whole_model import LocalTraining


class CustomClient(Client[MethodSettings]):
    """The client half of a `Method`. Define `respond`, and call `train` from it.

    `tensors` holds the model's parameters and buffers by name, less the frozen and local ones.
    They are on the CPU, like the tensors of `read_plain` and of a client's state, even if a GPU
    does the training.

    Example:
        class Client(fl_lightning.Client):
            def respond(self, payload, round_, shard, state):
                reply = self.train(read_plain(payload, self.tensors), round_, shard)
                return reply | write_plain(self.tensors)
    """

    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, CPU)
        self._training = LocalTraining(config, model, device)
        live = self._training.tensors
        self.tensors = live if device == CPU else copy_of(live)

    def train(self, weights: Tensors, round_: int, shard: Shard) -> Payload:
        """Train `tensors`, starting from `weights`. Return the count and loss that open a reply."""
        self._training.memory = self.memory
        if self.tensors is self._training.tensors:
            return self._training.train(weights, round_, shard)
        reply = self._training.train({**self.tensors, **weights}, round_, shard)
        assign(self.tensors, self._training.tensors)
        return reply
