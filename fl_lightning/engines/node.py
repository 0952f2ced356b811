"""One client, and the Flower ClientApp through which every runtime reaches it."""

import errno
import logging
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fl_lightning.data.batches import Shard
from fl_lightning.errors import DIVERGED, InputError, ShareableError
from fl_lightning.link.meter import coding_time
from fl_lightning.link.store import Store
from fl_lightning.wire.flower_private import ErrorCode
from fl_lightning.wire.messages import from_record, introduction, reply, round_of

if TYPE_CHECKING:
    from clients.base import Client

log = logging.getLogger(__name__)


def short_cause(error: BaseException) -> str:
    """Say what kind of thing went wrong, in words that can hold no cell, path or line of code."""
    if isinstance(error, ShareableError):
        return error.shared
    if isinstance(error, FloatingPointError):
        return DIVERGED
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "its disk is full"
    if isinstance(error, InputError):
        return "its data or its model does not suit the job; its own log says why"
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", "torch"))
    return f"{kind.__name__}; its own log has the rest"


@dataclass
class Node:
    """The method's code, and one client's data and memory."""

    client: "Client"
    shard: Shard
    state: Store


def client_app(
    node_for: Callable[[Message, Context], AbstractContextManager[Node]],
    *,
    is_private: bool = False,
) -> ClientApp:
    """`node_for` lends the client that a message is for. If it `is_private`, so are its errors."""
    app = ClientApp(mods=[partial(_replying_with_errors, is_private=is_private)])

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
    message: Message,
    context: Context,
    answer: Callable[[Message, Context], Message],
    *,
    is_private: bool,
) -> Message:
    """Put the cause on the first line, which is all that a command prints."""
    try:
        return answer(message, context)
    except Exception as error:
        reason = str(error)
        if not isinstance(error, InputError):
            reason = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        if is_private:
            log.error("%s", reason)
            reason = short_cause(error)
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
