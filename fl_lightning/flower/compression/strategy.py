"""The server's line of the two that compress an app, and the Grid that its strategy sees."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideAdaptiveClipping,
    DifferentialPrivacyServerSideFixedClipping,
    Result,
    Strategy,
)

from fl_lightning.codecs.payload import WireError
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.channel import (
    PROBE_SECONDS,
    RESEND_SECONDS,
    Channel,
    Outgoing,
    StaleError,
    Wrapper,
)
from fl_lightning.flower.compression.legacy import CompressedLegacyStrategy
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import asks_to_train, weight_of
from fl_lightning.flower.compression.secure import open_channel
from fl_lightning.wire.flower_private import ErrorCode, make_message
from fl_lightning.wire.messages import BaseGrid

_CARRY_MODELS = (MessageType.TRAIN, MessageType.EVALUATE)


class CompressingGrid(BaseGrid):
    def __init__(self, grid: Grid, channel: Channel) -> None:
        super().__init__(grid.run)
        self._grid, self._channel = grid, channel

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        kinds = (message.metadata.message_type for message in messages)
        if self._channel.is_secure and any(map(asks_to_train, kinds)):
            raise InputError("secure=True: a late reply can join no sum, so use send_and_receive")
        return self._grid.push_messages(self.packed(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return list(self._unpacked(self._grid.pull_messages(message_ids), stale=None))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies = self._grid.send_and_receive(self.packed(messages), timeout=timeout)
        return self.unpacked(replies, timeout)

    def packed(self, messages: Iterable[Message]) -> list[Message]:
        messages, batch = list(messages), {}
        for index, message in enumerate(messages):
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            if kind.partition(".")[0] in _CARRY_MODELS:
                # A strategy may go on to change the records that it has sent.
                content = RecordDict({key: _shallow(r) for key, r in message.content.items()})
                batch[index] = Outgoing(node, kind, content, message)
            else:
                self._channel.count("downlink", node, message.content)
                self._channel.traffic.uncompressed_bytes += weight_of(message.content)
        if probes := self._channel.probes(list(batch.values())):
            with suppress(Exception):  # whatever is wrong shows again when the model is sent
                for sender, answer in self._ask(probes, PROBE_SECONDS):
                    self._channel.read_probe(sender, answer)
        outgoing = list(batch.values())
        packed = dict(
            zip(batch, self._messages(outgoing, self._channel.pack(outgoing)), strict=True)
        )
        return [packed.get(index, message) for index, message in enumerate(messages)]

    def unpacked(self, replies: Iterable[Message], timeout: float | None) -> list[Message]:
        """Return the replies uncompressed. A node that has restarted is asked again."""
        stale: list[Outgoing] = []
        unpacked = list(self._unpacked(replies, stale))
        if stale:
            messages = self._messages(stale, self._channel.pack(stale, is_repeat=True))
            replies = self._grid.send_and_receive(messages, timeout=timeout)
            unpacked += self._unpacked(replies, stale=None)
        if summed := self._channel.conclude(lambda batch: self._ask(batch, timeout)):
            unpacked.append(Message(summed[1], reply_to=summed[0].carrier))
        return unpacked

    def _ask(
        self, batch: Sequence[Outgoing], timeout: float | None
    ) -> Iterator[tuple[int, RecordDict]]:
        questions = self._messages(batch, [each.content for each in batch], always=True)
        for reply in self._grid.send_and_receive(questions, timeout=timeout):
            if reply.has_content():
                yield reply.metadata.src_node_id, reply.content

    def _unpacked(
        self, replies: Iterable[Message], stale: list[Outgoing] | None
    ) -> Iterator[Message]:
        for reply in replies:
            facts = reply.metadata
            if reply.has_error():
                self._channel.require_compatible(reply.error.reason or "")
                yield reply
                continue
            try:
                content = self._channel.unpack(facts.src_node_id, facts.message_type, reply.content)
            except (StaleError, WireError) as error:
                if isinstance(error, StaleError) and stale is not None:
                    stale.append(error.outgoing)
                else:
                    yield make_message(
                        facts, error=Error(ErrorCode.MOD_FAILED_PRECONDITION, str(error))
                    )
            else:
                if content is not None:
                    yield make_message(facts, content)

    @staticmethod
    def _messages(
        batch: Sequence[Outgoing], contents: Sequence[RecordDict], *, always: bool = False
    ) -> list[Message]:
        """Return new messages or, unless `always`, the strategy's own where nothing was coded."""
        messages = []
        for outgoing, content in zip(batch, contents, strict=True):
            message, facts = outgoing.carrier, outgoing.carrier.metadata
            if always or content is not outgoing.content:
                message = Message(
                    content,
                    facts.dst_node_id,
                    facts.message_type,
                    ttl=facts.ttl,
                    group_id=facts.group_id,
                )
            messages.append(message)
        return messages


def _shallow(record: Any) -> Any:
    return type(record)(dict(record))


class CompressedStrategy(Wrapper, Strategy):
    """Compresses and meters a strategy's messages, for nodes that have a `CompressionMod`.

    Args:
        strategy: Any of `flwr.serverapp.strategy` or `flwr.server.strategy`, or your own. It sees
            whole models, as ever. The result is a strategy of the same API.
        codec: A codec's name, ``file.py:object``, or a `Codec` or `ModelCodec` as a class or an
            instance. The same as the mod's.
        exact: Names of arrays that travel as they are, in which ``*`` stands for any text. The same
            as the mod's.
        secure: Secure aggregation. The strategy is given one reply to `train`: the nodes' weighted
            mean. The same as the mod's.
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
        secure: bool = False,
        **settings: Any,
    ) -> Any:
        if isinstance(strategy, LegacyStrategy):
            options = Options.parse(codec, settings, exact, secure)
            return CompressedLegacyStrategy(strategy, open_channel(options, strategy))
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Any,
        codec: Any = "thrift",
        *,
        exact: Iterable[str] = (),
        secure: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"CompressedStrategy needs an instance of a Strategy, not {strategy!r}"
            )
        self.strategy: Strategy = strategy
        self._channel = open_channel(Options.parse(codec, settings, exact, secure), strategy)

    def start(self, grid: Grid, *arguments: Any, **named: Any) -> Result:
        """Run the strategy's own loop, and log the traffic."""
        result = self.strategy.start(CompressingGrid(grid, self._channel), *arguments, **named)
        self.log_traffic()
        return result

    # For a loop of the user's own, or another wrapper around this one.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        _refuse_outer_clipping()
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


def _refuse_outer_clipping() -> None:
    """Such a wrapper reads the replies before this one has decoded them. Only its call shows it."""
    clippers = (
        DifferentialPrivacyServerSideFixedClipping,
        DifferentialPrivacyServerSideAdaptiveClipping,
    )
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(outer := frame.f_locals.get("self"), clippers):
            raise InputError(
                f"{type(outer).__name__} cannot clip coded replies, so compress outermost: "
                f"CompressedStrategy({type(outer).__name__}(strategy, ...))"
            )
