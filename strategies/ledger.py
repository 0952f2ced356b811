"""Which version of the model each client holds, where the downlink is a difference."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fl_lightning.wire.chains import chain
from fl_lightning.wire.payload import Payload, Tensors, checksum, encode_count, size_of, write_plain

from .base import Replies
from .differences import DifferenceStrategy

UNKNOWN = -1


@dataclass
class Ledger:
    """Every client starts with version 0, which it rebuilds from the seed and checks.

    A pretrained model is not of the seed's making, and so is sent.

    A payload is one of: ``base``, the version that the client must hold, with the differences from
    there to the current one; or ``version``, with the whole model.
    """

    version: int = 0
    first_checksum: bytes = b""
    differences: list[Payload] = field(default_factory=list)
    """The latest ones, oldest first. The last leads to `version`."""
    held: dict[int, int] = field(default_factory=dict)
    checks_models: bool = False
    """Whether a whole model, too, comes with its ``checksum``."""
    is_pretrained: bool = False

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Undo `asdict`. Some checkpoints hold a lone ``difference`` in place of the list."""
        fields = dict(state)
        if last := fields.pop("difference", None):
            fields["differences"] = [last]
        return cls(**fields)

    def catch_up(self, clients: Sequence[int], weights: Tensors) -> Mapping[int, Payload]:
        """Return what brings each client to `weights`, the current version."""
        if self.version == 0:
            self.first_checksum = checksum(weights)
        oldest = self.version - len(self.differences)
        whole: Payload = {}
        payloads = {}
        for client in clients:
            base = self.held.get(client, UNKNOWN if self.is_pretrained else 0)
            if base < oldest:
                whole = whole or self._whole(weights)
                payloads[client] = whole
                continue
            payloads[client] = {"base": encode_count(base)}
            if base == 0:
                payloads[client]["checksum"] = self.first_checksum
            payloads[client] |= chain(self.differences[base - oldest :])
        return payloads

    def _whole(self, weights: Tensors) -> Payload:
        check = {"checksum": checksum(weights)} if self.checks_models else {}
        return {"version": encode_count(self.version), **check, **write_plain(weights)}

    def advance(self, difference: Payload, budget: int = 0) -> None:
        """Keep this difference, and as many before it as fit with it into `budget` bytes."""
        self.version += 1
        self.differences.append(difference)
        sizes = [size_of(payload) for payload in self.differences]
        while len(sizes) > 1 and sum(sizes) > budget:
            del sizes[0], self.differences[0]


class LedgerStrategy(DifferenceStrategy):
    """Clients follow the model on a copy of their own."""

    @abstractmethod
    def ledger_of(self, client: int) -> Ledger: ...

    def forget(self, client: int) -> None:
        self.ledger_of(client).held[client] = UNKNOWN

    def acknowledged(self, replies: Replies) -> Replies:
        """Pass on the replies that hold an update, and note that their senders are up to date."""
        for client, reply in self.without_stale(replies):
            ledger = self.ledger_of(client)
            ledger.held[client] = ledger.version
            yield client, reply
