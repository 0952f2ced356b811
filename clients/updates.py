"""Clients that train the model they receive, and upload the change through a codec."""

from typing import cast

import torch
from torch import nn

from fl_lightning.data.batches import Shard
from fl_lightning.models.tensors import trained_names
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import UpdateSettings
from fl_lightning.wire.codecs import Codec, DeviceCodec, method_codec
from fl_lightning.wire.feedback import encode_keeping_error
from fl_lightning.wire.payload import Payload, Tensors, read_plain, write_plain
from fl_lightning.wire.state import ClientState

from .whole_model import WholeModelClient


class UpdateClient(WholeModelClient):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.trained = trained_names(model)
        self.plain = [name for name in self.tensors if name not in self.trained]

    def respond(self, payload: Payload, round_: int, shard: Shard, state: ClientState) -> Payload:
        return self.train_and_encode(read_plain(payload, self.tensors), round_, shard, state)

    def train_and_encode(
        self,
        received: Tensors,
        round_: int,
        shard: Shard,
        state: ClientState,
        codec: Codec | None = None,
    ) -> Payload:
        """Train from `received`, and encode the update with `codec` or else the method's own."""
        codec = codec or method_codec(self.config)
        reply = self.train(received, round_, shard)
        device = self.device if isinstance(codec, DeviceCodec) else torch.device("cpu")
        generator = shard.draw("uplink", round_).for_torch(device)
        feedback = cast(UpdateSettings, self.config.method).error_feedback
        residuals = dict(state.get("residuals") or {})
        for name in self.trained:
            update = self.tensors[name].detach().to(device) - received[name].to(device)
            if name in residuals:
                update += residuals[name].to(device)
            if feedback:
                # Row-major, as a stored residual is, so that sums over it run in one order.
                data, residuals[name] = encode_keeping_error(codec, update.contiguous(), generator)
            else:
                data = codec.encode(update.contiguous(), generator)
            if not isinstance(data, bytes):
                raise TypeError(f"a codec's encode must return bytes, not {type(data).__name__}")
            reply[f"codes/{name}"] = data
        if feedback:
            state.spill_to_disk("residuals", residuals)
        return reply | write_plain(self.tensors, self.plain)
