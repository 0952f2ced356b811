"""Flower's private API, which is the reason that Flower is pinned. `flower.sites` has the rest."""

import time
from collections.abc import Mapping
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.app.message import make_message
from flwr.common.config import flatten_dict, parse_config_args
from flwr.common.constant import ErrorCode, SType
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS as SECURE_AGGREGATION_KEY,
)
from flwr.compat.common import recorddict_compat
from flwr.supercore.differential_privacy import KEY_CLIPPING_NORM
from flwr.supercore.logger import update_console_handler
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
SERVER_NODE_ID = 1
FIRST_NODE_ID = SERVER_NODE_ID + 1
_RAW = "fl-lightning.bytes"  # any stype but NumPy's makes Flower carry the bytes as they are

R = TypeVar("R", ArrayRecord, MetricRecord, RecordDict)

__all__ = [
    "FIRST_NODE_ID",
    "KEY_CLIPPING_NORM",
    "RUN_ID",
    "SECURE_AGGREGATION_KEY",
    "SERVER_NODE_ID",
    "ErrorCode",
    "Run",
    "SType",
    "act_as_server",
    "entries_of",
    "filled",
    "flatten_dict",
    "make_message",
    "parse_config_args",
    "raw_array",
    "readdressed",
    "recorddict_compat",
    "reply_to",
    "set_message_id",
    "update_console_handler",
]


def act_as_server(run_id: int = RUN_ID) -> Run:
    """Give this process the identity that `Message` stamps on requests."""
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = SERVER_NODE_ID
    TaskIdentity.task_id = 1
    return Run.create_empty(run_id)


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


# Flower checks each entry of a record as it is set or read, and each field of a message. In a
# batched step of 50 clients, that took a third of the host's time.

_EMPTY = {kind: vars(kind()) for kind in (ArrayRecord, MetricRecord, RecordDict)}


def raw_array(data: bytes) -> Array:
    array = Array.__new__(Array)
    vars(array).update(dtype="uint8", shape=(len(data),), stype=_RAW, data=data)
    return array


def filled(kind: type[R], entries: dict[str, Any]) -> R:
    """Return a record that takes over `entries`, which the caller knows to be valid."""
    record = kind.__new__(kind)
    vars(record).update(_EMPTY[kind], _data=entries)
    return record


def entries_of(record: ArrayRecord | MetricRecord | RecordDict) -> Mapping[str, Any]:
    entries: dict[str, Any] = vars(record)["_data"]
    return entries


def readdressed(request: Message, node_id: int, content: RecordDict) -> Message:
    """Return a request like another, for another node."""
    return _varied(request, content, _dst_node_id=node_id)


def reply_to(request: Message, content: RecordDict) -> Message:
    """Return `Message(content, reply_to=request)`."""
    old, now = vars(request.metadata), time.time()
    return _varied(
        request,
        content,
        _message_id="",
        _reply_to_message_id=old["_message_id"],
        _src_node_id=old["_dst_node_id"],
        _dst_node_id=old["_src_node_id"],
        _src_task_id=old["_dst_task_id"],
        _dst_task_id=old["_src_task_id"],
        _created_at=now,
        _ttl=old["_created_at"] + old["_ttl"] - now,
        _delivered_at="",
    )


def _varied(message: Message, content: RecordDict, **fields: Any) -> Message:
    metadata, varied = Metadata.__new__(Metadata), Message.__new__(Message)
    vars(metadata).update(vars(message.metadata), **fields)
    vars(varied).update(_metadata=metadata, _content=content, _error=None)
    return varied
