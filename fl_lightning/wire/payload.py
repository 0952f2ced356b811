"""A payload is named byte strings. The sum of their lengths is all that the meter counts.

A part is named ``kind`` or ``kind/tensor``. Names and shapes travel free, so they never depend on
the data, and each side knows from its own model how long a part must be.
"""

import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

Payload = dict[str, bytes]
Tensors = dict[str, Tensor]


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


def encode_plain(tensor: Tensor) -> bytes:
    """Return 4 bytes a value, in row-major order: float32, or int32 for an integer tensor."""
    dtype = torch.float32 if tensor.is_floating_point() else torch.int32
    return tensor.detach().to(dtype).contiguous().cpu().numpy().tobytes()


def decode_plain(data: bytes, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    expect_length(data, 4 * math.prod(shape), f"a tensor of shape {tuple(shape)}")
    values = np.frombuffer(data, "<f4" if dtype.is_floating_point else "<i4")
    # Copied into torch's own memory: some kernels round differently at another alignment.
    tensor = torch.empty(len(values), dtype=torch.float32 if dtype.is_floating_point else dtype)
    tensor.numpy()[:] = values
    return tensor.to(dtype).reshape(tuple(shape))


def plain_size(tensors: Mapping[str, Tensor]) -> int:
    """Return the bytes that `write_plain` makes of these tensors."""
    return 4 * sum(tensor.numel() for tensor in tensors.values())


def write_plain(tensors: Mapping[str, Tensor], names: Iterable[str] | None = None) -> Payload:
    """Return one uncompressed part for each tensor, or for each of `names`."""
    chosen = tensors if names is None else names
    return {f"plain/{name}": encode_plain(tensors[name]) for name in chosen}


def read_plain(
    payload: Payload, like: Mapping[str, Tensor], names: Iterable[str] | None = None
) -> Tensors:
    """Undo `write_plain`, taking shapes and types from `like`."""
    return {
        name: decode_plain(part(payload, f"plain/{name}"), like[name].shape, like[name].dtype)
        for name in (like if names is None else names)
    }


def checksum(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the CRC-32 of the tensors' plain encoding, in the order of their names."""
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(encode_plain(tensors[name]), value)
    return encode_count(value)
