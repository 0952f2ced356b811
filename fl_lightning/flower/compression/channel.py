"""The server's side: what each node holds, and the messages that bring it up to date.

Each node has a downlink of its own. So any sampling and any model for each node will do, and the
nodes' noise is independent and largely cancels in the aggregate.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Error, Message, MessageType
from flwr.serverapp import Grid

from fl_lightning.errors import InputError
from fl_lightning.flower.compression.codecs import Codecs
from fl_lightning.flower.compression.records import (
    OURS,
    Header,
    Layout,
    answered_key,
    array_records,
    difference,
    weight_of,
    without_header,
)
from fl_lightning.wire.flower_private import ErrorCode, make_message
from fl_lightning.wire.payload import Tensors, WireError
from fl_lightning.wire.statistics import statistic_names
from fl_lightning.wire.thrift import changed

_CARRY_MODELS = (MessageType.TRAIN, MessageType.EVALUATE)


@dataclass
class Traffic:
    """Bytes so far, over all nodes and all types of message."""

    uplink_bytes: int = 0
    downlink_bytes: int = 0
    uncompressed_bytes: int = 0
    """What the same messages weigh without compression, both ways together."""

    @property
    def saving(self) -> float:
        sent = self.uplink_bytes + self.downlink_bytes
        return self.uncompressed_bytes / sent if sent else 1.0


@dataclass(frozen=True)
class _Model:
    """A record as the strategy gave it."""

    data: dict[str, bytes]
    layout: Layout
    tensors: Tensors
    version: int


@dataclass(frozen=True)
class _Copy:
    """What a node has of a model."""

    model: _Model
    replica: Tensors


@dataclass(frozen=True)
class _Request:
    message: Message
    """Uncompressed."""
    header: Header
    copies: dict[str, _Copy]
    """What its node holds once it has answered."""


class Channel:
    def __init__(self, codecs: Codecs) -> None:
        self.traffic, self._codecs = Traffic(), codecs
        self._serials = itertools.count(1)
        self._latest: dict[str, _Model] = {}
        self._held: dict[int, tuple[int, dict[str, _Copy]]] = {}
        self._open: dict[int, dict[int, _Request]] = {}

    def pack(self, messages: Iterable[Message], *, again: bool = False) -> list[Message]:
        messages, before = list(messages), dict(self._latest)
        for message in messages:
            if _carries_a_model(message):  # the node's earlier ones have been given up on
                self._open[message.metadata.dst_node_id] = {}
            self.traffic.uncompressed_bytes += 0 if again else weight_of(message)
        packed = [self._packed(message, before) for message in messages]
        self.traffic.downlink_bytes += sum(map(weight_of, packed))
        return packed

    def unpack(
        self, replies: Iterable[Message], grid: Grid | None, timeout: float | None
    ) -> Iterator[Message]:
        """Yield the replies uncompressed. Through `grid`, a node that restarted is asked again."""
        lost = []
        for reply in replies:
            self.traffic.uplink_bytes += weight_of(reply)
            node = reply.metadata.src_node_id
            header = Header.of(reply.content) if reply.has_content() else None
            if header is None:
                if reply.has_content() and reply.metadata.message_type in self._awaited(node):
                    raise InputError(
                        f"node {node} does not compress: add CompressionMod to its mods"
                    )
            elif (request := self._open.get(node, {}).pop(header.serial, None)) is None:
                reply = _failed(reply, "it answers a request that a later one has replaced")
            elif header.base:
                self._held.pop(node, None)
                if grid is not None:
                    lost.append(request.message)
                    continue
                reply = _failed(reply, "the node has lost its model, and is sent it next time")
            else:
                reply = self._unpacked(reply, request)
            self.traffic.uncompressed_bytes += weight_of(reply)
            yield reply
        if grid is not None and lost:
            replies = grid.send_and_receive(self.pack(lost, again=True), timeout=timeout)
            yield from self.unpack(replies, None, None)

    def _awaited(self, node: int) -> set[str]:
        return {r.message.metadata.message_type for r in self._open.get(node, {}).values()}

    def _packed(self, message: Message, before: dict[str, _Model]) -> Message:
        if not _carries_a_model(message):
            return message
        facts, records = message.metadata, array_records(message.content)
        base, copies = self._held.get(facts.dst_node_id, (0, {}))
        copies, content = dict(copies), without_header(message.content)
        models = {key: self._model(key, record, before) for key, record in records.items()}
        behind = (models[key].version - copies[key].model.version for key in models.keys() & copies)
        header = Header(next(self._serials), base, max([1, *behind]), self._codecs.signature)
        for key, model in models.items():
            copy = copies.pop(key, None)
            if copy and (step := self._step(copy, model, records[key], header, key)):
                content[key], copies[key] = step
            elif model.tensors:
                copies[key] = _Copy(model, model.tensors)
        content[OURS] = header.write()
        self._open[facts.dst_node_id][header.serial] = _Request(message, header, copies)
        return Message(
            content, facts.dst_node_id, facts.message_type, ttl=facts.ttl, group_id=facts.group_id
        )

    def _model(self, key: str, record: ArrayRecord, before: dict[str, _Model]) -> _Model:
        data = {name: array.data for name, array in record.items()}
        if key not in self._latest or self._latest[key].data != data:
            layout, version = Layout.of(record), before[key].version + 1 if key in before else 0
            self._latest[key] = _Model(data, layout, layout.tensors(record) or {}, version)
        return self._latest[key]

    def _step(
        self, copy: _Copy, model: _Model, record: ArrayRecord, header: Header, key: str
    ) -> tuple[ArrayRecord, _Copy] | None:
        """Return the record as a change to a node's copy, or None if it must go whole."""
        layout, last, base = copy.model.layout, copy.model.tensors, copy.replica
        if model.layout != layout:  # which of its arrays are coded stays as the node has it
            model = replace(model, layout=layout, tensors=layout.tensors(record) or {})
        if model.data == copy.model.data:
            return layout.with_code(record, b""), _Copy(model, base)
        if (change := difference(model.tensors or None, last)) is None:
            return None
        statistics = statistic_names(base)
        change |= {name: model.tensors[name] - base[name] for name in statistics}
        error = {name: last[name] - base[name] for name in base.keys() - statistics}
        codec = self._codecs.down(header.versions)
        code, sent = codec.encode(change, base, error, header.key("down", key))
        return layout.with_code(record, code), _Copy(model, changed(base, sent))

    def _unpacked(self, reply: Message, request: _Request) -> Message:
        """A node's change is added to the strategy's own model, which its replica only nears."""
        content, records = without_header(reply.content), array_records(reply.content)
        requested = [key for key in array_records(request.message.content) if key in request.copies]
        for key, record in records.items():
            if OURS in record:
                copy = request.copies[str(answered_key(key, list(records), requested))]
                try:
                    code, base = record[OURS].data, copy.replica
                    change = self._codecs.up.decode(code, base, request.header.key("up", key))
                except WireError as error:
                    return _failed(reply, f"its reply is damaged: {error}")
                start = copy.model.tensors | {name: base[name] for name in statistic_names(base)}
                content[key] = copy.model.layout.restored(record, changed(start, change))
        self._held[reply.metadata.src_node_id] = request.header.serial, request.copies
        return make_message(reply.metadata, content)


def _carries_a_model(message: Message) -> bool:
    category = message.metadata.message_type.partition(".")[0]
    return category in _CARRY_MODELS and bool(array_records(message.content))


def _failed(reply: Message, reason: str) -> Message:
    return make_message(reply.metadata, error=Error(ErrorCode.MOD_FAILED_PRECONDITION, reason))
