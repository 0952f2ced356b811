"""The Grid that a strategy sees for one round. It counts all bytes, and keeps the clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flwr.app import Message

from fl_lightning.codecs.payload import Payload, decode_count, size_of
from fl_lightning.engines.base import Engine
from fl_lightning.errors import RunError
from fl_lightning.link.meter import Traffic
from fl_lightning.link.store import Scratch, Stored
from fl_lightning.wire.links import Links
from fl_lightning.wire.messages import (
    BaseGrid,
    Roster,
    coding_seconds_of,
    from_record,
    reading,
    reply,
    requests,
)


class Meter(BaseGrid):
    """A round that waits for all its clients."""

    def __init__(self, engine: Engine, roster: Roster, links: Links, round_: int) -> None:
        super().__init__(engine.run, roster.node_ids)
        self._opens_round = True
        self._engine, self._roster, self._links, self._round = engine, roster, links, round_
        self._config, self._absent = engine.job.config, links.absent(round_)
        self.traffic = Traffic()
        self.simulated_seconds = 0.0
        self.train_tokens = 0
        self.contributors: set[int] = set()
        """The clients whose replies the strategy was given, other than ``stale``."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Make one exchange, which lasts as long as its slowest client's messages and steps."""
        opens_round, self._opens_round = self._opens_round, False
        seconds: defaultdict[int, float] = defaultdict(float)
        delivered, replies = self._delivered(messages, seconds), 0
        for answer in self._engine.stream(delivered):
            if answer.has_content():
                client, payload = self._roster.sender(answer), from_record(answer.content)
                seconds[client] += self._count_reply(client, payload)
                self.traffic.coding_seconds += coding_seconds_of(answer.content)
                if "stale" not in payload:
                    seconds[client] += self._links.computing_seconds(client, self._steps(client))
                    self.contributors.add(client)
            replies += 1
            yield answer
        self._count_resent(seconds)
        if opens_round:
            self._require_enough(replies, len(delivered))
        self.simulated_seconds += max(seconds.values(), default=0.0)

    def _steps(self, client: int) -> int:
        """Return the steps behind a reply. A split client's first one only begins a step."""
        if self._config.method.splits_model:
            return int(client in self.contributors)
        steps = self._config.train.steps(self._roster.sizes[client])
        return 0 if client in self.contributors else steps

    def _delivered(
        self, messages: Iterable[Message], seconds: defaultdict[int, float]
    ) -> list[Message]:
        """Count and time the requests. Return those whose clients are not away in this round."""
        delivered = []
        for message in messages:
            client = self._roster.client_at[message.metadata.dst_node_id]
            size = self.traffic.count("downlink", client, from_record(message.content))
            seconds[client] += self._links.seconds(client, size)
            if client not in self._absent:
                delivered.append(message)
        return delivered

    def _count_reply(self, client: int, payload: Payload) -> float:
        """Return the seconds that it took to send."""
        if "train-tokens" in payload:
            with reading(client):
                self.train_tokens += decode_count(payload["train-tokens"])
        return self._links.seconds(client, self.traffic.count("uplink", client, payload))

    def _count_resent(self, seconds: defaultdict[int, float]) -> None:
        self._delivered(self._engine.resent, seconds)
        self._engine.resent.clear()

    def _require_enough(self, replies: int, delivered: int) -> None:
        least = self._config.train.min_replies
        if replies < (min(1, delivered) if least == "auto" else least):
            late = " within train.round_timeout" if replies < delivered else ""
            raise RunError(f"{replies} clients replied{late}, and train.min_replies = {least}")

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise TypeError("simulated time needs whole exchanges: call send_and_receive")


class Reply(NamedTuple):
    client: int
    arrival: float
    """On the simulated clock."""
    payload: Stored
    coding_seconds: float


class Transit:
    """The replies that outlast a round under `train.buffer`.

    A simulated client answers at once, and its reply is held back until the clock has reached it.
    An engine whose replies take real time needs only another `send`, `wait` and `awaited`.
    """

    def __init__(self, engine: Engine, roster: Roster, links: Links) -> None:
        self._engine, self._roster, self._links = engine, roster, links
        self._scratch = Scratch(engine.job.scratch)
        self._under_way: list[Reply] = []
        self.arrived: list[Reply] = []
        """Those that came when a round was already full, oldest first. They have been counted."""
        self.now = 0.0

    @property
    def awaited(self) -> set[int]:
        """The clients whose replies are still to arrive."""
        return {each.client for each in self._under_way}

    def send(self, messages: Sequence[Message], seconds: Mapping[int, float]) -> None:
        """Deliver requests, each of which takes its client's `seconds` to get there."""
        for answer in self._engine.stream(messages):
            client, payload = self._roster.opened(answer)
            taken = seconds[client] + self._links.seconds(client, size_of(payload))
            if "stale" not in payload:
                steps = self._engine.job.config.train.steps(self._roster.sizes[client])
                taken += self._links.computing_seconds(client, steps)
            held = Stored.of(payload.items(), self._scratch)
            coding_seconds = coding_seconds_of(answer.content)
            self._under_way.append(Reply(client, self.now + taken, held, coding_seconds))

    def wait(self) -> list[Reply]:
        """Return the next replies to arrive, in the order of their requests, if any will."""
        self.now = min((each.arrival for each in self._under_way), default=self.now)
        due = [each for each in self._under_way if each.arrival <= self.now]
        self._under_way = [each for each in self._under_way if each.arrival > self.now]
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"now": self.now, "under_way": self._under_way, "arrived": self.arrived}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.now = state["now"]
        self._under_way = list(map(Reply._make, state["under_way"]))
        self.arrived = list(map(Reply._make, state["arrived"]))


class BufferedMeter(Meter):
    """A round that closes at `train.buffer` replies, whichever rounds they were asked for in.

    A request counts in the round that sends it, and a reply in the round in which it arrives.
    """

    def __init__(
        self, engine: Engine, roster: Roster, links: Links, round_: int, transit: Transit
    ) -> None:
        super().__init__(engine, roster, links, round_)
        self._transit = transit

    def get_node_ids(self) -> list[int]:
        """Return the nodes that are free for a request."""
        busy = self._transit.awaited | {each.client for each in self._transit.arrived}
        return [node for client, node in enumerate(self._node_ids) if client not in busy]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """The first exchange yields the round's replies. One within it only adds requests."""
        opens_round, self._opens_round = self._opens_round, False
        transit, began, seconds = self._transit, self._transit.now, defaultdict[int, float](float)
        transit.send(delivered := self._delivered(messages, seconds), seconds)
        if not opens_round:
            return
        while len(self.contributors) < self._config.train.buffer and (taken := self._next()):
            if "stale" not in taken.payload:
                self.contributors.add(taken.client)
            (request,) = requests({self._roster.node_ids[taken.client]: {}}, self._round)
            yield reply(dict(taken.payload), request)
        self._count_resent(seconds)
        self._require_enough(len(self.contributors), len(delivered))
        self.simulated_seconds = transit.now - began

    def _next(self) -> Reply | None:
        transit = self._transit
        if not transit.arrived:
            transit.arrived = transit.wait()
            for each in transit.arrived:
                self._count_reply(each.client, dict(each.payload))
                self.traffic.coding_seconds += each.coding_seconds
        return transit.arrived.pop(0) if transit.arrived else None
