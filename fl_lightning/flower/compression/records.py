"""An app's records on the wire: which arrays are coded, the header, and what it all weighs.

A coded `ArrayRecord` keeps its key and its exact arrays. One more array holds the code of the rest.
"""

import math
import struct
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fl_lightning.seeding import Draw
from fl_lightning.wire.flower_private import SType
from fl_lightning.wire.messages import raw_array
from fl_lightning.wire.payload import Tensors, WireError

OURS = "fl-lightning"
"""Names the header in a message, the code in a record, and what the mod keeps in a `Context`."""
_FEWEST_CODED = 17
_FLOATS = ("float16", "float32", "float64")
_HEADER = struct.Struct("<4I")


@dataclass(frozen=True)
class Header:
    serial: int
    """Numbers a request, from 1, and what its node holds after answering it."""
    base: int = 0
    """The serial that a request builds on, if any. In a reply: that the node does not hold."""
    versions: int = 1
    """How many models the node has missed, and one."""
    signature: int = 0

    def key(self, purpose: str, record: str) -> int:
        return Draw(self.serial, f"{purpose}/{record}").key

    def write(self) -> ConfigRecord:
        return ConfigRecord({"": _HEADER.pack(*astuple(self))})

    @classmethod
    def of(cls, content: RecordDict) -> Self | None:
        if OURS not in content:
            return None
        data = content[OURS].get("")
        if not isinstance(data, bytes) or len(data) != _HEADER.size:
            raise WireError("the header is damaged, or from another version of fl-lightning")
        return cls(*_HEADER.unpack(data))


@dataclass(frozen=True)
class Layout:
    """A record's arrays in order, with the type of each one that is coded, or else None."""

    dtypes: dict[str, str | None]

    @classmethod
    def of(cls, record: ArrayRecord) -> Self:
        return cls({name: a.dtype if _is_coded(name, a) else None for name, a in record.items()})

    def tensors(self, record: ArrayRecord) -> Tensors | None:
        """Return the arrays to code as float32, or None if the record does not suit this layout."""
        coded = [name for name, dtype in self.dtypes.items() if dtype]
        if record.keys() != self.dtypes.keys() or not all(_is_float(record[n]) for n in coded):
            return None
        tensors = {name: torch.from_numpy(record[name].numpy()).float() for name in coded}
        return tensors if all(tensor.isfinite().all() for tensor in tensors.values()) else None

    def with_code(self, record: ArrayRecord, code: bytes) -> ArrayRecord:
        exact = {name: record[name] for name, dtype in self.dtypes.items() if not dtype}
        return ArrayRecord({**exact, OURS: raw_array(code)})

    def restored(self, coded: ArrayRecord, tensors: Tensors) -> ArrayRecord:
        """Undo `with_code`, given what the code came to."""
        return ArrayRecord(
            {
                name: Array(tensors[name].numpy().astype(dtype)) if dtype else coded[name]
                for name, dtype in self.dtypes.items()
            }
        )


def _is_float(array: Array) -> bool:
    return array.stype == SType.NUMPY and array.dtype in _FLOATS


def _is_coded(name: str, array: Array) -> bool:
    if not _is_float(array) or math.prod(array.shape) < _FEWEST_CODED:
        return False
    values = array.numpy()
    # In a plain list of arrays a variance goes by no name, and noise must not make it negative.
    may_be_variance = name.isdecimal() and values.ndim == 1 and values.min() > 0
    return bool(np.isfinite(values).all() and not may_be_variance)


def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def without_header(content: RecordDict) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key != OURS})


def difference(after: Tensors | None, before: Tensors) -> Tensors | None:
    """Return the change, or None if `after` is another thing altogether, such as a gradient."""
    if after is None or any(after[name].shape != before[name].shape for name in before):
        return None
    change = {name: after[name] - before[name] for name in before}
    return change if _energy(change) <= _energy(after) else None


def _energy(tensors: Tensors) -> float:
    return sum(float(tensor.square().sum()) for tensor in tensors.values())


def answered_key(key: str, replied: list[str], requested: list[str]) -> str | None:
    """Return the key of the request's record that a reply's record is a new version of."""
    if key in requested:
        return key
    return requested[0] if len(replied) == len(requested) == 1 else None


def weight_of(message: Message) -> int:
    """Return the bytes of a message's values. Arrays' names and shapes are left out."""
    if not message.has_content():
        return 0
    arrays = [
        array for record in array_records(message.content).values() for array in record.values()
    ]
    others = (r for r in message.content.values() if not isinstance(r, ArrayRecord))
    return sum(map(_weight, arrays)) + sum(record.count_bytes() for record in others)


def _weight(array: Array) -> int:
    if array.stype != SType.NUMPY:
        return len(array.data)
    return len(array.data) - array.data.index(b"\n", 10) - 1  # NumPy's header ends a line
