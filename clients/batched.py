"""What the batched clients share: one computation first, and then a reply for each client."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import nn

from fl_lightning.codecs.payload import Payload
from fl_lightning.data.batches import Shard
from fl_lightning.link.store import Store

from .base import Client, S
from .team import Team, Turn

Replies = Iterator[tuple[int, Callable[[], Payload]]]
"""For each client, what packs its reply from the results."""


class BatchedClient(Client[S]):
    """A worker announces a call's messages with `expect`, and then has each answered as usual.

    The first answer does the work of all, so its time and its errors are reported like any other.
    """

    def form_teams(self, teams: Sequence[Sequence[Shard]]) -> None:
        self._team_of: dict[int, Team] = {}
        for shards in teams:
            team = Team(self.model_of(shards[0].client), shards, self.device)
            self._team_of |= dict.fromkeys((shard.client for shard in shards), team)

    def expect(self, turns: Iterable[tuple[Payload, Shard, Store]]) -> None:
        """These must be all of their teams' messages of one exchange."""
        self._expected: defaultdict[Team, list[Turn]] = defaultdict(list)
        self._replies: dict[int, Callable[[], Payload]] = {}
        for turn in map(Turn._make, turns):
            self._expected[self._team_of[turn.shard.client]].append(turn)

    def respond(self, payload: Payload, round_: int, shard: Shard, state: Store) -> Payload:
        if turns := self._expected.pop(team := self._team_of[shard.client], None):
            self._replies.update(self.work(team, turns, round_))
        return self._replies.pop(shard.client)()

    @abstractmethod
    def model_of(self, client: int) -> nn.Module:
        """Return what a client trains."""

    @abstractmethod
    def work(self, team: Team, turns: Sequence[Turn], round_: int) -> Replies:
        """Do all that a team's messages ask for."""
