"""All that we use of Flower's private API, which is the reason that Flower is pinned."""

from flwr.app import Message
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
    "flatten_dict",
    "make_message",
    "parse_config_args",
    "recorddict_compat",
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
