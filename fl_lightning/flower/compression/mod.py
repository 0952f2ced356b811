"""The client's line of the two that compress an app."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict

from fl_lightning.codecs.backend import Arrays
from fl_lightning.errors import InputError
from fl_lightning.flower.compression import legacy_records
from fl_lightning.flower.compression.header import OTHER_CODEC, Flag, Header
from fl_lightning.flower.compression.node import MissingBaseError, Turn
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import OURS, Layout, array_records

log = logging.getLogger(__name__)

Answer = Callable[[Message, Context], Message]


class CompressionMod:
    """A Flower client mod that decodes what `CompressedStrategy` sends, and encodes the replies.

    Put it before every other mod. It serves the Message API and the legacy one alike.

    Args:
        codec: A codec's name, ``file.py:object``, or a `Codec` or `ModelCodec` as a class or an
            instance. The same as the server's.
        initial_arrays: A function that returns the first model, as an `ArrayRecord` or a list of
            arrays. If that is the server's, it does not travel.
        exact: Names of arrays that travel as they are, in which ``*`` stands for any text. The same
            as the server's.
        settings: The codec's, such as ``bits=1.0``, and the uplink's ``feedback``.

    Example:
        app = ClientApp(mods=[fl_lightning.CompressionMod()])
    """

    def __init__(
        self,
        codec: Any = "thrift",
        *,
        initial_arrays: Callable[[], Any] | None = None,
        exact: Iterable[str] = (),
        **settings: Any,
    ) -> None:
        if not (initial_arrays is None or callable(initial_arrays)):
            raise InputError("initial_arrays must be a function that returns the first ArrayRecord")
        self._options, self._initial_arrays = Options.parse(codec, settings, exact), initial_arrays
        self._signature = self._options.signature

    def __call__(self, message: Message, context: Context, answer: Answer) -> Message:
        if (kind := legacy_records.kind_of(message.content)) is None:
            return self._respond(message, context, answer)
        return legacy_records.respond(kind, message, context, answer, self._respond)

    def _respond(self, message: Message, context: Context, answer: Answer) -> Message:
        began = time.perf_counter()
        if (header := Header.of_request(message.content)) is None:
            self._warn_if_uncompressed(message)
            return answer(message, context)
        if header.signature != self._signature:
            raise InputError(OTHER_CODEC)
        first_model = self._first_model if self._initial_arrays else None
        if Flag.PROBE in header.flags:
            digest = Layout.digest(*first_model()) if first_model else b""
            return _bare_reply(message, replace(header, extra=digest))
        try:
            turn = Turn(self._options, header, context)
            message.content = turn.decoded(message.content, first_model)
        except MissingBaseError:
            return _bare_reply(message, replace(header, flags=Flag.STALE))
        seconds = time.perf_counter() - began

        reply = answer(message, context)
        if reply.has_content():
            began = time.perf_counter()
            reply.content, header = turn.encoded(reply.content)
            seconds += time.perf_counter() - began
            reply.content[OURS] = replace(header, seconds=seconds).write_reply()
        return reply

    def _first_model(self) -> tuple[Layout, Arrays]:
        assert self._initial_arrays
        record = self._initial_arrays()
        if not isinstance(record, ArrayRecord):
            is_list = isinstance(record, list | tuple)
            record = ArrayRecord([np.asarray(each) for each in record] if is_list else record)
        layout = Layout.of(record, self._options.exact)
        return layout, layout.read(record) or {}

    def _warn_if_uncompressed(self, message: Message) -> None:
        if message.metadata.message_type != MessageType.TRAIN or self._options.name == "float32":
            return
        records = array_records(message.content).values()
        if any(Layout.of(record, self._options.exact).coded for record in records):
            log.warning(
                "not compressing: the server's strategy is no CompressedStrategy, or the nodes use "
                "secure aggregation"
            )


def _bare_reply(request: Message, header: Header) -> Message:
    return Message(RecordDict({OURS: header.write_reply()}), reply_to=request)
