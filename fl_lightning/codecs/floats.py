"""Values as floats of 32 or 16 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import NUMPY, Array, Backend, to_numpy
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.payload import (
    WireError,
    decode_plain,
    encode_plain,
    expect_length,
)


@dataclass(frozen=True)
class Float32(ArrayCodec):
    def encode(self, tensor: Array, generator: Any) -> bytes:
        return encode_plain(tensor)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        return backend.array(decode_plain(data, shape, "float32", backend.host))


@dataclass(frozen=True)
class Float16(ArrayCodec):
    """IEEE half precision, rounded to the nearest."""

    def encode(self, tensor: Array, generator: Any) -> bytes:
        with np.errstate(over="ignore"):
            halves = to_numpy(tensor).astype("<f2")
        if not np.isfinite(halves).all():
            raise FloatingPointError("a change is too large for float16; use the codec bfloat16")
        return halves.tobytes()

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        return backend.array(_finite(_halves(data, shape, "<f2").astype(np.float32)))


@dataclass(frozen=True)
class BFloat16(ArrayCodec):
    """The upper half of a float32, rounded to the nearest and on a tie to the even."""

    def encode(self, tensor: Array, generator: Any) -> bytes:
        bits = to_numpy(tensor).reshape(-1).view(np.uint32)
        return bytes(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes())

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        bits = _halves(data, shape, "<u2").astype(np.uint32)
        bits <<= 16
        return backend.array(_finite(bits.view(np.float32)))


def _halves(data: bytes, shape: Sequence[int], dtype: str) -> np.ndarray:
    expect_length(data, 2 * math.prod(shape), f"a tensor of shape {tuple(shape)}")
    return np.frombuffer(data, dtype).reshape(shape)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise WireError("the values are damaged")
    return values
