"""The node's side of one exchange: decode the request, and encode the app's reply."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, Context, RecordDict

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.masks import read_mask
from fl_lightning.codecs.payload import encode_count, plain_size
from fl_lightning.codecs.spec import ModelSpec
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.flower.compression.frames import (
    Form,
    form_of,
    read_frame,
    read_fresh,
    with_types,
    write_frame,
    write_types,
)
from fl_lightning.flower.compression.header import Flag, Header
from fl_lightning.flower.compression.options import Options
from fl_lightning.flower.compression.privacy import clipping_norm, is_clipped
from fl_lightning.flower.compression.rate import is_volatile
from fl_lightning.flower.compression.records import (
    OURS,
    Layout,
    answered_key,
    are_equal,
    array_records,
    code_array,
    code_of,
    is_version_of,
    without_header,
)
from fl_lightning.wire.flower_private import SECURE_AGGREGATION_KEY
from fl_lightning.wire.repairs import find_repairs
from fl_lightning.wire.replica import DownlinkFormat, Replica

FirstModel = Callable[[], tuple[Layout, Arrays]]


class MissingBaseError(Exception):
    """The node does not hold what the request builds on."""


@dataclass(frozen=True)
class _Copy:
    """What a node holds of one record."""

    layout: Layout
    lane: int
    replica: Replica

    def to_tree(self) -> list[Any]:
        return [self.layout.dtypes, self.lane, self.replica]

    @classmethod
    def from_tree(cls, dtypes: dict[str, str | None], lane: int, replica: list[Any]) -> Self:
        return cls(Layout(dtypes), lane, Replica(*replica))


class Turn:
    """One request and its reply. Nothing is kept in the `Context` until the app has answered."""

    def __init__(self, options: Options, header: Header, context: Context) -> None:
        self._options, self._header, self._context = options, header, context
        self._copies: dict[str, _Copy] = {}
        self._senders: dict[str, Any] = {}
        """The state of the uplink's codec, by the key of the reply's record."""
        self._received: dict[str, ArrayRecord] = {}
        self._norm: float | None = None
        self._flags = Flag(0)
        self._memory = context.state.array_records.get(OURS, ArrayRecord())
        if header.base:
            if (held := self._memory.get(self._slot(header.base))) is None:
                raise MissingBaseError
            copies, senders = load_tree(held.data)
            self._copies = {key: _Copy.from_tree(*tree) for key, tree in copies.items()}
            self._senders = {} if Flag.UNANSWERED in header.flags else senders

    def _slot(self, serial: int) -> str:
        return f"{self._header.session}/{serial}"

    def decoded(self, request: RecordDict, first_model: FirstModel | None) -> RecordDict:
        content, self._norm = without_header(request), clipping_norm(request)
        if SECURE_AGGREGATION_KEY in request:
            self._flags |= Flag.SECURE
        for key, record in array_records(request).items():
            if frame := code_of(record) or request.config_records[OURS].get(key):
                assert isinstance(frame, bytes)
                content[key] = self._decoded(key, record, frame, first_model)
                # A copy, since Flower lets an app empty a record as it reads it.
                self._received[key] = ArrayRecord(dict(content.array_records[key]))
        return content

    def _decoded(
        self, key: str, record: ArrayRecord, frame: bytes, first_model: FirstModel | None
    ) -> ArrayRecord:
        if (form := form_of(frame)) == Form.WHOLE:
            payload = read_frame(frame)
            exact = dict(zip(record, read_mask(payload["exact"], (len(record),)), strict=True))
            layout = Layout({name: None if exact[name] else a.dtype for name, a in record.items()})
            weights = {name: record[name].numpy() for name in layout.coded}
            copy = _Copy(layout, payload["lane"][0], DownlinkFormat.opened(payload, weights))
            record = layout.with_code(record, b"")
        else:
            if form == Form.INITIAL and first_model:
                layout, weights = first_model()
                payload = read_frame(frame, layout.coded)
                if payload["digest"] != layout.digest(weights):
                    raise MissingBaseError
                copy = _Copy(layout, payload["lane"][0], Replica(0, weights))
            elif form == Form.FRESH:
                layout, zeros, payload = read_fresh(frame)
                copy = _Copy(layout, 0, Replica(0, zeros))
            elif form == Form.CHANGE and key in self._copies:
                copy = self._copies[key]
                payload = read_frame(frame, copy.layout.coded)
            else:
                raise MissingBaseError
            held = copy.replica
            format_ = self._options.downlink_format(ModelSpec.of(held.weights))
            payload["base"] = encode_count(held.version)
            replica = format_.follow(payload, copy.lane, held.weights, lambda _: held)
            copy = replace(copy, replica=replica or held)
        self._copies[key] = copy
        return copy.layout.restored(record, with_types(copy.replica.weights, payload, copy.layout))

    def encoded(self, reply: RecordDict) -> tuple[RecordDict, Header]:
        """Return the reply without its header, and that."""
        content, records, extra = without_header(reply), array_records(reply), b""
        for key, record in {} if Flag.SECURE in self._flags else records.items():
            if (answered := answered_key(key, list(records), list(self._received))) is None:
                continue
            if self._norm and is_clipped(record, self._received[answered], self._norm):
                self._flags, extra = self._flags | Flag.CLIPPED, struct.pack("<d", self._norm)
            copy = self._copies[answered]
            if (frame := self._frame(key, record, copy)) is not None:
                content[key] = copy.layout.with_code(record, frame)
        self._remember()
        return content, replace(self._header, flags=self._flags, extra=extra)

    def _frame(self, key: str, record: ArrayRecord, copy: _Copy) -> bytes | None:
        """Return the code of a reply's record, or None if that must go as it is."""
        layout, received = copy.layout, copy.replica.weights
        if (arrays := layout.read(record, received)) is None:
            return None
        types, trained = write_types(arrays, layout), layout.cast(arrays)
        if are_equal(trained, received):
            return write_frame(Form.CHANGE, types, layout.coded)
        if not is_version_of(trained, received):
            return None
        uplink = self._options.uplink(ModelSpec.of(received))
        if is_volatile(trained, received, uplink.spec):
            self._flags |= Flag.CAREFUL
        is_careful = (self._flags | self._header.flags) & (Flag.CAREFUL | Flag.CLIPPED)
        repairs = find_repairs(trained, received, uplink.coded)
        trained |= {n: np.where(m, received[n], trained[n]) for n, m in repairs.settled.items()}
        payload, state = uplink.encode(
            trained,
            received,
            self._senders.get(key),
            self._header.key(key),
            self._options.careful_scale if is_careful else 1,
        )
        frame = write_frame(Form.CHANGE, payload | repairs.parts | types, layout.coded)
        if len(frame) >= plain_size(arrays):
            return None
        self._senders[key] = state
        return frame

    def _remember(self) -> None:
        """Keep what this request built on too, in case its reply is lost."""
        base, latest = self._slot(self._header.base), self._slot(self._header.serial)
        memory = {slot: array for slot, array in self._memory.items() if slot == base}
        # Of two replies to a repeated request, we cannot know which the server's codec has seen.
        if not (latest in self._memory and self._shares_state()):
            copies = {key: copy.to_tree() for key, copy in self._copies.items()}
            memory[latest] = code_array(dump_tree([copies, self._senders]))
        self._context.state[OURS] = ArrayRecord(memory)

    def _shares_state(self) -> bool:
        codec = self._options.uplink(ModelSpec({}, {})).codec
        return any(codec.receiver_state(state) is not None for state in self._senders.values())
