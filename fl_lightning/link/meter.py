"""The one meter: the bytes that have crossed a link, and the time spent coding them."""

import time
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from fl_lightning.codecs.payload import Payload
from fl_lightning.settings.pipeline import DIRECTIONS, Direction

__all__ = ["DIRECTIONS", "Direction", "Traffic", "coding", "coding_time"]


@dataclass
class Traffic:
    """Totals, and the bytes by direction, client and kind of part."""

    uplink_bytes: int = 0
    downlink_bytes: int = 0
    uncompressed_bytes: int = 0
    """What the same messages weigh without compression, both ways together."""
    coding_seconds: float = 0.0
    """The time spent encoding and decoding, summed over the server and all nodes."""

    def __post_init__(self) -> None:
        self._bytes: Counter[tuple[str, int, str]] = Counter()
        self._turns: Counter[tuple[str, int]] = Counter()

    @property
    def saving(self) -> float:
        sent = self.uplink_bytes + self.downlink_bytes
        return self.uncompressed_bytes / sent if sent else 1.0

    @property
    def break_even_mbps(self) -> float:
        """The link rate below which the saved bytes would take longer to send than coding took."""
        saved = max(0, self.uncompressed_bytes - self.uplink_bytes - self.downlink_bytes)
        return 8 * saved / 1e6 / self.coding_seconds if self.coding_seconds else 0.0

    def add(self, direction: Direction, client: int, kind: str, size: int) -> None:
        self._bytes[direction, client, kind] += size
        if direction == "uplink":
            self.uplink_bytes += size
        else:
            self.downlink_bytes += size

    def count(self, direction: Direction, client: int, payload: Payload) -> int:
        """Add a message to one round's traffic, and return its size."""
        for name, data in payload.items():
            # A part is named `kind/tensor@place`, where the tensor and the place may be absent.
            self.add(direction, client, name.partition("/")[0].partition("@")[0], len(data))
        self._turns[direction, client] = 1
        return sum(map(len, payload.values()))

    def add_round(self, other: "Traffic") -> None:
        self._bytes.update(other._bytes)
        self._turns.update(other._turns)
        self.uplink_bytes += other.uplink_bytes
        self.downlink_bytes += other.downlink_bytes
        self.coding_seconds += other.coding_seconds

    def total(
        self,
        direction: Direction | None = None,
        clients: Container[int] | None = None,
        kind: str | None = None,
    ) -> int:
        return sum(
            size
            for (its_direction, client, its_kind), size in self._bytes.items()
            if direction in (None, its_direction)
            and kind in (None, its_kind)
            and (clients is None or client in clients)
        )

    def by_kind(self, direction: Direction) -> dict[str, int]:
        kinds = sorted(
            {kind for its_direction, _, kind in self._bytes if its_direction == direction}
        )
        return {kind: self.total(direction, kind=kind) for kind in kinds}

    def turns(self, direction: Direction, client: int | None = None) -> int:
        """Return the rounds in which a client sent or received anything, or the sum over all."""
        if client is not None:
            return self._turns[direction, client]
        return sum(count for key, count in self._turns.items() if key[0] == direction)

    def state_dict(self) -> dict[str, Any]:
        return {
            "bytes": list(self._bytes.items()),
            "turns": list(self._turns.items()),
            "coding_seconds": self.coding_seconds,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._bytes = Counter({tuple(key): size for key, size in state["bytes"]})
        self._turns = Counter({tuple(key): count for key, count in state["turns"]})
        self.uplink_bytes, self.downlink_bytes = map(self.total, DIRECTIONS)
        self.coding_seconds = state.get("coding_seconds", 0.0)


@dataclass
class Stopwatch:
    seconds: float = 0.0


_current: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def coding_time() -> Iterator[Stopwatch]:
    """Sum up all `coding` within this block, less that within an inner block of this kind."""
    token = _current.set(stopwatch := Stopwatch())
    try:
        yield stopwatch
    finally:
        _current.reset(token)


@contextmanager
def coding() -> Iterator[None]:
    """Mark a block or a function as coding. One within another counts once."""
    stopwatch, began = _current.get(), time.perf_counter()
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)
    if stopwatch:
        stopwatch.seconds += time.perf_counter() - began
