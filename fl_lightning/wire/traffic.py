"""The bytes that have crossed the meter."""

from collections import Counter
from collections.abc import Container, Mapping
from typing import Any, Literal

from fl_lightning.wire.payload import Payload, size_of

Direction = Literal["uplink", "downlink"]
DIRECTIONS: tuple[Direction, ...] = ("uplink", "downlink")


class Traffic:
    """Bytes by direction, client and kind of part, and the rounds in which each client had any."""

    def __init__(self) -> None:
        self._bytes: Counter[tuple[str, int, str]] = Counter()
        self._turns: Counter[tuple[str, int]] = Counter()

    def count(self, direction: Direction, client: int, payload: Payload) -> int:
        """Add a message to one round's traffic, and return its size."""
        for name, data in payload.items():
            self._bytes[direction, client, name.partition("/")[0]] += len(data)
        self._turns[direction, client] = 1
        return size_of(payload)

    def add_round(self, other: "Traffic") -> None:
        self._bytes.update(other._bytes)
        self._turns.update(other._turns)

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
        return {"bytes": list(self._bytes.items()), "turns": list(self._turns.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._bytes = Counter({tuple(key): size for key, size in state["bytes"]})
        self._turns = Counter({tuple(key): count for key, count in state["turns"]})
