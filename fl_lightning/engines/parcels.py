"""Messages on their way to a Ray actor and back, with two copies of a large part and not five.

Ray writes a buffer that pickle hands over by itself straight into shared memory. Bytes inside the
pickle are copied several more times on each side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

from flwr.app import Message, Metadata, RecordDict

from fl_lightning.codecs.payload import Payload, size_of
from fl_lightning.wire.flower_private import make_message
from fl_lightning.wire.messages import coding_seconds_of, from_record, to_record

LARGE_BYTES = 100_000
"""Ray sends what is smaller along with the call."""


@dataclass(frozen=True)
class Parcel:
    """What arrives in its place is `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int = 0

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.function, self.arguments


def payload_parcel(payload: Payload) -> Parcel:
    parts = {
        name: Parcel(bytes, (PickleBuffer(data),)) if len(data) > LARGE_BYTES else data
        for name, data in payload.items()
    }
    return Parcel(dict, (parts,), size_of(payload))


def content_parcel(content: RecordDict) -> Parcel:
    payload = payload_parcel(from_record(content))
    return Parcel(to_record, (payload, coding_seconds_of(content)), payload.size)


def reply_parcel(reply: Message) -> Parcel | Message:
    if reply.has_error():
        return reply
    return Parcel(make_message, (reply.metadata, content_parcel(reply.content)))


def with_contents(
    envelopes: Sequence[tuple[Metadata, int]], contents: Sequence[RecordDict]
) -> list[Message]:
    """Each envelope names its content by number, since many messages may share one."""
    return [make_message(metadata, contents[number]) for metadata, number in envelopes]
