"""The client of every split method: it holds the model's front, and never sees the back.

A round opens with the averaged front. Each reply is a batch's activations, and each further message
their gradient. The reply to the last gradient is the trained front.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.payload import Payload, decode_count, encode_plain
from fl_lightning.codecs.quantizers import at_width
from fl_lightning.data.batches import Batches, Shard
from fl_lightning.data.items import arguments_of, labels_of
from fl_lightning.errors import DIVERGED
from fl_lightning.link.meter import coding
from fl_lightning.link.store import Store
from fl_lightning.models.custom import in_training
from fl_lightning.models.lightning_setup import fabric_on
from fl_lightning.models.optimizer import build_optimizer, clip_gradients
from fl_lightning.models.split import halves, narrowed, width_last
from fl_lightning.models.tensors import Tensors, assign, tensors_of, trained_names
from fl_lightning.models.transfers import to_device, to_host
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.split import SplitSettings
from fl_lightning.settings.train import TrainSettings
from fl_lightning.tasks.base import build_task
from fl_lightning.wire.links import Links
from fl_lightning.wire.split import CutFormat, Fronts, SentBatch, select

from .base import Client, require_finite


class Front(LightningModule):
    """Driven by Fabric, since a Trainer cannot pause between forward and backward."""

    def __init__(self, layers: nn.Module, settings: TrainSettings) -> None:
        super().__init__()
        self.layers, self.optimizer = layers, build_optimizer(layers.parameters(), settings)

    def forward(self, inputs: Tensor) -> Tensor:
        return cast(Tensor, self.layers(inputs))


@dataclass
class _Live:
    """What is built from a client's state. `tensors` and the momentum are that state's own."""

    front: Front
    tensors: Tensors
    batches: Batches | None = None
    sent: Tensor | None = None
    """The values whose gradient is awaited, with their graph."""


class SplitClient(Client[SplitSettings]):
    def __init__(self, config: Config, model: nn.Module, device: torch.device) -> None:
        super().__init__(config, model, device)
        self.group_of = Links(config).group_of
        self.fabric = fabric_on(device, config.train.precision)
        self.codec = at_width(self.settings.activation_bits, self.settings.entropy)
        self._cut: CutFormat | None = None
        front, _ = halves(model)
        front_codec = at_width(self.settings.front_width(), self.settings.entropy)
        self.fronts = Fronts(front_codec, trained_names(front))

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        opens_round = "gradients" not in payload
        if not opens_round and state.get("step") is None:  # restarted in the middle of a round
            return {"stale": b""}
        live: _Live = state.live or self._revive(shard, state)
        if opens_round or live.batches is None:
            live.batches = self.batches_of(shard, round_)

        if opens_round:
            received = self.fronts.read(payload, live.tensors)
            assign(live.tensors, received)
            if self.fronts.coded:
                state.keep("received", received)
            step = 0
        else:
            self._backward(payload["gradients"], live, round_, shard, state.get("step"))
            step = state.get("step") + 1
        state.keep("step", step)

        if step == len(live.batches):
            if since := state.get("received"):
                state.keep("received", None)
            front = dict(zip(live.tensors, to_host([*live.tensors.values()]), strict=True))
            return self.front_reply(front, since, shard, round_)
        labels, size, selected = self._forward(live, round_, shard, step)
        live.sent = selected[0]
        batch = SentBatch(*(tensor.numpy() for tensor in to_host([labels, *selected])))
        return self.batch_reply(
            batch, size, payload, shard, shard.draw("activations", round_, step)
        )

    def batches_of(self, shard: Shard, round_: int) -> Batches:
        count = self.settings.examples(self.group_of[shard.client], len(shard))
        return Batches(shard, round_, count)

    def front_of(self, client: int) -> nn.Module:
        front, _ = halves(self.model)
        return in_training(narrowed(front, self.settings.width(self.group_of[client])))

    def selected(self, activations: Tensor, client: int) -> list[Tensor]:
        """Return the values that a client's group sends, still in the graph, and any positions."""
        kept = self.settings.kept(self.group_of[client], activations.shape[1:].numel())
        return select(width_last(activations.float()), kept)

    @coding()
    def batch_reply(
        self, batch: SentBatch, size: int, request: Payload, shard: Shard, draw: Draw
    ) -> Payload:
        if not np.isfinite(batch.values).all():  # top-k takes NaN for the largest
            raise FloatingPointError(DIVERGED)
        self._cut = self._cut or CutFormat(build_task(shard.task), self.codec)
        reply = self._cut.write_batch(batch, size, draw)
        if "counts" in request:
            counts = shard.examples.labels.bincount(minlength=decode_count(request["counts"]))
            reply["counts"] = encode_plain(counts)
        return reply

    def front_reply(
        self, front: Tensors, since: Tensors | None, shard: Shard, round_: int
    ) -> Payload:
        """The trained `front` is on the host. `since` is the received one, if that was coded."""
        require_finite(front.values())
        return self.fronts.write(front, shard.draw("uplink", round_).for_torch(), since)

    def _forward(
        self, live: _Live, round_: int, shard: Shard, step: int
    ) -> tuple[Tensor, int, list[Tensor]]:
        """Return a step's labels, the size of an example's activations, and what is `selected`."""
        batch = cast(Batches, live.batches)[step]
        task, named = build_task(shard.task), shard.task.label_key
        (inputs,), _ = arguments_of(live.front.layers, batch, named)
        labels = task.targets(labels_of(batch, named))
        with shard.draw("dropout", round_, step).as_default(self.device), self.fabric.autocast():
            activations = live.front(inputs)
        return labels, activations.shape[1:].numel(), self.selected(activations, shard.client)

    def _backward(self, data: bytes, live: _Live, round_: int, shard: Shard, step: int) -> None:
        sent, live.sent = live.sent, None
        if sent is None:
            # The graph was lost between two messages. The statistics have seen this batch already.
            statistics = [(buffer, buffer.clone()) for buffer in live.front.buffers()]
            _, _, (sent, *_) = self._forward(live, round_, shard, step)
            for buffer, before in statistics:
                buffer.data.copy_(before)
        with coding():
            (gradients,) = to_device([self.codec.decode(data, sent.shape, TORCH)], self.device)
        if sent.requires_grad:  # or the whole front is frozen
            self.fabric.backward(sent, gradients)
        clip_gradients(live.front.parameters(), self.config.train)
        settings, steps = self.config.train, len(cast(Batches, live.batches))
        live.front.optimizer.step(settings.lr * settings.lr_factor(round_, step, steps))

    def _revive(self, shard: Shard, state: Store) -> _Live:
        layers = self.front_of(shard.client)
        module = Front(layers, self.config.train)
        tensors, momentum = tensors_of(layers), module.optimizer.state()
        for slot, own in {"front": tensors, "momentum": momentum}.items():
            assign(own, state.get(slot) or {})
            state.keep(slot, own)
        state.live = _Live(module, tensors)
        return state.live
