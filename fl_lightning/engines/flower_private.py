"""All that a Grid of our own needs from Flower's private API, and the reason Flower is pinned."""

from flwr.app import Message
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
SERVER_NODE_ID = 1

__all__ = ["RUN_ID", "SERVER_NODE_ID", "Run", "act_as_server", "set_message_id"]


def act_as_server() -> Run:
    """Give this process the identity that `Message` stamps on requests."""
    TaskIdentity.run_id = RUN_ID
    TaskIdentity.node_id = SERVER_NODE_ID
    TaskIdentity.task_id = 1
    return Run.create_empty(RUN_ID)


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
