"""Methods whose clients upload a compressed update: w += Σ p_k · decode(Δw_k)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.models.tensors import trained_names
from fl_lightning.settings.config import Config
from fl_lightning.wire.codecs import Codec, Quantizer, method_codec
from fl_lightning.wire.payload import Payload, Tensors, part, read_plain, write_plain
from fl_lightning.wire.roster import Roster

from .averaging import average_replies
from .base import FederatedStrategy, Metrics, Replies


class CompressedUpdates(FederatedStrategy):
    """Parameters pass through the method's codec; running statistics travel as they are."""

    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.trained = trained_names(model)
        self.plain = [name for name in self.weights if name not in self.trained]

    def codec(self, client: int) -> Codec:
        return method_codec(self.config)

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        return dict.fromkeys(clients, write_plain(self.weights))

    def decode(self, client: int, payload: Payload) -> Tensors:
        codec, tensors = self.codec(client), read_plain(payload, self.weights, self.plain)
        for name in self.trained:
            shape = self.weights[name].shape
            tensors[name] = codec.decode(part(payload, f"codes/{name}"), shape).reshape(shape)
        return tensors

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        mean, metrics = average_replies(replies, self.decode, self.weights)
        for name, value in mean.items():
            self.weights[name] = value if name in self.plain else self.weights[name] + value
        return metrics


class QuantizedUpdates(CompressedUpdates):
    """FedPAQ (one width), FedDQ (a width a tensor) and the base of DAdaQuant."""

    columns: Sequence[str] = ("bits", "min_bits", "max_bits")

    def decode(self, client: int, payload: Payload) -> Tensors:
        tensors, codec = super().decode(client, payload), cast(Quantizer, self.codec(client))
        for name in self.trained:
            self._values_at[codec.bits_in(payload[f"codes/{name}"])] += tensors[name].numel()
        return tensors

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        self._values_at: Counter[int] = Counter()
        metrics = super().aggregate(round_, replies)
        if widths := self._values_at:
            mean = sum(bits * count for bits, count in widths.items()) / widths.total()
            metrics |= {"bits": mean, "min_bits": min(widths), "max_bits": max(widths)}
        return metrics
