"""Top-k sparsification: the largest values of a tensor, and where they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    backend_of,
)
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.codes import expand, squeeze
from fl_lightning.codecs.packing import pack, packed_length, position_bits, unpack
from fl_lightning.codecs.payload import WireError, decode_plain, encode_plain


@dataclass(frozen=True)
class TopK(ArrayCodec):
    """The values as float32, then their positions: as a list or a mask, whichever is shorter."""

    fraction: float
    entropy: bool = False
    dense_up_to: int = 0

    def encode(self, tensor: Array, generator: Any) -> bytes:
        backend, values = backend_of(tensor), tensor.reshape(-1)
        count = len(values)
        if count <= self.dense_up_to:
            return encode_plain(values)
        positions = backend.largest(abs(values), self._kept(count))
        mask = backend.empty(count, "uint8")
        mask[:] = 0
        mask[positions] = 1
        places = pack(positions, position_bits(count)) if self._listed(count) else pack(mask, 1)
        header = encode_plain(values[positions])
        if self.entropy:
            places = min(places, squeeze(mask, 1, header=header), key=len)
        return header + places

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        count = math.prod(shape)
        is_dense = count <= self.dense_up_to
        kept = count if is_dense else self._kept(count)
        header = data if is_dense else data[: 4 * kept]
        values = decode_plain(header, [kept])
        if not np.isfinite(values).all():
            raise WireError("the values are damaged")
        if is_dense:
            return backend.array(values).reshape(tuple(shape))
        positions = self._positions(data[4 * kept :], count, header)
        if len(positions) != kept or positions[-1] >= count or (np.diff(positions) <= 0).any():
            raise WireError("the positions are damaged")
        dense = backend.empty(count, "float32")
        dense[:] = 0
        dense[backend.array(positions)] = backend.array(values)
        return dense.reshape(tuple(shape))

    def _positions(self, data: bytes, count: int, header: bytes) -> Array:
        listed = self._listed(count)
        layout = (self._kept(count), position_bits(count)) if listed else (count, 1)
        if self.entropy and len(data) < packed_length(*layout):
            return np.flatnonzero(expand(data, count, 1, header=header))
        codes = unpack(data, *layout)
        return codes.astype(np.int64) if listed else np.flatnonzero(codes.view(bool))

    def _kept(self, count: int) -> int:
        return math.ceil(Fraction(str(self.fraction)) * count)  # 0.07 × 100 is 7, not a hair more

    def _listed(self, count: int) -> bool:
        return self._kept(count) * position_bits(count) < count
