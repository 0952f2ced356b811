"""The one place where bytes are counted."""

from collections.abc import Iterable, Iterator

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_lightning.engines.base import Engine
from fl_lightning.engines.flower_private import Run
from fl_lightning.wire.links import Links
from fl_lightning.wire.messages import from_record
from fl_lightning.wire.roster import Roster
from fl_lightning.wire.traffic import Traffic


class Meter(Grid):
    """The Grid that a strategy sees for one round. It counts all that passes, and times it."""

    def __init__(self, engine: Engine, roster: Roster, links: Links, round_: int) -> None:
        self._engine, self._roster, self._links = engine, roster, links
        self._absent = links.absent(round_)
        self.traffic = Traffic()
        self.simulated_seconds = 0.0

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Make one exchange, which lasts as long as its slowest client's messages, down and up."""
        delivered, seconds = [], {}
        for message in messages:
            client = self._roster.client_at[message.metadata.dst_node_id]
            size = self.traffic.count("downlink", client, from_record(message.content))
            seconds[client] = self._links.seconds(client, size)
            if client not in self._absent:  # what is sent to one that is away still counts
                delivered.append(message)
        for reply in self._engine.stream(delivered):
            if reply.has_content():
                client = self._roster.sender(reply)
                size = self.traffic.count("uplink", client, from_record(reply.content))
                seconds[client] += self._links.seconds(client, size)
            yield reply
        self.simulated_seconds += max(seconds.values(), default=0.0)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")

    def get_node_ids(self) -> Iterable[int]:
        return self._engine.get_node_ids()

    def set_run(self, run: Run) -> None:
        self._engine.set_run(run)

    @property
    def run(self) -> Run:
        return self._engine.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._engine.create_message(content, message_type, dst_node_id, group_id, ttl)
