"""Which version of the model each client holds, where the downlink is a difference."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from fl_lightning.data.examples import Task
from fl_lightning.settings.config import Config
from fl_lightning.wire.chains import chain
from fl_lightning.wire.payload import Payload, Tensors, checksum, encode_count, size_of, write_plain
from fl_lightning.wire.roster import Roster
from strategies.base import Replies
from strategies.differences import DifferenceStrategy

UNKNOWN = -1


@dataclass
class Ledger:
    """Every client starts with version 0, which it rebuilds from the seed and checks.

    A payload is one of: ``base``, the version that the client must hold, with the differences from
    there to the current one; or ``version``, with the whole model.
    """

    version: int = 0
    first_checksum: bytes = b""
    differences: list[Payload] = field(default_factory=list)
    """The latest ones, oldest first. The last leads to `version`."""
    held: dict[int, int] = field(default_factory=dict)

    def catch_up(self, clients: Sequence[int], weights: Tensors) -> Mapping[int, Payload]:
        """Return what brings each client to `weights`, the current version."""
        if self.version == 0:
            self.first_checksum = checksum(weights)
        oldest = self.version - len(self.differences)
        whole: Payload = {}
        payloads = {}
        for client in clients:
            base = self.held.get(client, 0)
            if base < oldest:
                whole = whole or {"version": encode_count(self.version), **write_plain(weights)}
                payloads[client] = whole
                continue
            payloads[client] = {"base": encode_count(base)}
            if base == 0:
                payloads[client]["checksum"] = self.first_checksum
            payloads[client] |= chain(self.differences[base - oldest :])
        return payloads

    def advance(self, difference: Payload, budget: int = 0) -> None:
        """Keep this difference, and as many before it as fit with it into `budget` bytes."""
        self.version += 1
        self.differences.append(difference)
        sizes = [size_of(payload) for payload in self.differences]
        while len(sizes) > 1 and sum(sizes) > budget:
            del sizes[0], self.differences[0]


class LedgerStrategy(DifferenceStrategy):
    """Clients follow the model on a copy of their own."""

    def __init__(self, config: Config, task: Task, model: nn.Module, roster: Roster) -> None:
        super().__init__(config, task, model, roster)
        self.ledger = Ledger()

    def forget(self, client: int) -> None:
        self.ledger.held[client] = UNKNOWN

    def acknowledged(self, replies: Replies) -> Replies:
        """Pass on the replies that hold an update, and note that their senders are up to date."""
        for client, reply in self.without_stale(replies):
            self.ledger.held[client] = self.ledger.version
            yield client, reply

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ledger": asdict(self.ledger)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        ledger = dict(state["ledger"])
        if last := ledger.pop("difference", None):  # as the first release stored it
            ledger["differences"] = [last]
        self.ledger = Ledger(**ledger)
