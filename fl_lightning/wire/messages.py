"""Payloads inside Flower messages, the Grids that carry them, and which node is which client.

The round travels as the message's group id. Node ids are random, so a first query asks each node
for its client. No torch here.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fl_lightning.codecs.payload import Payload, WireError, decode_count, encode_count, part
from fl_lightning.errors import RunError
from fl_lightning.wire.flower_private import (
    FIRST_NODE_ID,
    Run,
    entries_of,
    filled,
    raw_array,
    readdressed,
    reply_to,
)

RECORD = "payload"
_TIME = "coding"


def to_record(payload: Payload, coding_seconds: float = 0) -> RecordDict:
    """The time is a measurement of ours, which no method sees, and so is not counted."""
    for name, data in payload.items():
        if not (isinstance(name, str) and isinstance(data, bytes)):
            raise TypeError(f"a payload maps text to bytes, not {name!r} to {type(data).__name__}")
    arrays = {name: raw_array(data) for name, data in payload.items()}
    records: dict[str, Any] = {RECORD: filled(ArrayRecord, arrays)}
    if coding_seconds:
        records[_TIME] = filled(MetricRecord, {"seconds": coding_seconds})
    return filled(RecordDict, records)


def from_record(content: RecordDict) -> Payload:
    records = entries_of(content)
    # Anything else would cross the wire uncounted.
    if records.keys() - {_TIME} != {RECORD} or not isinstance(records[RECORD], ArrayRecord):
        raise WireError(f"a message must hold one payload, not the records {list(content)}")
    return {name: array.data for name, array in entries_of(records[RECORD]).items()}


def requests(payloads: Mapping[int, Payload], round_: int) -> list[Message]:
    """Return a message for each node id. Those with one payload share one record."""
    distinct = {id(payload): payload for payload in payloads.values()}
    records = {key: to_record(payload) for key, payload in distinct.items()}
    first = Message(to_record({}), FIRST_NODE_ID, MessageType.TRAIN, group_id=str(round_))
    return [readdressed(first, node, records[id(payload)]) for node, payload in payloads.items()]


def reply(payload: Payload, to: Message, coding_seconds: float = 0) -> Message:
    return reply_to(to, to_record(payload, coding_seconds))


def coding_seconds_of(content: RecordDict) -> float:
    records = entries_of(content)
    return float(entries_of(records[_TIME])["seconds"]) if _TIME in records else 0.0


def round_of(message: Message) -> int:
    return int(message.metadata.group_id)


@contextmanager
def reading(client: int) -> Iterator[None]:
    """Name the client in whatever turns out to be wrong with its reply."""
    try:
        yield
    except WireError as error:
        raise RunError(f"client {client} sent a bad reply: {error}") from error


def introduction(client: int, examples: int) -> Payload:
    """Return a node's answer to the query."""
    return {"client": encode_count(client), "examples": encode_count(examples)}


def read_introduction(answer: Message) -> tuple[int, int]:
    payload = from_record(answer.content)
    return decode_count(part(payload, "client")), decode_count(part(payload, "examples"))


@dataclass(frozen=True)
class Roster:
    """The node id and the number of examples of each client, by client number."""

    node_ids: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def query(cls, grid: Grid) -> Self:
        queries = [Message(to_record({}), node, MessageType.QUERY) for node in grid.get_node_ids()]
        answers = []
        for message in grid.send_and_receive(queries):
            node = message.metadata.src_node_id
            if message.has_error():
                raise RunError(f"node {node} could not start: {message.error.reason}")
            client, size = read_introduction(message)
            answers.append((client, node, size))
        clients, node_ids, sizes = zip(*sorted(answers), strict=True)
        if clients != tuple(range(len(queries))):
            raise RunError(f"expected clients 0 to {len(queries) - 1}, but met {clients}")
        return cls(node_ids, sizes)

    @cached_property
    def client_at(self) -> dict[int, int]:
        """The client number of each node id."""
        return {node: client for client, node in enumerate(self.node_ids)}

    def sender(self, message: Message) -> int:
        return self.client_at[message.metadata.src_node_id]

    def opened(self, reply: Message) -> tuple[int, Payload]:
        """Return a reply's client and payload, or raise the client's error."""
        client = self.sender(reply)
        if reply.has_error():
            raise RunError(f"client {client} failed: {reply.error.reason}")
        with reading(client):
            return client, from_record(reply.content)


class BaseGrid(Grid):
    def __init__(self, run: Run, node_ids: Iterable[int] = ()) -> None:
        self._run, self._node_ids = run, list(node_ids)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> Iterable[int]:
        return list(self._node_ids)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
