"""The mod with lost replies, and with 1,000 nodes: python -m benchmarks.mod_nodes."""

import logging
import random
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
from flwr.app import Message
from flwr.serverapp.strategy import FedAvg

from tests.flower.compression.apps import InProcess, Walk

VALUES, ROUNDS = 20_000, 300


def saving_with_losses(share: float) -> float:
    def grid(app: Any) -> InProcess:
        nodes, luck = InProcess(app), random.Random(0)
        nodes.lose = lambda _: luck.random() < share
        return nodes

    return Walk.of(w=20_000).run(25, grid).traffic.saving


class Timed(InProcess):
    """Keeps nothing of its nodes, and notes the server's time and memory before each exchange."""

    def __init__(self, app: Any) -> None:
        super().__init__(app, 1000)
        self.seconds: list[float] = []
        self.memory: list[int] = []
        self._began = time.process_time()

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        if not (messages := list(messages)):
            return []
        self.seconds.append(time.process_time() - self._began)
        self.memory.append(psutil.Process().memory_info().rss)
        replies = super().send_and_receive(messages)
        self.seen.clear(), self.states.clear()
        self._began = time.process_time()
        return replies


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for share in (0, 0.3):
        print(f"{share:.0%} of replies lost: a saving of {saving_with_losses(share):.1f}×")
    walk = Walk.of(w=VALUES)
    walk.seen = deque(maxlen=0)
    grid = walk.run(ROUNDS, Timed, FedAvg(0.005, 0)).grid
    for name, values in (("server time", grid.seconds), ("memory", grid.memory)):
        first, second, last = (np.mean(part) for part in np.array_split(values, 3))
        print(f"{name}, over the first third's: {second / first:.2f}, then {last / first:.2f}")


if __name__ == "__main__":
    main()
