"""Which version of the model each client holds, where the downlink is a difference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fl_lightning.wire.payload import Payload, Tensors, checksum, encode_count, write_plain

UNKNOWN = -1


@dataclass
class Ledger:
    """Every client starts with version 0, which it rebuilds from the seed and checks.

    A payload is one of: ``base``, the version that the client must hold, with the difference to
    the next if that is the current one; or ``version``, with the whole model.
    """

    version: int = 0
    first_checksum: bytes = b""
    difference: Payload = field(default_factory=dict)
    """From the version before to this one."""
    held: dict[int, int] = field(default_factory=dict)

    def catch_up(self, clients: Sequence[int], weights: Tensors) -> Mapping[int, Payload]:
        """Return what brings each client to `weights`, the current version."""
        if self.version == 0:
            self.first_checksum = checksum(weights)
        bases = {client: self.held.get(client, 0) for client in clients}
        whole: Payload = {}
        payloads = {}
        for client, base in bases.items():
            if base == UNKNOWN or base < self.version - 1:
                whole = whole or {"version": encode_count(self.version), **write_plain(weights)}
                payloads[client] = whole
                continue
            payloads[client] = {"base": encode_count(base)}
            if base == 0:
                payloads[client]["checksum"] = self.first_checksum
            if base < self.version:
                payloads[client] |= self.difference
        return payloads

    def acknowledge(self, client: int, reply: Payload) -> bool:
        """Record a reply. Return False if it says that the client does not hold its base."""
        self.held[client] = UNKNOWN if "stale" in reply else self.version
        return "stale" not in reply

    def advance(self, difference: Payload) -> None:
        self.version, self.difference = self.version + 1, difference
