"""An app's records: which of their arrays are coded, and what they weigh."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.spec import MEAN, VARIANCE
from fl_lightning.wire.flower_private import SType

OURS = "fl-lightning"
"""Names the header in a message, the code in a record, and what the mod keeps in a `Context`."""
FLOATS = ("float16", "float32", "float64")
CODE_TYPE = "fl-lightning code; compress outermost"
"""Flower quotes this if a wrapper or a mod outside ours tries to read the code as an array."""
_FEWEST_IN_AN_ARRAY = 17
"""Fewer values may be counts or hyperparameters, unless their name is that of a layer's."""
_OF_A_LAYER = (".weight", ".bias", MEAN, VARIANCE)
_FEWEST_IN_A_RECORD = 64
"""With fewer, the headers would outweigh the saving."""


@dataclass(frozen=True)
class Layout:
    """A record's arrays in order, with the type of each one that is coded, or else None."""

    dtypes: dict[str, str | None]

    @classmethod
    def of(cls, record: ArrayRecord, exact: Sequence[str]) -> Self:
        coded = {
            name: array
            for name, array in record.items()
            if not is_listed(name, exact) and _is_worth_coding(name, array)
        }
        if sum(math.prod(array.shape) for array in coded.values()) < _FEWEST_IN_A_RECORD:
            coded = {}
        return cls({name: a.dtype if name in coded else None for name, a in record.items()})

    @property
    def coded(self) -> list[str]:
        return [name for name, dtype in self.dtypes.items() if dtype]

    def read(self, record: ArrayRecord, like: Arrays | None = None) -> Arrays | None:
        """Return the arrays to code, or None if they do not suit this layout and those shapes."""
        if record.keys() != self.dtypes.keys() or not all(is_float(record[n]) for n in self.coded):
            return None
        arrays = {name: record[name].numpy() for name in self.coded}
        for name, values in arrays.items():
            # Half precision is too coarse to follow an array that has become more precise.
            has_widened = self.dtypes[name] == "float16" != values.dtype.name
            if has_widened or values.shape != (like or arrays)[name].shape:
                return None
        return arrays if all(np.isfinite(x).all() for x in self.cast(arrays).values()) else None

    def cast(self, arrays: Arrays) -> Arrays:
        """Return the arrays in the types that they had at first, which both sides' copies keep."""
        with np.errstate(over="ignore"):
            return {n: x.astype(self.dtypes[n], copy=False) for n, x in arrays.items()}

    def with_code(self, record: ArrayRecord, code: bytes) -> ArrayRecord:
        """Return the exact arrays in order, and after them the code of the rest."""
        exact = {name: record[name] for name, dtype in self.dtypes.items() if not dtype}
        return ArrayRecord({**exact, OURS: code_array(code)})

    def restored(self, coded: ArrayRecord, arrays: Arrays) -> ArrayRecord:
        """Undo `with_code`, given what the code came to. It goes by order, as legacy apps need."""
        exact = list(coded.values())[:-1]
        if len(exact) + len(arrays) != len(self.dtypes):
            raise WireError("a record has gained or lost arrays on its way")
        return ArrayRecord(
            {n: Array(arrays[n]) if dtype else exact.pop(0) for n, dtype in self.dtypes.items()}
        )

    def digest(self, arrays: Arrays) -> bytes:
        """Return a hash of this layout and its coded arrays."""
        shapes = [values.shape for values in arrays.values()]
        digest = hashlib.sha256(repr((self.dtypes, shapes)).encode())
        for values in arrays.values():
            digest.update(np.ascontiguousarray(values).data)
        return digest.digest()[:16]


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def is_float(array: Array) -> bool:
    return array.stype == SType.NUMPY and array.dtype in FLOATS


def _is_worth_coding(name: str, array: Array) -> bool:
    fewest = 1 if name.endswith(_OF_A_LAYER) and array.shape else _FEWEST_IN_AN_ARRAY
    is_large = is_float(array) and math.prod(array.shape) >= fewest
    return is_large and bool(np.isfinite(array.numpy()).all())


def code_array(code: bytes) -> Array:
    return Array("uint8", (len(code),), CODE_TYPE, code)


def code_of(record: ArrayRecord) -> bytes | None:
    return record[OURS].data if OURS in record else None


def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def without_header(content: RecordDict) -> RecordDict:
    return RecordDict({key: record for key, record in content.items() if key != OURS})


def energy(arrays: Iterable[np.ndarray]) -> float:
    """Return the sum of all squares."""
    flat = (values.reshape(-1) for values in arrays)
    return sum(float(np.einsum("i,i", values, values, dtype=np.float64)) for values in flat)


def change_energy(after: Mapping[str, np.ndarray], before: Mapping[str, np.ndarray]) -> float:
    return energy(
        np.subtract(x, before[n], dtype=np.result_type(x, "f4")) for n, x in after.items()
    )


def is_version_of(after: Arrays, before: Arrays) -> bool:
    """Something nearer to zero than to the model, such as a gradient, is another thing."""
    return change_energy(after, before) <= energy(after.values())


def are_equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(values, second[name]) for name, values in first.items())


def answered_key(key: str, replied: Sequence[str], requested: Sequence[str]) -> str | None:
    """Return the key of the request's record that a reply's record is a new version of."""
    if key in requested:
        return key
    return requested[0] if len(replied) == len(requested) == 1 else None


def weight_of(content: RecordDict) -> int:
    """Return the bytes of a message's values. Arrays' names and shapes are left out."""
    arrays = [array for record in array_records(content).values() for array in record.values()]
    others = (record for record in content.values() if not isinstance(record, ArrayRecord))
    return sum(map(_weight, arrays)) + sum(record.count_bytes() for record in others)


def _weight(array: Array) -> int:
    if array.stype != SType.NUMPY:
        return len(array.data)
    return len(array.data) - array.data.find(b"\n", 10) - 1  # NumPy's header ends a line
