"""DAdaQuant (Hönig et al., 2022): more bits as the loss levels off, and for larger clients."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import Payload, decode_number, encode_count, part
from fl_lightning.link.coder import Coder
from fl_lightning.settings.config import Config
from fl_lightning.settings.whole_model import DAdaQuantSettings
from fl_lightning.tasks.spec import TaskSpec
from fl_lightning.wire.messages import Roster

from .base import Metrics, Replies
from .fedavg import FedAvg


def client_bit_widths(sizes: Sequence[int], mean_width: int) -> list[int]:
    """Return max(1, round(p_k^⅔ · √(a / b))), where a = Σ p^⅔ and b = Σ p² / m²."""
    total = sum(sizes)
    shares = [size / total for size in sizes]
    a = sum(p ** (2 / 3) for p in shares)
    b = sum(p**2 for p in shares) / mean_width**2
    return [min(MAX_BITS, max(1, round(p ** (2 / 3) * math.sqrt(a / b)))) for p in shares]


@dataclass
class Schedule:
    """The width m over time."""

    width: int
    held: int = 0
    """Rounds since the width last changed."""
    averages: list[float] = field(default_factory=list)
    """The last φ values of F_t = ψ · F_(t−1) + (1 − ψ) · G_t."""

    def observe(self, loss: float, settings: DAdaQuantSettings) -> None:
        """Take in G_t, and double the width if F_t ≥ F_(t+1−φ)."""
        psi, phi = settings.psi, int(settings.phi)
        average = psi * self.averages[-1] + (1 - psi) * loss if self.averages else loss
        self.averages = [*self.averages, average][-phi:]
        self.held += 1
        if self.held >= phi and average >= self.averages[0]:
            self.width, self.held = min(2 * self.width, settings.max_bits), 0


class DAdaQuant(FedAvg[DAdaQuantSettings]):
    columns = ("scheduled_bits", "received_loss")

    def __init__(self, config: Config, task: TaskSpec, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.schedule = Schedule(self.settings.min_bits)
        self._widths: dict[int, int] = {}
        self._losses: dict[int, float] = {}

    def uplink_of(self, client: int) -> Coder:
        return self.format.uplink.with_settings(bits=self._widths[client])

    def downlink(self, round_: int, clients: Sequence[int]) -> Mapping[int, Payload]:
        everyone = self.participants(round_)  # `clients` may be one that is asked again
        widths = client_bit_widths([self.roster.sizes[k] for k in everyone], self.schedule.width)
        self._widths, models = (
            dict(zip(everyone, widths, strict=True)),
            super().downlink(round_, clients),
        )
        return {k: models[k] | {"bits": encode_count(self._widths[k])} for k in clients}

    def decode(self, client: int, payload: Payload) -> Iterator[tuple[str, Tensor]]:
        self._losses[client] = decode_number(part(payload, "received_loss"))
        return super().decode(client, payload)

    def aggregate(self, round_: int, replies: Replies) -> Metrics:
        self._losses = {}
        metrics = super().aggregate(round_, replies) | {"scheduled_bits": self.schedule.width}
        if sizes := {k: self.roster.sizes[k] for k in self._losses}:
            loss = sum(size * self._losses[k] for k, size in sizes.items()) / sum(sizes.values())
            self.schedule.observe(loss, self.settings)
            metrics["received_loss"] = loss
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedule": asdict(self.schedule)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.schedule = Schedule(**state["schedule"])
