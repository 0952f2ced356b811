"""The server's record of one client's own copy of the model, in a file of about two bytes a value.

Values that are still the first model's are left out. The rest lie on a coarse grid, so their bytes
deflate well once they are sorted by their place in the float. The copy comes back exactly. Its
error need not, and is kept as small whole numbers.
"""

import math
import os
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fl_lightning.codecs.backend import Arrays, backend_of, to_numpy
from fl_lightning.codecs.trees import dump_tree, load_tree

COPIES = "fl-lightning/copies"
"""The entry of a strategy's state whose files a checkpoint takes one by one, by client."""


class Copy(NamedTuple):
    version: int
    weights: Arrays
    error: Arrays
    """That version of the target less `weights`."""


class StoredCopy:
    """The file goes when this object does."""

    def __init__(self, version: int, data: bytes, folder: Path | None) -> None:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix="fl-lightning-copy-", dir=folder)
        self.version, self.path = version, Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)

    @classmethod
    def of(cls, copy: Copy, origin: Arrays, precision: float, folder: Path | None) -> Self:
        """`precision` is the error's step, over its root mean square."""
        weights = {n: _pack(to_numpy(x), to_numpy(origin[n])) for n, x in copy.weights.items()}
        error = {name: _quantize(to_numpy(x), precision) for name, x in copy.error.items()}
        return cls(copy.version, dump_tree([weights, error]), folder)

    def read(self, origin: Arrays, *, with_error: bool = True) -> Copy:
        packed, steps = load_tree(self.path.read_bytes())
        backend = backend_of(next(iter(origin.values())))
        weights = {n: backend.array(_unpack(packed[n], to_numpy(x))) for n, x in origin.items()}
        error = {
            name: backend.array(_dequantize(*steps[name]).reshape(origin[name].shape))
            for name in (steps if with_error else ())
        }
        return Copy(self.version, weights, error)


def _deflate(*pieces: Any) -> bytes:
    """Matching anything but runs would be ten times slower, and gain nothing on noise."""
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])


def _pack(values: np.ndarray, first: np.ndarray) -> bytes:
    has_moved = (values != first).reshape(-1)
    planes = values.reshape(-1)[has_moved].view(np.uint8).reshape(-1, values.itemsize).T
    return _deflate(np.packbits(has_moved), *(plane.tobytes() for plane in planes))


def _unpack(packed: bytes, first: np.ndarray) -> np.ndarray:
    data, values = np.frombuffer(zlib.decompress(packed), np.uint8), first.flatten()
    has_moved = np.unpackbits(data, count=values.size).view(bool)
    planes = data[math.ceil(values.size / 8) :].reshape(values.itemsize, -1)
    values[has_moved] = np.stack(list(planes), axis=1).reshape(-1).view(values.dtype)
    return values.reshape(first.shape)


def _quantize(error: np.ndarray, precision: float) -> tuple[float, bytes]:
    flat = error.reshape(-1)
    size = math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / max(1, flat.size))
    step = max(precision * size, float(abs(flat).max(initial=0)) / 127, 1e-30)
    return step, _deflate(np.rint(flat / step).astype(np.int8))


def _dequantize(step: float, packed: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), np.int8) * np.float32(step)
