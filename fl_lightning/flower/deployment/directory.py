"""Which of a Flower runtime's nodes is which client, as nodes come, go and change their ids."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fl_lightning.errors import InputError
from fl_lightning.flower.deployment.job_description import JobDescription
from fl_lightning.wire.flower_private import ErrorCode
from fl_lightning.wire.messages import read_introduction, to_record

log = logging.getLogger(__name__)

_PATIENT_SECONDS = 30
MOST_SENDS = 3
"""How often one message is tried, if Flower does not take it or its client's process dies."""


def polling(limit: float) -> Iterator[float]:
    """Yield the time that has passed, ever less often, and for the last time at the limit."""
    began = time.monotonic()
    while True:
        yield (passed := time.monotonic() - began)
        if passed >= limit:
            return
        time.sleep(min(0.02 + passed / 20, 1.0))


def push(grid: Grid, messages: list[Message]) -> list[str | None]:
    """Send the messages, and return the id of each, or None for one that Flower did not take.

    Flower's Grids leave such a message's id out, or give an empty one in its place.
    """
    ids = list(grid.push_messages(messages)) if messages else []
    if len(ids) == len(messages):
        return [key or None for key in ids]
    if not ids and len(messages) > 1:  # they may be too large only when sent together
        return [key for message in messages for key in push(grid, [message])]
    taken = set(filter(None, ids))
    return [m.metadata.message_id if m.metadata.message_id in taken else None for m in messages]


class Directory:
    def __init__(self, grid: Grid, job_description: JobDescription) -> None:
        self._grid, self._briefing = grid, job_description.write()
        self.node_of: dict[int, int] = {}
        self.sizes: dict[int, int] = {}
        self._online: set[int] = set()
        self._asked: set[int] = set()
        self._queries: dict[str, int] = {}
        self._unsent: Counter[int] = Counter()
        self._has_begun = False

    def gather(self, clients: int, limit: float) -> None:
        """Wait until every client has introduced itself."""
        told = None
        for passed in polling(limit):
            self.refresh()
            missing = [client for client in range(clients) if client not in self.node_of]
            if not missing:
                self._has_begun = True
                return
            if passed > _PATIENT_SECONDS and told != (told := missing):
                log.warning("waiting for the nodes with partition-id %s", _some(missing))
        raise InputError(
            f"data.clients = {clients}, but in {limit:g} s no node with partition-id "
            f"{_some(missing)} has answered"
        )

    def refresh(self) -> None:
        """Brief the nodes that are new, and take in the answers that have come."""
        self._online = set(self._grid.get_node_ids())
        # One that was away before it was admitted may come back mended, under the same id.
        self._asked &= self._online | {*self.node_of.values()}
        self._brief(sorted(self._online - self._asked))
        for answer in self._grid.pull_messages(list(self._queries)) if self._queries else ():
            node = self._queries.pop(answer.metadata.reply_to_message_id)
            if not answer.has_error():
                self._admit(node, *read_introduction(answer))
            elif answer.error.code == ErrorCode.NODE_UNAVAILABLE:
                self._asked.discard(node)
            else:
                self._refuse(f"node {node} cannot take part: {answer.error.reason}")

    def reachable(self, client: int) -> int | None:
        """Return a client's node, if that is online and knows the job."""
        return self.node_of[client] if self.node_of.get(client) in self._online else None

    @property
    def expects_newcomers(self) -> bool:
        return bool(self._online & {*self._queries.values()} or self._online - self._asked)

    def brief_again(self, client: int) -> None:
        self._asked.discard(self.node_of.pop(client, -1))

    def _brief(self, nodes: list[int]) -> None:
        """Send the opening query. One that is not taken is tried again at the next refresh."""
        queries = [Message(to_record(self._briefing), node, MessageType.QUERY) for node in nodes]
        for node, key in zip(nodes, push(self._grid, queries), strict=True):
            if key:
                self._queries[key] = node
            else:
                self._unsent[node] += 1
                if self._unsent[node] < MOST_SENDS:
                    continue
                self._refuse(f"Flower's runtime takes no message for node {node}")
            self._asked.add(node)
            del self._unsent[node]

    def _admit(self, node: int, client: int, size: int) -> None:
        if not self._has_begun and self.reachable(client) not in (None, node):
            self._refuse(f"two nodes have partition-id {client}")
        elif self._has_begun and size != self.sizes[client]:
            self._refuse(f"client {client} is back with {size} examples, not {self.sizes[client]}")
        else:
            if self._has_begun:
                log.warning("client %d is back, as node %d", client, node)
            self.node_of[client], self.sizes[client] = node, size

    def _refuse(self, problem: str) -> None:
        if not self._has_begun:
            raise InputError(problem)
        log.warning("%s; going on without it", problem.splitlines()[0])


def _some(clients: list[int]) -> str:
    return ", ".join(map(str, clients[:10])) + (", ..." if len(clients) > 10 else "")
