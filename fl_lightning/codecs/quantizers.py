"""The quantizer of FedPAQ, FedDQ and DAdaQuant, which differ only in their rule for its width."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    backend_of,
)
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.codes import from_codes, read_codes, round_to_codes, write_codes
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import decode_number, encode_number


class Quantizer(ArrayCodec):
    """Unbiased rounding onto 2^bits even levels from a tensor's minimum to its maximum.

    The bytes are the minimum and the maximum as float32, then the codes.
    """

    entropy: bool

    @abstractmethod
    def bits_for(self, span: float) -> int:
        """Return the width for a tensor whose maximum is `span` above its minimum."""

    def bits_in(self, data: bytes) -> int:
        return self.bits_for(self._header(data)[1])

    def encode(self, tensor: Array, generator: Any) -> bytes:
        low, high = backend_of(tensor).extremes(tensor)
        bits = self.bits_for(high - low)
        codes = round_to_codes(tensor, low, high - low or 1, 2**bits - 1, 2**bits - 1, generator)
        header = encode_number(low) + encode_number(high)
        return header + write_codes(codes, bits, self.entropy, header=header)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        low, span = self._header(data)
        bits = self.bits_for(span)
        codes = read_codes(data[8:], math.prod(shape), bits, self.entropy, None, data[:8], backend)
        return from_codes(codes, low, span / (2**bits - 1)).reshape(tuple(shape))

    @staticmethod
    def _header(data: bytes) -> tuple[float, float]:
        low = decode_number(data[:4])
        return low, decode_number(data[4:8]) - low


@dataclass(frozen=True)
class FixedWidth(Quantizer):
    bits: int
    entropy: bool = False

    def bits_for(self, span: float) -> int:
        return self.bits


@dataclass(frozen=True)
class FixedStep(Quantizer):
    """bits = max(1, ⌈log₂(span / step)⌉). Both sides work it out, so it is not sent."""

    step: float
    entropy: bool = False

    def bits_for(self, span: float) -> int:
        return math.ceil(math.log2(min(max(span / self.step, 2), 2**MAX_BITS)))


def at_width(bits: int | str, entropy: bool) -> ArrayCodec:
    """Return the codec for a setting that is a number of bits, or "float32"."""
    return FixedWidth(bits, entropy) if isinstance(bits, int) else Float32()
