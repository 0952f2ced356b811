"""A payload is named byte strings. The sum of their lengths is all that the meter counts.

A part is named ``kind`` or ``kind/tensor``. Names and shapes travel free, so they never depend on
the data, and each side knows from its own model how long a part must be.
"""

import math
import struct
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Arrays,
    Backend,
    backend_of,
    is_floating,
    is_tensor,
    to_numpy,
)

Payload = dict[str, bytes]


class WireError(ValueError):
    """A payload is not what its reader expects."""


def part(payload: Payload, name: str) -> bytes:
    if name not in payload:
        raise WireError(f"the payload lacks its part {name}")
    return payload[name]


def size_of(payload: Payload) -> int:
    return sum(map(len, payload.values()))


def expect_length(data: bytes, length: int, what: str) -> None:
    if len(data) != length:
        raise WireError(f"{what} must take {length} bytes, but {len(data)} arrived")


def encode_count(value: int) -> bytes:
    return struct.pack("<I", value)


def decode_count(data: bytes) -> int:
    expect_length(data, 4, "a count")
    return int(struct.unpack("<I", data)[0])


def encode_number(value: float) -> bytes:
    return struct.pack("<f", value)


def decode_number(data: bytes) -> float:
    expect_length(data, 4, "a number")
    value = float(struct.unpack("<f", data)[0])
    if not math.isfinite(value):
        raise WireError(f"a number arrived as {value}")
    return value


def _plain_dtype(like: Array) -> str:
    """A tensor travels as float32 or int32, and a NumPy array in its own type."""
    if is_tensor(like):
        return "float32" if is_floating(like) else "int32"
    return str(like.dtype.name)


def encode_plain(values: Array) -> bytes:
    """Return the values in row-major order."""
    backend = backend_of(values)
    values = backend.astype(values, _plain_dtype(values))
    return to_numpy(values if backend.is_host else backend.array(values)).tobytes()


def plain_view(data: bytes, shape: Sequence[int], dtype: str = "float32") -> np.ndarray:
    """Return the values where they lie, and so read-only."""
    length = np.dtype(dtype).itemsize * math.prod(shape)
    if len(data) != length:
        expect_length(data, length, f"a tensor of shape {tuple(shape)}")
    return np.ndarray(shape, dtype, data)


def decode_plain(
    data: bytes, shape: Sequence[int], dtype: str = "float32", backend: Backend = NUMPY
) -> Array:
    """`backend` must be on the host."""
    view = plain_view(data, shape, dtype)
    # Copied into the backend's own memory: some kernels round differently at another alignment.
    values = backend.empty(view.size, dtype).reshape(view.shape)
    to_numpy(values)[...] = view
    return values


def plain_size(tensors: Mapping[str, Array]) -> int:
    """Return the bytes that `write_plain` makes of these tensors."""
    return sum(4 * t.numel() if is_tensor(t) else t.nbytes for t in tensors.values())


def write_plain(tensors: Mapping[str, Array], names: Iterable[str] | None = None) -> Payload:
    """Return one uncompressed part for each tensor, or for each of `names`."""
    chosen = tensors if names is None else names
    return {f"plain/{name}": encode_plain(tensors[name]) for name in chosen}


def read_plain(
    payload: Payload, like: Mapping[str, Array], names: Iterable[str] | None = None
) -> Arrays:
    """Undo `write_plain`, taking shapes and types from `like`. The result is on the host."""
    tensors = {}
    for name in like if names is None else names:
        data, own = part(payload, f"plain/{name}"), like[name]
        values = decode_plain(data, own.shape, _plain_dtype(own), backend_of(own).host)
        tensors[name] = values.to(own.dtype) if is_tensor(own) else values
    return tensors


def borrow_plain(
    payload: Payload, like: Mapping[str, Array], names: Iterable[str] | None = None
) -> Arrays:
    """Do `read_plain` for a reader that only copies or sums the result, and never writes to it.

    Tensors then stay in the payload's memory. NumPy arrays are copied, since users get them.
    """
    if not any(map(is_tensor, like.values())):
        return read_plain(payload, like, names)
    import torch

    tensors = {}
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        for name in like if names is None else names:
            data, own = part(payload, f"plain/{name}"), like[name]
            values = torch.from_numpy(plain_view(data, own.shape, _plain_dtype(own)))
            tensors[name] = values.to(own.dtype)
    return tensors


def checksum(tensors: Mapping[str, Array]) -> bytes:
    """Return the CRC-32 of the tensors' plain encoding, in the order of their names."""
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(encode_plain(tensors[name]), value)
    return encode_count(value)


def write_mask(mask: np.ndarray) -> bytes:
    """Return no bytes for a mask that is all false, else its bits, deflated if that is shorter."""
    if not mask.any():
        return b""
    packed = np.packbits(mask).tobytes()
    return min(packed, zlib.compress(packed, wbits=-15), key=len)


def read_mask(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    length = -(-count // 8)
    try:
        if len(data) < length:
            data = zlib.decompress(data, wbits=-15) if data else bytes(length)
    except zlib.error as error:
        raise WireError("a mask is damaged") from error
    if len(data) != length:
        raise WireError("a mask is damaged")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).view(bool).reshape(shape)
