"""The one place where bytes are counted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from flwr.app import Message

from fl_lightning.engines.base import Engine
from fl_lightning.errors import RunError
from fl_lightning.link.meter import Direction, Traffic
from fl_lightning.wire.grids import BaseGrid
from fl_lightning.wire.links import Links
from fl_lightning.wire.messages import coding_seconds_of, from_record
from fl_lightning.wire.roster import Roster


class Meter(BaseGrid):
    """The Grid that a strategy sees for one round. It counts all that passes, and times it."""

    def __init__(self, engine: Engine, roster: Roster, links: Links, round_: int) -> None:
        super().__init__(engine.run, roster.node_ids)
        self._opens_round = True
        self._engine, self._roster, self._links = engine, roster, links
        self._absent = links.absent(round_)
        self.traffic = Traffic()
        self.simulated_seconds = 0.0

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Make one exchange, which lasts as long as its slowest client's messages, down and up."""
        opens_round, self._opens_round = self._opens_round, False
        seconds: defaultdict[int, float] = defaultdict(float)

        def count(direction: Direction, node: int, message: Message) -> int:
            client = self._roster.client_at[node]
            size = self.traffic.count(direction, client, from_record(message.content))
            seconds[client] += self._links.seconds(client, size)
            return client

        # What is sent to a client that is away still counts.
        delivered = [
            message
            for message in messages
            if count("downlink", message.metadata.dst_node_id, message) not in self._absent
        ]
        replies = 0
        for reply in self._engine.stream(delivered):
            if reply.has_content():
                count("uplink", reply.metadata.src_node_id, reply)
                self.traffic.coding_seconds += coding_seconds_of(reply.content)
            replies += 1
            yield reply
        while self._engine.resent:
            message = self._engine.resent.pop()
            count("downlink", message.metadata.dst_node_id, message)
        if opens_round:
            self._require_enough(replies, len(delivered))
        self.simulated_seconds += max(seconds.values(), default=0.0)

    def _require_enough(self, replies: int, delivered: int) -> None:
        least = self._engine.job.config.train.min_replies
        if replies < (min(1, delivered) if least == "auto" else least):
            late = " within train.round_timeout" if replies < delivered else ""
            raise RunError(f"{replies} clients replied{late}, and train.min_replies = {least}")

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")
