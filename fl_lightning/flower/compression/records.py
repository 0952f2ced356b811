"""An app's records: which of their arrays are coded, what they weigh, and their clipping."""

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fl_lightning.codecs.backend import Arrays, energy
from fl_lightning.codecs.floats import BFloat16
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.spec import MEAN, VARIANCE
from fl_lightning.wire.flower_private import KEY_CLIPPING_NORM, SType

OURS = "fl-lightning"
"""Names the header in a message, the code in a record, and what the mod keeps in a `Context`."""
FLOATS = ("float16", "float32", "float64", "bfloat16")
CODE_TYPE = "fl-lightning code; compress outermost"
"""Flower quotes this if a wrapper or a mod outside ours tries to read the code as an array."""
_FEWEST_IN_AN_ARRAY = 17
"""Fewer values may be counts or hyperparameters, unless their name is that of a layer's."""
_OF_A_LAYER = (".weight", ".bias", MEAN, VARIANCE)
_FEWEST_IN_A_RECORD = 256
"""Fewer are shorter than Flower's own framing, and may be a fit whose coefficients cancel."""


@dataclass(frozen=True)
class Layout:
    """A record's arrays in order, with the type of each one that is coded, or else None."""

    dtypes: dict[str, str | None]
    shapes: dict[str, tuple[int, ...]]
    """Of the coded arrays."""

    @classmethod
    def of(cls, record: ArrayRecord, exact: Sequence[str]) -> Self:
        shapes = {
            name: tuple(array.shape)
            for name, array in record.items()
            if not is_listed(name, exact) and _is_worth_coding(name, array)
        }
        if sum(map(math.prod, shapes.values())) < _FEWEST_IN_A_RECORD:
            shapes = {}
        return cls(
            {name: a.dtype if name in shapes else None for name, a in record.items()}, shapes
        )

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps([self.dtypes, self.shapes]).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            dtypes, shapes = json.loads(zlib.decompress(data))
        except zlib.error as error:
            raise WireError("the code is damaged") from error
        return cls(dtypes, {name: tuple(shape) for name, shape in shapes.items()})

    @property
    def coded(self) -> list[str]:
        return list(self.shapes)

    @property
    def blank(self) -> Arrays:
        """Arrays of the shapes and types that the link holds, which take no memory."""
        zeros = {name: np.zeros((), _held_type(self.dtypes[name])) for name in self.shapes}
        return {name: np.broadcast_to(zeros[name], shape) for name, shape in self.shapes.items()}

    def read(self, record: ArrayRecord) -> Arrays | None:
        """Return the arrays to code, in the types that the link holds, if they suit this layout."""
        if record.keys() != self.dtypes.keys():
            return None
        arrays = {}
        for name, shape in self.shapes.items():
            array, dtype = record[name], _held_type(self.dtypes[name])
            # Half precision is too coarse to follow an array that has become more precise.
            has_widened = dtype == "float16" != array.dtype
            if has_widened or not is_float(array) or tuple(array.shape) != shape:
                return None
            with np.errstate(over="ignore"):
                arrays[name] = values_of(array).astype(dtype, copy=False)
        return arrays if all(np.isfinite(values).all() for values in arrays.values()) else None

    def with_code(self, record: ArrayRecord, code: bytes) -> ArrayRecord:
        """Return the exact arrays in order, and after them the code of the rest."""
        exact = {name: record[name] for name, dtype in self.dtypes.items() if not dtype}
        return ArrayRecord({**exact, OURS: code_array(code)})

    def restored(self, coded: ArrayRecord, arrays: Arrays, types: Mapping[str, str]) -> ArrayRecord:
        """Undo `with_code`, given what the code came to. It goes by order, as legacy apps need."""
        exact = list(coded.values())[:-1]
        if len(exact) + len(arrays) != len(self.dtypes):
            raise WireError("a record has gained or lost arrays on its way")
        return ArrayRecord(
            {n: array_of(arrays[n], types[n]) if n in arrays else exact.pop(0) for n in self.dtypes}
        )

    def digest(self, arrays: Arrays) -> bytes:
        """Return a hash of this layout and its coded arrays."""
        digest = hashlib.sha256(repr(self).encode())
        for values in arrays.values():
            digest.update(np.ascontiguousarray(values).data)
        return digest.digest()[:16]


def _held_type(dtype: str | None) -> str:
    """NumPy has no bfloat16."""
    return "float32" if dtype == "bfloat16" else str(dtype)


def values_of(array: Array) -> np.ndarray:
    values = array.numpy()
    if array.dtype != "bfloat16":
        return values
    return np.asarray(values.view("<u2").astype(np.uint32) << 16).view(np.float32)


def array_of(values: np.ndarray, dtype: str) -> Array:
    """Undo `values_of`. Flower keeps a bfloat16 array as NumPy's pairs of bytes."""
    if dtype != "bfloat16":
        return Array(np.asarray(values, dtype))
    pairs = np.frombuffer(BFloat16().encode(np.asarray(values, np.float32), None), "V2")
    return Array(dtype, values.shape, SType.NUMPY, Array(pairs.reshape(values.shape)).data)


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def is_float(array: Array) -> bool:
    return array.stype == SType.NUMPY and array.dtype in FLOATS


def _is_worth_coding(name: str, array: Array) -> bool:
    fewest = 1 if name.endswith(_OF_A_LAYER) and array.shape else _FEWEST_IN_AN_ARRAY
    is_large = is_float(array) and math.prod(array.shape) >= fewest
    return is_large and bool(np.isfinite(values_of(array)).all())


def code_array(code: bytes) -> Array:
    return Array("uint8", (len(code),), CODE_TYPE, code)


def code_of(record: ArrayRecord) -> bytes | None:
    return record[OURS].data if OURS in record else None


def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def without_header(content: RecordDict) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key != OURS})


def change_energy(after: Mapping[str, np.ndarray], before: Mapping[str, np.ndarray]) -> float:
    with np.errstate(over="ignore"):
        changes = (
            np.subtract(x, before[n], dtype=np.result_type(x, "f4")) for n, x in after.items()
        )
        return sum(map(energy, changes))


def is_version_of(after: Arrays, before: Mapping[str, np.ndarray]) -> bool:
    """Something nearer to zero than to the model, such as a gradient, is another thing."""
    return change_energy(after, before) <= sum(map(energy, after.values()))


def are_equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(values, second[name]) for name, values in first.items())


def answered_key(key: str, replied: Sequence[str], requested: Sequence[str]) -> str | None:
    """Return the key of the request's record that a reply's record is a new version of."""
    if key in requested:
        return key
    return requested[0] if len(replied) == len(requested) == 1 else None


def asks_to_train(kind: str) -> bool:
    """`kind` is a message's type, which may name an action after a dot, or a legacy call's name."""
    return kind.partition(".")[0] in ("train", "fit")


def weight_of(content: RecordDict) -> int:
    """Return the bytes of a message's values. Arrays' names and shapes are left out."""
    arrays = [array for record in array_records(content).values() for array in record.values()]
    others = (record for record in content.values() if not isinstance(record, ArrayRecord))
    # Flower raises if it is to count an empty text or list.
    filled = ({k: v for k, v in each.items() if v not in ("", b"", [])} for each in others)
    return sum(map(_weight, arrays)) + sum(ConfigRecord(each).count_bytes() for each in filled)


def _weight(array: Array) -> int:
    if array.stype != SType.NUMPY:
        return len(array.data)
    return len(array.data) - array.data.find(b"\n", 10) - 1  # NumPy's header ends a line


# A codec's noise would break the bound of Flower's client-side clipping. So the node notes that its
# app's update lies within the norm, and the server clips the decoded update to that norm again.


def clipping_norm(request: RecordDict) -> float | None:
    for record in request.config_records.values():
        norm = record.get(KEY_CLIPPING_NORM)
        if isinstance(norm, int | float) and norm > 0:
            return float(norm)
    return None


def is_clipped(reply: ArrayRecord, received: ArrayRecord, norm: float) -> bool:
    """An app may use the same key for something else, and its updates must then stay whole."""
    after, before = _floats(reply, received)
    rounding = math.sqrt(sum(energy(x) * float(np.finfo(x.dtype).eps) ** 2 for x in after.values()))
    return bool(after) and math.sqrt(change_energy(after, before)) <= 1.01 * norm + rounding


def clipped(reply: ArrayRecord, sent: ArrayRecord, norm: float) -> ArrayRecord:
    """Return the reply with its update shrunk to at most `norm`, after rounding to its types."""
    after, before = _floats(reply, sent)
    shrunk, factor, margin = after, 1.0, 1e-6
    while (size := math.sqrt(change_energy(shrunk, before))) > norm and factor:
        factor, margin = factor * norm / size * max(0, 1 - margin), 4 * margin
        shrunk = {
            name: np.asarray(before[name] + factor * (x.astype("f8") - before[name]), x.dtype)
            for name, x in after.items()
        }
    return ArrayRecord({n: Array(shrunk[n]) if n in shrunk else a for n, a in reply.items()})


def _floats(after: ArrayRecord, before: ArrayRecord) -> tuple[Arrays, Arrays]:
    """Return the float arrays that both records have, with the same shape."""
    names = [
        name
        for name, array in after.items()
        if name in before
        and is_float(array)
        and array.dtype != "bfloat16"
        and tuple(array.shape) == tuple(before[name].shape)
    ]
    return {n: after[n].numpy() for n in names}, {n: before[n].numpy() for n in names}
