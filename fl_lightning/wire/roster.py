"""Which Flower node is which client. Node ids are random, so a first query asks each one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fl_lightning.codecs.payload import Payload, WireError, decode_count, encode_count, part
from fl_lightning.errors import RunError
from fl_lightning.wire.messages import from_record, to_record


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
