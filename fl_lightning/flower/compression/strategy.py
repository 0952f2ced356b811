"""The server's line of the two that compress an app."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fl_lightning.errors import InputError
from fl_lightning.flower.compression.channel import Channel
from fl_lightning.flower.compression.grid import CompressingGrid
from fl_lightning.flower.compression.legacy_strategy import CompressedLegacyStrategy
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.wrapper import RESEND_SECONDS, Wrapper


class CompressedStrategy(Wrapper, Strategy):
    """Compresses and meters a strategy's messages, for nodes that have a `CompressionMod`.

    Args:
        strategy: Any of `flwr.serverapp.strategy` or `flwr.server.strategy`, or your own. It sees
            whole models, as ever. The result is a strategy of the same API.
        codec: A codec's name, ``file.py:object``, or a `Codec` or `ModelCodec` as a class or an
            instance. The same as the mod's.
        exact: Names of arrays that travel as they are, in which ``*`` stands for any text. The same
            as the mod's.
        settings: The codec's, such as ``bits=1.0``, and the uplink's ``feedback``.

    Example:
        strategy = fl_lightning.CompressedStrategy(FedAvg())
        result = strategy.start(grid, arrays, num_rounds=10)
        print(strategy.traffic.saving)
    """

    def __new__(
        cls,
        strategy: Any = None,
        codec: Any = "thrift",
        *_: Any,
        exact: Iterable[str] = (),
        **settings: Any,
    ) -> Any:
        if isinstance(strategy, LegacyStrategy):
            return CompressedLegacyStrategy(strategy, Options.parse(codec, settings, exact))
        return super().__new__(cls)

    def __init__(
        self, strategy: Any, codec: Any = "thrift", *, exact: Iterable[str] = (), **settings: Any
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"CompressedStrategy needs an instance of a Strategy, not {strategy!r}"
            )
        self.strategy: Strategy = strategy
        takes_mean = type(strategy).aggregate_train is FedAvg.aggregate_train
        self._channel = Channel(Options.parse(codec, settings, exact), takes_mean=takes_mean)

    def start(self, grid: Grid, *arguments: Any, **named: Any) -> Result:
        """Run the strategy's own loop, and log the traffic."""
        result = self.strategy.start(CompressingGrid(grid, self._channel), *arguments, **named)
        self.log_traffic()
        return result

    # For a loop of the user's own, or another wrapper around this one.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = CompressingGrid(grid, self._channel)
        return self._grid.packed(self.strategy.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(
            server_round, self._grid.unpacked(replies, RESEND_SECONDS)
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._grid = CompressingGrid(grid, self._channel)
        return self._grid.packed(
            self.strategy.configure_evaluate(server_round, arrays, config, grid)
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = self._grid.unpacked(replies, RESEND_SECONDS)
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()
