"""The client's line of the two that compress an app."""

import logging
import struct
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict

from fl_lightning.codecs.backend import Arrays, energy
from fl_lightning.codecs.payload import plain_size
from fl_lightning.errors import InputError
from fl_lightning.flower.compression import legacy
from fl_lightning.flower.compression import secure as summing
from fl_lightning.flower.compression.frames import (
    OTHER_CODEC,
    Flag,
    Header,
    read_frame,
    read_notes,
    read_types,
    write_frame,
    write_types,
)
from fl_lightning.flower.compression.node_files import open_store
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.records import (
    OURS,
    Layout,
    answered_key,
    are_equal,
    array_records,
    asks_to_train,
    change_energy,
    clipping_norm,
    code_of,
    is_clipped,
    is_version_of,
    without_header,
)
from fl_lightning.link.client import ClientLink, Received
from fl_lightning.link.coder import Format
from fl_lightning.link.store import Store
from fl_lightning.privacy.aggregation import is_step
from fl_lightning.wire.flower_private import SECURE_AGGREGATION_KEY

log = logging.getLogger(__name__)

Answer = Callable[[Message, Context], Message]
_UNLIKE = 16
"""A change with so many times a reply's own energy shows that to be a gradient or the like."""
_HAS_TRAINED = f"{OURS} secure"


class _Model(NamedTuple):
    """One record of a request, as the node has decoded it."""

    layout: Layout
    link: ClientLink
    store: Store
    received: Received
    record: ArrayRecord
    """What the app is given."""

    def _from_copy(self, trained: Arrays, given: Arrays) -> Arrays:
        """An app of a narrower type was given the copy rounded."""
        return trained | {
            name: trained[name] - given[name] + self.received.weights[name]
            for name in self.layout.coded
            if self.record[name].dtype != given[name].dtype.name
        }

    def to_sum(self, reply: RecordDict) -> tuple[Format, Received, Arrays]:
        """Return what a masked sum needs of the reply. Here nothing can go as it is."""
        records, given = list(array_records(reply).values()), self.layout.read(self.record)
        if len(records) != 1 or not (given and (trained := self.layout.read(records[0]))):
            raise InputError("secure=True needs a reply with the arrays of its request, all finite")
        is_other = change_energy(trained, given) > _UNLIKE * sum(map(energy, trained.values()))
        if is_other and self.link.format.uplink.has_rates:
            raise InputError('the reply is nothing like the model, so secure=True needs "float32"')
        return self.link.format, self.received, self._from_copy(trained, given)

    def frame_of(self, reply: ArrayRecord) -> bytes | None:
        """Return the code of a reply's record, or None if that must go as it is."""
        layout = self.layout
        if (trained := layout.read(reply)) is None or (given := layout.read(self.record)) is None:
            return None
        types = write_types(reply, layout)
        if are_equal(trained, given):
            return write_frame(types, layout.coded)
        if not is_version_of(trained, given):
            return None
        trained = self._from_copy(trained, given)
        frame = write_frame(
            self.link.reply(self.received, trained, self.store) | types, layout.coded
        )
        if len(frame) < plain_size(trained):
            return frame
        self.link.withdraw(self.received, self.store)
        return None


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
        secure: Secure aggregation. A reply to `train` leaves only under masks, whatever the server
            asks. The same as the server's.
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
        secure: bool = False,
        **settings: Any,
    ) -> None:
        if not (initial_arrays is None or callable(initial_arrays)):
            raise InputError("initial_arrays must be a function that returns the first ArrayRecord")
        self._options = Options.parse(codec, settings, exact, secure)
        self._initial_arrays, self._signature = initial_arrays, self._options.signature

    def __call__(self, message: Message, context: Context, answer: Answer) -> Message:
        if self._options.is_secure and not _trains(message):
            answer = partial(_without_arrays, answer)
        if (kind := legacy.kind_of(message.content)) is None:
            return self._respond(message, context, answer)
        return legacy.respond(kind, message, context, answer, self._respond)

    def _respond(self, message: Message, context: Context, answer: Answer) -> Message:
        began = time.perf_counter()
        header = Header.of_request(message.content)
        is_sum = header is not None and Flag.SUM in header.flags
        if header and header.signature != self._signature:
            raise InputError(OTHER_CODEC)
        is_probe = header is not None and Flag.PROBE in header.flags
        if self._options.is_secure and _trains(message) and not (is_sum or is_probe):
            raise InputError("this node has secure=True, and the server asks for a plain reply")
        if header is None:
            self._warn_if_uncompressed(message)
            return answer(message, context)
        if is_sum and is_step(summing.read_parts(header)):
            header = summing.respond(header, context)
            return _bare_reply(message, replace(header, seconds=time.perf_counter() - began))
        if is_probe:
            digest = Layout.digest(*self._first_model()) if self._initial_arrays else b""
            return _bare_reply(message, replace(header, extra=digest))
        request, models = message.content, {}
        for key, record in array_records(request).items():
            if (frame := code_of(record) or request.config_records[OURS].get(key)) is not None:
                assert isinstance(frame, bytes)
                store = open_store(context, header.session, key)
                if (model := self._decoded(request, record, frame, header, store)) is None:
                    return _bare_reply(message, replace(header, flags=Flag.STALE, extra=b""))
                models[key] = model
        # Copies, since Flower lets an app empty a record as it reads it.
        records = {key: ArrayRecord(dict(model.record)) for key, model in models.items()}
        norm, is_secure = clipping_norm(request), SECURE_AGGREGATION_KEY in request
        message.content = RecordDict({**without_header(request), **records})
        seconds = time.perf_counter() - began
        if is_sum:
            return _summed(message, context, answer, replace(header, seconds=seconds), models)

        reply = answer(message, context)
        if reply.has_content():
            began, reply.content = time.perf_counter(), without_header(reply.content)
            if is_secure:
                header = replace(header, flags=Flag.SECURE)
            elif _encode(reply.content, models, norm):
                header = replace(header, flags=Flag.CLIPPED, extra=struct.pack("<d", norm))
            seconds += time.perf_counter() - began
            reply.content[OURS] = replace(header, seconds=seconds).write_reply()
        return reply

    def _decoded(
        self, request: RecordDict, record: ArrayRecord, frame: bytes, header: Header, store: Store
    ) -> _Model | None:
        """Return None if the node does not hold what the record builds on."""
        is_whole, notes = code_of(record) is None, read_notes(frame)
        held = store.get("layout")
        first: Arrays | None = None
        if "layout" in notes:
            layout = Layout.from_bytes(notes["layout"])
        elif is_whole:
            layout = Layout.of(record, self._options.exact)
        elif "checksum" in notes and self._initial_arrays:
            layout, first = self._first_model()
        elif held:
            layout = Layout.from_bytes(held)
        else:
            return None
        if held != layout.to_bytes():
            for slot in store.slots:
                store.drop(slot)
            store.put("layout", layout.to_bytes())
        payload, first = read_frame(frame, layout.coded), layout.read(record) if is_whole else first
        link, is_private = (
            ClientLink(self._options.format_of(layout), keeps_base=True),
            bool(clipping_norm(request)),
        )
        received = link.receive(
            payload, header.serial, store, layout.blank, lambda: first, is_private=is_private
        )
        if received is None:
            return None
        if not is_whole:
            record = layout.restored(record, dict(received.weights), read_types(payload, layout))
        return _Model(layout, link, store, received, record)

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


def _trains(message: Message) -> bool:
    return asks_to_train(message.metadata.message_type)


def _without_arrays(answer: Answer, message: Message, context: Context) -> Message:
    """Let no model out by another way. A legacy server may ask for the first one, though."""
    reply = answer(message, context)
    is_first = (
        message.metadata.message_type == "get_parameters" and _HAS_TRAINED not in context.state
    )
    if reply.has_content() and not is_first:
        for key in array_records(reply.content):
            del reply.content[key]
    return reply


def _summed(
    message: Message, context: Context, answer: Answer, header: Header, models: dict[str, _Model]
) -> Message:
    """Have the app train, and reply with nothing but the keys for a masked sum."""
    if not header.extra:  # the round has too few nodes
        return _bare_reply(message, header)
    if clipping_norm(message.content) or SECURE_AGGREGATION_KEY in message.content:
        raise InputError("secure=True does not work within Flower's own clipping or SecAgg+")
    given = RecordDict({k: ArrayRecord(dict(r)) for k, r in array_records(message.content).items()})
    context.state[_HAS_TRAINED] = ConfigRecord()
    if not (reply := answer(message, context)).has_content():
        return reply
    began = time.perf_counter()
    model = next((each.to_sum(reply.content) for each in models.values()), None)
    header = summing.contribute(header, context, given, reply.content, model)
    seconds = header.seconds + time.perf_counter() - began
    return _bare_reply(message, replace(header, seconds=seconds))


def _encode(reply: RecordDict, models: dict[str, _Model], norm: float | None) -> bool:
    """Replace each record that can be coded, and return whether an update lies within `norm`."""
    records, is_within_norm = array_records(reply), False
    for key, record in records.items():
        if (answered := answered_key(key, list(records), list(models))) is None:
            continue
        model = models[answered]
        is_within_norm |= bool(norm and is_clipped(record, model.record, norm))
        if (frame := model.frame_of(record)) is not None:
            reply[key] = model.layout.with_code(record, frame)
    return is_within_norm
