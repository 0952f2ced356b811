"""A Flower Grid whose messages pass through a `Channel`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from flwr.app import Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fl_lightning.codecs.payload import WireError
from fl_lightning.flower.compression.channel import Channel
from fl_lightning.flower.compression.exchanges import Outgoing, StaleError
from fl_lightning.flower.compression.records import weight_of
from fl_lightning.flower.compression.wrapper import PROBE_SECONDS
from fl_lightning.wire.flower_private import ErrorCode, make_message
from fl_lightning.wire.grids import BaseGrid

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
            questions = self._messages(probes, [probe.content for probe in probes], always=True)
            with suppress(Exception):  # whatever is wrong shows again when the model is sent
                for reply in self._grid.send_and_receive(questions, timeout=PROBE_SECONDS):
                    if reply.has_content():
                        self._channel.read_probe(reply.metadata.src_node_id, reply.content)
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
        return unpacked

    def _unpacked(
        self, replies: Iterable[Message], stale: list[Outgoing] | None
    ) -> Iterator[Message]:
        for reply in replies:
            facts = reply.metadata
            if reply.has_error():
                self._channel.note_failure(facts.src_node_id, reply.error.reason or "")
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
