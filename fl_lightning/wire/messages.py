"""Payloads inside Flower messages. The round travels as the message's group id."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict

from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.wire.flower_private import (
    FIRST_NODE_ID,
    entries_of,
    filled,
    raw_array,
    readdressed,
    reply_to,
)

RECORD = "payload"
_TIME = "coding"


def to_record(payload: Payload, coding_seconds: float = 0) -> RecordDict:
    """The time is a measurement of ours, which no method sees, and so is not counted."""
    for name, data in payload.items():
        if not (isinstance(name, str) and isinstance(data, bytes)):
            raise TypeError(f"a payload maps text to bytes, not {name!r} to {type(data).__name__}")
    arrays = {name: raw_array(data) for name, data in payload.items()}
    records: dict[str, Any] = {RECORD: filled(ArrayRecord, arrays)}
    if coding_seconds:
        records[_TIME] = filled(MetricRecord, {"seconds": coding_seconds})
    return filled(RecordDict, records)


def from_record(content: RecordDict) -> Payload:
    records = entries_of(content)
    # Anything else would cross the wire uncounted.
    if records.keys() - {_TIME} != {RECORD} or not isinstance(records[RECORD], ArrayRecord):
        raise WireError(f"a message must hold one payload, not the records {list(content)}")
    return {name: array.data for name, array in entries_of(records[RECORD]).items()}


def requests(payloads: Mapping[int, Payload], round_: int) -> list[Message]:
    """Return a message for each node id. Those with one payload share one record."""
    distinct = {id(payload): payload for payload in payloads.values()}
    records = {key: to_record(payload) for key, payload in distinct.items()}
    first = Message(to_record({}), FIRST_NODE_ID, MessageType.TRAIN, group_id=str(round_))
    return [readdressed(first, node, records[id(payload)]) for node, payload in payloads.items()]


def reply(payload: Payload, to: Message, coding_seconds: float = 0) -> Message:
    return reply_to(to, to_record(payload, coding_seconds))


def coding_seconds_of(content: RecordDict) -> float:
    records = entries_of(content)
    return float(entries_of(records[_TIME])["seconds"]) if _TIME in records else 0.0


def round_of(message: Message) -> int:
    return int(message.metadata.group_id)
