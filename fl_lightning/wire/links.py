"""The clients' links: who is in which group, and how long a message or a step takes."""

import numpy as np

from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config


class Links:
    def __init__(self, config: Config) -> None:
        self._network, self._seed = config.network, config.seed
        sizes = config.network.group_sizes(config.data.clients)
        in_order = np.repeat(np.arange(len(sizes)), sizes)
        self.group_of: list[int] = (
            Draw(config.seed, "groups").for_numpy().permutation(in_order).tolist()
        )
        self.groups = [
            {client for client, own in enumerate(self.group_of) if own == group}
            for group in range(len(sizes))
        ]

    def seconds(self, client: int, size: int) -> float:
        """Return the time that one message of `size` bytes takes to or from a client."""
        rate = self._network.mbps[self.group_of[client]] * 1e6
        return self._network.latency_ms / 1000 + size * 8 / rate

    def computing_seconds(self, client: int, steps: int) -> float:
        each = self._network.step_seconds or (0.0,)
        return steps * each[self.group_of[client] % len(each)]

    def absent(self, round_: int) -> set[int]:
        """Return the clients that miss a round. One draw each, the same for every method."""
        if not self._network.dropout:
            return set()
        draws = Draw(self._seed, "absences", round_).for_numpy().random(len(self.group_of))
        return set(np.flatnonzero(draws < self._network.dropout).tolist())
