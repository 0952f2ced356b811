"""One client, and the Flower ClientApp through which every runtime reaches it."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fl_lightning.data.batches import Shard
from fl_lightning.errors import InputError
from fl_lightning.link.meter import coding_time
from fl_lightning.link.store import Store
from fl_lightning.wire.flower_private import ErrorCode
from fl_lightning.wire.messages import from_record, reply, round_of
from fl_lightning.wire.roster import introduction

if TYPE_CHECKING:
    from clients.base import Client


@dataclass
class Node:
    """The method's code, and one client's data and memory."""

    client: "Client"
    shard: Shard
    state: Store


def client_app(node_for: Callable[[Message, Context], AbstractContextManager[Node]]) -> ClientApp:
    """`node_for` lends the client that a message is for."""
    app = ClientApp(mods=[_replying_with_errors])

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        with node_for(message, context) as node:
            return reply(introduction(node.shard.client, len(node.shard)), message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        with node_for(message, context) as node, coding_time() as stopwatch:
            payload = from_record(message.content)
            payload = node.client.serve(payload, round_of(message), node.shard, node.state)
            return reply(payload, message, stopwatch.seconds)

    return app


def _replying_with_errors(
    message: Message, context: Context, answer: Callable[[Message, Context], Message]
) -> Message:
    """Put the cause on the first line, which is all that a command prints."""
    try:
        return answer(message, context)
    except InputError as error:
        reason = str(error)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
