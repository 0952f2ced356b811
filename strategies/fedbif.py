"""FedBiF: send m-bit codes down, and average the bits that clients trained.

w = frozen + α · Σ_i 2^i · Σ_k p_k · bit_(k,i), over the round's active positions i.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.models.tensors import layer_weights, share_equal
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import FedBiFSettings
from fl_lightning.wire.bitplanes import CodedTensor, active_positions
from fl_lightning.wire.packing import unpack
from fl_lightning.wire.payload import Payload, Tensors, part, read_plain, write_plain
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.traffic import Traffic
from strategies.averaging import average_replies
from strategies.base import FederatedStrategy, Metrics, Replies


class FedBiF(FederatedStrategy):
    columns = ("sparsity",)

    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.settings = cast(FedBiFSettings, config.method)
        self.quantized = layer_weights(model, last=self.settings.quantize == "all")
        self.plain = [name for name in self.weights if name not in self.quantized]
        self.sent: dict[str, CodedTensor] = {}
        self.initial_sparsity = self.sparsity(self.weights, round_=0)

    def quantize(self, weights: Tensors, round_: int) -> dict[str, CodedTensor]:
        """Return the codes of a model as they go down in a round, the same for all."""
        generator = Draw(self.config.seed, "downlink", round_).for_torch()
        return {
            name: CodedTensor.quantize(weights[name], self.settings.bits, generator)
            for name in self.quantized
        }

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        self.sent = self.quantize(self.weights, round_)
        payload = write_plain(self.weights, self.plain)
        for name, coded in self.sent.items():
            payload |= coded.write(name)
        return dict.fromkeys(clients, payload)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        active = active_positions(round_, self.settings.bits, self.settings.active_bits)
        mean, metrics = average_replies(replies, self._decode, self.weights)
        for name, value in mean.items():
            if coded := self.sent.get(name):
                value = coded.frozen(active).add_(value, alpha=coded.step * 2**active.start)
            self.weights[name] = value
        return metrics | {"sparsity": self.sparsity(self.weights, round_)}

    def sparsity(self, weights: Tensors, round_: int) -> float:
        """Return the share of codes that mean exactly zero, as the next round would send them."""
        codes = [coded.codes for coded in self.quantize(weights, round_ + 1).values()]
        return share_equal(codes, 2 ** (self.settings.bits - 1))

    def summarise(self, traffic: Traffic) -> dict[str, Any]:
        return super().summarise(traffic) | {"initial_sparsity": self.initial_sparsity}

    def _decode(self, client: int, payload: Payload) -> Tensors:
        """Return the plain tensors, and each weight's active bits as one small number."""
        tensors = read_plain(payload, self.weights, self.plain)
        for name in self.quantized:
            like = self.weights[name]
            bits = unpack(part(payload, f"codes/{name}"), like.numel(), self.settings.active_bits)
            tensors[name] = bits.view(like.shape)
        return tensors
