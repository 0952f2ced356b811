"""EDEN (Vargaftik et al., 2022): rotate, quantize for a Gaussian, and scale away the bias."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.hadamard import Rotation
from fl_lightning.codecs.packing import pack, packed_length, unpack
from fl_lightning.codecs.payload import decode_number, encode_number, expect_length

_FEWEST_CODED = 16
"""With fewer values, the levels may barely overlap them, and the unbiased scale explodes."""


@dataclass(frozen=True)
class Eden(ModelCodec):
    """A tensor x is sent as S and Q(Rx), where S = ‖x‖² / ⟨Rx, Q(Rx)⟩, and decodes to S·R⁻¹Q(Rx).

    At a fractional rate, a share of the rotated values gets one bit more than the rest. The
    rotation is random, so the first values are as good as a random share.
    """

    bits: Annotated[
        float, Field(ge=0.02, le=8, description="Bits a value, 0.02 to 8, fractions included.")
    ] = 1.0

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[dict[str, bytes], Any]:
        payload = {}
        for number, (name, tensor) in enumerate(change.items()):
            deviation = math.sqrt(np.square(tensor, dtype=np.float64).mean())
            values = tensor.reshape(-1) / np.float32(deviation or 1)
            rotated = Rotation(len(values), [context.key, number]).forward(values)
            data, overlap = b"", 0.0
            for share, bits in self._shares(len(values)):
                levels = lloyd_max_levels(bits)
                codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, rotated[share])
                overlap += float((rotated[share] * levels[codes]).sum(dtype=np.float64))
                data += pack(codes, bits)
            payload[name] = encode_number(overlap and deviation * len(values) / overlap) + data
        return payload, state

    def decode(self, payload: dict[str, bytes], state: Any, context: Context) -> tuple[Arrays, Any]:
        change = {}
        for number, (name, shape) in enumerate(context.spec.shapes.items()):
            data, count, start = payload[name], math.prod(shape), 4
            rotated = np.zeros(count, np.float32)
            for share, bits in self._shares(count):
                end = start + packed_length(length := share.stop - share.start, bits)
                rotated[share] = lloyd_max_levels(bits)[unpack(data[start:end], length, bits)]
                start = end
            expect_length(data, start, f"the codes of {name}")
            values = Rotation(count, [context.key, number]).backward(rotated)
            change[name] = (values * decode_number(data[:4])).reshape(shape)
        return change, state

    def _shares(self, count: int) -> list[tuple[slice, int]]:
        """Return the stretches of the rotated vector that are coded, each with its width."""
        narrow = math.floor(self.bits)
        wide = math.ceil(round((self.bits - narrow) * count, 6))
        wide = wide if narrow else min(count, max(wide, _FEWEST_CODED))
        shares = [(slice(0, wide), narrow + 1), (slice(wide, count), narrow)]
        return [(share, bits) for share, bits in shares if bits and share.stop > share.start]


@cache
def lloyd_max_levels(bits: int) -> np.ndarray:
    """Return the 2^bits levels with the least squared error for a standard Gaussian."""
    normal, count = NormalDist(), 2**bits
    # With many levels, their best density is that of a Gaussian with three times the variance.
    levels = [math.sqrt(3) * normal.inv_cdf((index + 0.5) / count) for index in range(count)]
    for _ in range(200):
        edges = [-math.inf, *((a + b) / 2 for a, b in pairwise(levels)), math.inf]
        levels = [
            (normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a))
            for a, b in pairwise(edges)
        ]
    return np.array(levels, np.float32)
