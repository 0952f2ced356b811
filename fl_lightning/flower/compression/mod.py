"""The client's side."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict

from fl_lightning.errors import InputError
from fl_lightning.flower.compression.codecs import Codecs
from fl_lightning.flower.compression.records import (
    OURS,
    Header,
    Layout,
    answered_key,
    array_records,
    difference,
    without_header,
)
from fl_lightning.wire.messages import raw_array
from fl_lightning.wire.thrift import changed, new_error
from fl_lightning.wire.trees import dump_tree, load_tree

log = logging.getLogger(__name__)

LEGACY = (
    "this app is on Flower's legacy API (client_fn, NumPyClient, flwr.server.strategy), and "
    "fl-lightning compresses only the Message API's: use @app.train() and flwr.serverapp.strategy"
)
_LEGACY_RECORDS = ("fitins.", "evaluateins.", "getparametersins.", "getpropertiesins.")

Held = dict[str, dict[str, Any]]
"""For each record's key: its layout's `dtypes`, the `replica`, and the uplink's `error`."""


class CompressionMod:
    """A Flower client mod that decodes what `CompressedStrategy` sends, and encodes the replies.

    Args:
        codec: A method's name, or a `Codec` as a class or an instance. The same as the server's.
        settings: The codec's, such as ``bits=1.0``.
    """

    def __init__(self, codec: Any = "thrift", **settings: Any) -> None:
        self._codecs = Codecs.named(codec, settings)

    def __call__(
        self, message: Message, context: Context, answer: Callable[[Message, Context], Message]
    ) -> Message:
        if any(key.startswith(_LEGACY_RECORDS) for key in message.content):
            raise InputError(LEGACY)
        if (header := Header.of(message.content)) is None:
            if message.metadata.message_type == MessageType.TRAIN and array_records(
                message.content
            ):
                log.warning("not compressing: the server's strategy is no CompressedStrategy")
            return answer(message, context)
        if header.signature != self._codecs.signature:
            raise InputError("CompressionMod and CompressedStrategy were given different codecs")

        serial, held = _recall(context) if header.base else (0, {})
        if serial != header.base:
            return Message(RecordDict({OURS: header.write()}), reply_to=message)
        message.content = self._decoded(message.content, header, held)
        requested = [key for key in array_records(message.content) if key in held]
        reply = answer(message, context)
        if reply.has_content():
            reply.content = self._encoded(reply.content, header, held, requested)
            memory = raw_array(dump_tree([header.serial, held]))
            context.state[OURS] = ArrayRecord({OURS: memory})
        return reply

    def _decoded(self, content: RecordDict, header: Header, held: Held) -> RecordDict:
        content = without_header(content)
        for key, record in array_records(content).items():
            if OURS in record:
                own = held[key]
                if code := record[OURS].data:
                    codec, base = self._codecs.down(header.versions), own["replica"]
                    own["replica"] = changed(
                        base, codec.decode(code, base, header.key("down", key))
                    )
                content[key] = Layout(own["dtypes"]).restored(record, own["replica"])
            elif replica := (layout := Layout.of(record)).tensors(record):
                held[key] = {"dtypes": layout.dtypes, "replica": replica, "error": {}}
            else:
                held.pop(key, None)
        return content

    def _encoded(
        self, content: RecordDict, header: Header, held: Held, requested: list[str]
    ) -> RecordDict:
        content, records = without_header(content), array_records(content)
        for key, record in records.items():
            if (answered := answered_key(key, list(records), requested)) is None:
                continue
            own = held[answered]
            layout, base = Layout(own["dtypes"]), own["replica"]
            if change := difference(layout.tensors(record), base):
                code, sent = self._codecs.up.encode(
                    change, base, own["error"], header.key("up", key)
                )
                own["error"] = new_error(own["error"], change, sent)
                content[key] = layout.with_code(record, code)
        content[OURS] = replace(header, base=0).write()
        return content


def _recall(context: Context) -> tuple[int, Held]:
    if OURS not in context.state:
        return 0, {}
    serial, held = load_tree(cast(ArrayRecord, context.state[OURS])[OURS].data)
    return serial, held
