"""What the two sides add to a message: a header, and each record's payload as one byte string.

The header is the entry "" of a `ConfigRecord`. A *frame* stands for a payload, since each Flower
array costs hundreds of bytes of framing. It has the number of each part's name and its length as
variable-length integers, and its bytes. A whole model stays an ordinary record, and its frame is
that `ConfigRecord`'s entry of the same key.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.errors import InputError
from fl_lightning.flower.compression.records import FLOATS, OURS, Layout

PROTOCOL = 3
"""Any change to what the two sides send needs a new number."""
OTHER_VERSION = "the other side has another version of fl-lightning; install the same on both"
OTHER_CODEC = "CompressionMod and CompressedStrategy were given different codecs or settings"
_REQUEST = struct.Struct("<BBHIH")
_REPLY = struct.Struct("<BBHIe")
_LARGEST_HALF = 65504.0


class Flag(IntFlag):
    PROBE = auto()
    """A request without a model. It only asks which first model the node holds."""
    STALE = auto()
    """The node does not hold what the request builds on, and has not run its app."""
    SECURE = auto()
    """The node takes part in secure aggregation."""
    CLIPPED = auto()
    """The reply's update was within a clipping norm, which `extra` holds as a float64."""
    SUM = auto()
    """The message is part of a masked sum of ours, and `extra` is a frame of that protocol."""


@dataclass(frozen=True)
class Header:
    flags: Flag
    session: int
    """Random for each wrapper, so that no node takes another wrapper's serials for this one's."""
    serial: int
    """Numbers a request, from 1, and what its node holds after answering it."""
    signature: int = 0
    seconds: float = 0.0
    """In a reply, the time that the node spent on coding."""
    extra: bytes = b""
    """In the reply to a probe, the hash of the node's first model."""

    def write_request(self) -> ConfigRecord:
        numbers = self.session, self.serial, self.signature
        return ConfigRecord({"": _REQUEST.pack(PROTOCOL, self.flags, *numbers) + self.extra})

    def write_reply(self) -> ConfigRecord:
        numbers = self.session, self.serial, min(self.seconds, _LARGEST_HALF)
        return ConfigRecord({"": _REPLY.pack(PROTOCOL, self.flags, *numbers) + self.extra})

    @classmethod
    def of_request(cls, content: RecordDict) -> Self | None:
        if (data := _bytes_of(content)) is None:
            return None
        _, flags, session, serial, signature = _REQUEST.unpack_from(data)
        return cls(Flag(flags), session, serial, signature, extra=data[_REQUEST.size :])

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
    if not (isinstance(data, bytes) and data[:1] == bytes([PROTOCOL])):
        raise InputError(OTHER_VERSION)
    return data


_OF_A_RECORD = ("base", "key", "checksum", "rates", "alone", "stiff", "state", "types", "layout")
_OF_AN_ARRAY = (
    "codes/{}+",
    "rows/{}+",
    "statistics/{}+",
    "rest/{}+",
    "codes/{}",
    "plain/{}",
    "zeros/{}",
    "scales/{}",
)


def _part_names(arrays: Sequence[str], others: Sequence[str]) -> list[str]:
    return [*others, *(kind.format(name) for name in arrays for kind in _OF_AN_ARRAY)]


def write_frame(
    payload: Payload, arrays: Sequence[str], others: Sequence[str] = _OF_A_RECORD
) -> bytes:
    """`arrays` names the coded arrays, and `others` all other parts. The reader needs both."""
    numbers, pieces = {name: i for i, name in enumerate(_part_names(arrays, others))}, []
    for linked, data in payload.items():
        name, _, place = (linked, "", "-1") if linked in numbers else linked.rpartition("@")
        number = (int(place) + 1) * len(numbers) + numbers[name]
        pieces += [_varint(number), _varint(len(data)), data]
    return b"".join(pieces)


def read_frame(
    frame: bytes, arrays: Sequence[str], others: Sequence[str] = _OF_A_RECORD
) -> Payload:
    names, payload = _part_names(arrays, others), {}
    for number, data in _parts(frame):
        place, number = divmod(number, len(names))
        payload[names[number] + (f"@{place - 1}" if place else "")] = bytes(data)
    return payload


def read_notes(frame: bytes) -> Payload:
    """Return the parts of a frame that can be read without knowing its arrays."""
    return {_OF_A_RECORD[n]: bytes(data) for n, data in _parts(frame) if n < len(_OF_A_RECORD)}


def _parts(frame: bytes) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(frame):
        number, at = _read_varint(frame, at)
        length, at = _read_varint(frame, at)
        if at + length > len(frame):
            raise WireError("the code is damaged")
        yield number, memoryview(frame)[at : (at := at + length)]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 | number & 127]) + _varint(number >> 7)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    if at >= len(data):
        raise WireError("the code is damaged")
    if data[at] < 128:
        return data[at], at + 1
    high, end = _read_varint(data, at + 1)
    return high << 7 | data[at] & 127, end


def write_types(record: ArrayRecord, layout: Layout) -> Payload:
    """Return the part that gives the arrays' types, if those are no longer the layout's."""
    types = [record[name].dtype for name in layout.coded]
    is_usual = types == [layout.dtypes[name] for name in layout.coded]
    return {} if is_usual else {"types": bytes(map(FLOATS.index, types))}


def read_types(payload: Payload, layout: Layout) -> dict[str, str]:
    if "types" not in payload:
        return {name: dtype for name, dtype in layout.dtypes.items() if dtype}
    return dict(zip(layout.coded, map(FLOATS.__getitem__, payload["types"]), strict=True))
