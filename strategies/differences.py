"""Strategies whose downlink may build on what a client already holds."""

from abc import abstractmethod
from collections.abc import Mapping

from flwr.serverapp import Grid

from fl_lightning.codecs.payload import Payload

from .base import FederatedStrategy, Replies, S


class DifferenceStrategy(FederatedStrategy[S]):
    """A difference names its ``base``. A client that does not hold it replies ``stale``."""

    @abstractmethod
    def forget(self, client: int) -> None:
        """Assume from now on that the client holds nothing."""

    def exchange(self, round_: int, grid: Grid, payloads: Mapping[int, Payload]) -> Replies:
        """Send a stale client everything, within the round."""
        for client, reply in super().exchange(round_, grid, payloads):
            if "stale" in reply:
                self.forget(client)
                yield from super().exchange(round_, grid, self.downlink(round_, [client]))
            else:
                yield client, reply

    def without_stale(self, replies: Replies) -> Replies:
        """Under Flower's own loop there is no second exchange: a stale client misses the round."""
        for client, reply in replies:
            if "stale" in reply:
                self.forget(client)
            else:
                yield client, reply
