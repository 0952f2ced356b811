"""Payloads inside Flower messages. The round travels as the message's group id."""

from collections.abc import Mapping
from typing import cast

from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict

from fl_lightning.codecs.payload import Payload, WireError

RECORD = "payload"
_TIME = "coding"
_RAW = "fl-lightning.bytes"  # any stype but NumPy's makes Flower carry the bytes as they are


def raw_array(data: bytes) -> Array:
    return Array("uint8", (len(data),), _RAW, data)


def to_record(payload: Payload) -> RecordDict:
    arrays = ArrayRecord()
    for name, data in payload.items():
        arrays[name] = raw_array(data)
    return RecordDict({RECORD: arrays})


def from_record(content: RecordDict) -> Payload:
    # Anything else would cross the wire uncounted.
    if content.keys() - {_TIME} != {RECORD} or not isinstance(
        arrays := content[RECORD], ArrayRecord
    ):
        raise WireError(f"a message must hold one payload, not the records {list(content)}")
    return {name: array.data for name, array in arrays.items()}


def requests(payloads: Mapping[int, Payload], round_: int) -> list[Message]:
    """Return a message for each node id. Those with one payload share one record."""
    distinct = {id(payload): payload for payload in payloads.values()}
    records = {key: to_record(payload) for key, payload in distinct.items()}
    return [
        Message(records[id(payload)], node_id, MessageType.TRAIN, group_id=str(round_))
        for node_id, payload in payloads.items()
    ]


def reply(payload: Payload, to: Message, coding_seconds: float = 0) -> Message:
    """The time is a measurement of ours, which no method sees, and so is not counted."""
    content = to_record(payload)
    if coding_seconds:
        content[_TIME] = MetricRecord({"seconds": coding_seconds})
    return Message(content, reply_to=to)


def coding_seconds_of(content: RecordDict) -> float:
    return cast(float, content[_TIME]["seconds"]) if _TIME in content else 0.0


def round_of(message: Message) -> int:
    return int(message.metadata.group_id)
