"""The Flower ClientApp that every engine runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_lightning.data.batches import Shard
from fl_lightning.wire.messages import from_record, reply, round_of
from fl_lightning.wire.roster import introduction
from fl_lightning.wire.state import ClientState

if TYPE_CHECKING:
    from clients.base import Client


@dataclass
class Node:
    """One client: the method's code, its data and its memory."""

    client: "Client"
    shard: Shard
    state: ClientState


def client_app(node_of: Callable[[Context], Node]) -> ClientApp:
    app = ClientApp()

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        shard = node_of(context).shard
        return reply(introduction(shard.client, len(shard)), message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        node, payload = node_of(context), from_record(message.content)
        return reply(
            node.client.respond(payload, round_of(message), node.shard, node.state), message
        )

    return app
