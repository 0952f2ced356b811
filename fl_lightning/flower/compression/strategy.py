"""A Flower strategy whose messages pass through a `Channel`."""

import logging
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fl_lightning.errors import InputError
from fl_lightning.flower.compression.channel import Channel, Traffic
from fl_lightning.flower.compression.codecs import Codecs
from fl_lightning.flower.compression.mod import LEGACY
from fl_lightning.machine import format_bytes
from fl_lightning.wire.grids import BaseGrid

log = logging.getLogger("flwr")

_RESEND_SECONDS = 3600.0
"""Flower's own default. Another's loop does not tell a strategy its timeout."""


class _CompressingGrid(BaseGrid):
    def __init__(self, grid: Grid, channel: Channel) -> None:
        super().__init__(grid.run)
        self._grid, self._channel = grid, channel

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(self._channel.pack(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return list(self._channel.unpack(self._grid.pull_messages(message_ids), None, None))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = self._grid.send_and_receive(self._channel.pack(messages), timeout=timeout)
        return list(self._channel.unpack(replies, self._grid, timeout))


class CompressedStrategy(Strategy):
    """Compresses and meters a strategy's messages, for nodes that have a `CompressionMod`.

    Args:
        strategy: Any of `flwr.serverapp.strategy`, or your own. It sees whole models, as ever.
        codec: A method's name, or a `Codec` as a class or an instance. The same as the mod's.
        settings: The codec's, such as ``bits=1.0``.
    """

    def __init__(self, strategy: Strategy, codec: Any = "thrift", **settings: Any) -> None:
        if isinstance(strategy, LegacyStrategy):
            raise InputError(LEGACY)
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"CompressedStrategy needs an instance of a Strategy, not {strategy!r}"
            )
        self.strategy, self._channel = strategy, Channel(Codecs.named(codec, settings))
        self._grid: Grid | None = None

    def __getattr__(self, name: str) -> Any:
        """The wrapped strategy's own methods and attributes stay within reach."""
        if name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def traffic(self) -> Traffic:
        """Has `uplink_bytes`, `downlink_bytes`, `uncompressed_bytes` and `saving`, so far."""
        return self._channel.traffic

    def start(self, grid: Grid, *arguments: Any, **named: Any) -> Result:
        """Run the strategy's own loop, and log the traffic."""
        result = self.strategy.start(_CompressingGrid(grid, self._channel), *arguments, **named)
        up, down = map(format_bytes, (self.traffic.uplink_bytes, self.traffic.downlink_bytes))
        log.info(
            "Traffic: %s up, %s down, %.1f× less than uncompressed", up, down, self.traffic.saving
        )
        return result

    # For a loop of the user's own, or another wrapper around this one.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = grid
        return self._channel.pack(self.strategy.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, self._unpacked(replies))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = grid
        messages = self.strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._channel.pack(messages)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, self._unpacked(replies))

    def summary(self) -> None:
        self.strategy.summary()

    def _unpacked(self, replies: Iterable[Message]) -> list[Message]:
        return list(self._channel.unpack(replies, self._grid, _RESEND_SECONDS))
