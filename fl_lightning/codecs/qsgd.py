"""QSGD (Alistarh et al., 2017): unbiased rounding to multiples of a bucket's L2 norm over s."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    backend_of,
)
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.codes import read_codes, round_to_codes, write_codes
from fl_lightning.codecs.packing import padded_rows
from fl_lightning.codecs.payload import WireError, decode_plain, encode_plain


@dataclass(frozen=True)
class QSGD(ArrayCodec):
    """Each bucket's norm as float32, then for each value s plus its signed level."""

    bits: int
    bucket: int | Literal["tensor"]
    entropy: bool = False

    @property
    def levels(self) -> int:
        """s: with a sign, the levels 0 to s fit into `bits`."""
        return int(2 ** (self.bits - 1) - 1)

    def encode(self, tensor: Array, generator: Any) -> bytes:
        backend, values = backend_of(tensor), tensor.reshape(-1)
        rows = padded_rows(values, self._width(len(values)))
        norms = backend.row_norms(rows)
        shares = (rows / (norms + (norms == 0))).reshape(-1)[: len(values)].clip(-1, 1)
        codes = round_to_codes(shares, -1, 2, 2 * self.levels, 2 * self.levels, generator)
        header = encode_plain(norms)
        return header + write_codes(codes, self.bits, self.entropy, header=header)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        count = math.prod(shape)
        width = self._width(count)
        buckets = math.ceil(count / width)
        header = data[: 4 * buckets]
        norms = decode_plain(header, [buckets, 1])
        codes = read_codes(
            data[4 * buckets :], count, self.bits, self.entropy, None, header, backend
        )
        if not np.isfinite(norms).all() or (norms < 0).any() or codes.max() > 2 * self.levels:
            raise WireError("the norms or levels are damaged")
        rows = padded_rows(backend.astype(codes, "float32"), width)
        rows -= self.levels
        rows *= backend.array(norms) / self.levels
        return rows.reshape(-1)[:count].reshape(tuple(shape))

    def _width(self, count: int) -> int:
        return count if self.bucket == "tensor" else min(self.bucket, count)
