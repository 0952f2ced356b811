"""What the wrappers of both of Flower's strategy APIs share."""

import logging
from typing import Any

from fl_lightning.flower.compression.channel import Channel
from fl_lightning.link.meter import Traffic
from fl_lightning.units import format_bytes

log = logging.getLogger("flwr")

PROBE_SECONDS = 120.0
"""How long a new node may take to name its first model. After that it is sent the model."""
RESEND_SECONDS = 3600.0
"""Flower's own default. Another's loop does not tell a strategy its timeout."""


class Wrapper:
    strategy: Any
    _channel: Channel

    def __getattr__(self, name: str) -> Any:
        """The wrapped strategy's own methods and attributes stay within reach."""
        if name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def traffic(self) -> Traffic:
        """The figures so far, over all nodes and all types of message.

        They are `uplink_bytes`, `downlink_bytes`, `uncompressed_bytes`, `saving`, `coding_seconds`
        and `break_even_mbps`.
        """
        return self._channel.traffic

    def log_traffic(self) -> None:
        traffic = self.traffic
        log.info(
            "Traffic: %s up, %s down, %.1f× less than uncompressed. Coding took %.1f s, which pays "
            "on links below %s Mbit/s",
            format_bytes(traffic.uplink_bytes),
            format_bytes(traffic.downlink_bytes),
            traffic.saving,
            traffic.coding_seconds,
            f"{traffic.break_even_mbps:,.1f}",
        )
