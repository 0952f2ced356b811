"""A payload as one byte string, since each Flower array costs hundreds of bytes of framing.

A frame is its form, then for each part its link of the chain, the number of its name and its length
as variable-length integers, and its bytes. A CRC-32 ends it. The usual frame, one change in
Thrift's code, has a CRC-32 of its own, and so is a letter and that code.
"""

import json
import zlib
from collections.abc import Sequence
from enum import Enum

import numpy as np

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.entropy import seal, unseal
from fl_lightning.codecs.payload import Payload, WireError
from fl_lightning.flower.compression.records import FLOATS, Layout
from fl_lightning.wire.own_differences import FRESH

_OF_A_RECORD = (
    *("version", "state", "lane", "exact", "types", "digest"),
    *("rate/", "statistics/", "codes/", "codes/model", "codes/blocks", "own"),
)
_OF_AN_ARRAY = ("codes", "plain", "zeros", "rows", "scale")
_LONE_PARTS = {
    b"u": "codes/model",
    b"d": "codes/model@0",
    b"U": "codes/blocks",
    b"D": "codes/blocks@0",
}


class Form(Enum):
    WHOLE = b"W"
    """The record's arrays are the model itself."""
    INITIAL = b"I"
    """Changes to the first model, which the node holds."""
    FRESH = b"F"
    """The record's layout and shapes, and then the frame of a change from zeros."""
    CHANGE = b"C"
    """Changes to the model of the request that this builds on, or that it answers."""


def _part_names(arrays: Sequence[str]) -> list[str]:
    return [*_OF_A_RECORD, *(f"{kind}/{name}" for kind in _OF_AN_ARRAY for name in arrays)]


def write_frame(form: Form, payload: Payload, arrays: Sequence[str] = ()) -> bytes:
    """`arrays` names the coded arrays, which the reader must know too."""
    for letter, name in _LONE_PARTS.items():
        if form == Form.CHANGE and payload.keys() == {name}:
            return letter + payload[name]
    numbers, pieces = {name: i for i, name in enumerate(_part_names(arrays))}, [form.value]
    for linked, data in payload.items():
        name, _, link = (linked, "", "-1") if linked in numbers else linked.rpartition("@")
        pieces += [*map(_varint, (int(link) + 1, numbers[name], len(data))), data]
    return seal(b"".join(pieces), len(arrays)) if payload else form.value


def form_of(frame: bytes) -> Form:
    try:
        return Form.CHANGE if frame[:1] in _LONE_PARTS else Form(frame[:1])
    except ValueError:
        raise WireError("the code is damaged") from None


def read_frame(frame: bytes, arrays: Sequence[str] = ()) -> Payload:
    if frame == Form.CHANGE.value:
        return {}
    if name := _LONE_PARTS.get(frame[:1]):
        return {name: frame[1:]}
    data, names, payload, at = unseal(frame, len(arrays)), _part_names(arrays), {}, 1
    while at < len(data):
        link, at = _read_varint(data, at)
        number, at = _read_varint(data, at)
        length, at = _read_varint(data, at)
        payload[names[number] + (f"@{link - 1}" if link else "")] = data[at : at + length]
        at += length
    return payload


def write_fresh(layout: Layout, like: Arrays, frame: bytes) -> bytes:
    description = [layout.dtypes, {name: like[name].shape for name in layout.coded}]
    return Form.FRESH.value + zlib.compress(json.dumps(description).encode()) + frame


def read_fresh(frame: bytes) -> tuple[Layout, Arrays, Payload]:
    """Return the layout, its coded arrays as zeros, and the payload."""
    inflater = zlib.decompressobj()
    try:
        description = inflater.decompress(frame[1:])
    except zlib.error as error:
        raise WireError("the code is damaged") from error
    if not inflater.eof:
        raise WireError("the code is damaged")
    dtypes, shapes = json.loads(description)
    zeros = {name: np.zeros(shape, dtypes[name]) for name, shape in shapes.items()}
    return Layout(dtypes), zeros, read_frame(inflater.unused_data, list(shapes)) | {FRESH: b""}


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 | number & 127]) + _varint(number >> 7)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    high, end = _read_varint(data, at + 1)
    return high << 7 | data[at] & 127, end


def write_types(arrays: Arrays, layout: Layout) -> Payload:
    """Return the part that gives the arrays' types, if those are no longer the layout's."""
    types = [arrays[name].dtype.name for name in layout.coded]
    is_usual = types == [layout.dtypes[name] for name in layout.coded]
    return {} if is_usual else {"types": bytes(map(FLOATS.index, types))}


def with_types(arrays: Arrays, payload: Payload, layout: Layout) -> Arrays:
    """Undo `write_types`."""
    if "types" not in payload:
        return layout.cast(arrays)
    pairs = zip(layout.coded, payload["types"], strict=True)
    return {name: arrays[name].astype(FLOATS[number], copy=False) for name, number in pairs}
