"""The few bytes that go with each compressed message and its reply.

They are the entry "" of a `ConfigRecord`. A whole model stays an ordinary record, and what must
come with it is that `ConfigRecord`'s entry of the same key.
"""

import struct
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Self

from flwr.app import ConfigRecord, RecordDict

from fl_lightning.errors import InputError
from fl_lightning.flower.compression.records import OURS
from fl_lightning.seeding import Draw

PROTOCOL = 2
"""Any change to what the two sides send needs a new number."""
OTHER_VERSION = "the other side has another version of fl-lightning; install the same on both"
OTHER_CODEC = "CompressionMod and CompressedStrategy were given different codecs or settings"
_REQUEST = struct.Struct("<BBHIIH")
_REPLY = struct.Struct("<BBHIe")
_LARGEST_HALF = 65504.0


class Flag(IntFlag):
    PROBE = auto()
    """A request without a model. It only asks which first model the node holds."""
    CAREFUL = auto()
    """A request wants its reply at the raised rate. A reply says that its arrays need that rate."""
    UNANSWERED = auto()
    """The server has not seen the reply to the request that this one builds on."""
    STALE = auto()
    """The node does not hold what the request builds on, and has not run its app."""
    SECURE = auto()
    """The node takes part in secure aggregation."""
    CLIPPED = auto()
    """The reply's update was within a clipping norm, which `extra` holds as a float64."""


@dataclass(frozen=True)
class Header:
    flags: Flag
    session: int
    """Random for each wrapper, so that no node takes another wrapper's serials for this one's."""
    serial: int
    """Numbers a request, from 1, and what its node holds after answering it."""
    base: int = 0
    """The serial that a request builds on, if any."""
    signature: int = 0
    seconds: float = 0.0
    """In a reply, the time that the node spent on coding."""
    extra: bytes = b""
    """In the reply to a probe, the hash of the node's first model."""

    def key(self, record: str) -> int:
        """Return the seed of a reply's code."""
        return Draw(self.serial, f"up/{record}").key

    def write_request(self) -> ConfigRecord:
        numbers = self.session, self.serial, self.base, self.signature
        return ConfigRecord({"": _REQUEST.pack(PROTOCOL, self.flags, *numbers)})

    def write_reply(self) -> ConfigRecord:
        numbers = self.session, self.serial, min(self.seconds, _LARGEST_HALF)
        return ConfigRecord({"": _REPLY.pack(PROTOCOL, self.flags, *numbers) + self.extra})

    @classmethod
    def of_request(cls, content: RecordDict) -> Self | None:
        if (data := _bytes_of(content)) is None:
            return None
        if len(data) != _REQUEST.size:
            raise InputError(OTHER_VERSION)
        _, flags, *numbers = _REQUEST.unpack(data)
        return cls(Flag(flags), *numbers)

    @classmethod
    def of_reply(cls, content: RecordDict) -> Self | None:
        if (data := _bytes_of(content)) is None:
            return None
        _, flags, session, serial, seconds = _REPLY.unpack_from(data)
        return cls(Flag(flags), session, serial, seconds=seconds, extra=data[_REPLY.size :])


def _bytes_of(content: RecordDict) -> bytes | None:
    if OURS not in content:
        return None
    data = content[OURS].get("")
    if not (isinstance(data, bytes) and len(data) >= _REPLY.size and data[0] == PROTOCOL):
        raise InputError(OTHER_VERSION)
    return data
