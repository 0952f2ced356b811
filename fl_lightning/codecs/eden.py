"""EDEN (Vargaftik et al., 2022): rotate, quantize for a Gaussian, and scale away the bias."""

import io
import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fl_lightning.codecs.backend import Arrays, energy, inner
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.packing import pack, packed_length, unpack
from fl_lightning.codecs.payload import decode_number, encode_number, expect_length
from fl_lightning.codecs.thrift.rotations import compiled_kernels, pieces_of, rotate

_FEWEST_CODED = 16
"""With fewer values, the levels may barely overlap them, and the unbiased scale explodes."""


@dataclass(frozen=True)
class Eden(ModelCodec):
    """A tensor x is sent as S and Q(Rx), where S = ‖x‖² / ⟨Rx, Q(Rx)⟩, and decodes to S·R⁻¹Q(Rx).

    At a fractional rate, a share of the rotated values gets one bit more than the rest. The
    rotation is random, so the first values are as good as a random share. A long tensor is coded
    in pieces, as in the authors' own code.
    """

    bits: Annotated[
        float, Field(ge=0.02, le=8, description="Bits a value, 0.02 to 8, fractions included.")
    ] = 1.0

    is_separable = True

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[dict[str, bytes], Any]:
        payload = {}
        for number, (name, tensor) in enumerate(change.items()):
            flat = tensor.reshape(-1)
            payload[name] = b"".join(
                self._encode(flat[piece], [context.key, number, piece.start])
                for piece in pieces_of(len(flat))
            )
        return payload, state

    def _encode(self, values: np.ndarray, seed: list[int]) -> bytes:
        deviation = math.sqrt(energy(values) / len(values))
        # One rotation leaves a sparse vector far from Gaussian.
        rotated = values / np.float32(deviation or 1)
        for turn in (0, 1):
            rotated = rotate(rotated, [*seed, turn], compiled_kernels())
        data, overlap = b"", 0.0
        for share, bits in self._shares(len(values)):
            levels = lloyd_max_levels(bits)
            codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, rotated[share])
            overlap += inner(rotated[share], levels[codes])
            data += pack(codes, bits)
        return encode_number(overlap and deviation * len(values) / overlap) + data

    def decode(self, payload: dict[str, bytes], state: Any, context: Context) -> tuple[Arrays, Any]:
        change = {}
        for number, (name, shape) in enumerate(context.spec.shapes.items()):
            stream, flat = io.BytesIO(payload[name]), np.zeros(math.prod(shape), np.float32)
            for piece in pieces_of(len(flat)):
                scale, values = decode_number(stream.read(4)), flat[piece]
                for share, bits in self._shares(len(values)):
                    count = share.stop - share.start
                    codes = unpack(stream.read(packed_length(count, bits)), count, bits)
                    values[share] = lloyd_max_levels(bits)[codes]
                for turn in (1, 0):
                    seed = [context.key, number, piece.start, turn]
                    values = rotate(values, seed, compiled_kernels(), backwards=True)
                flat[piece] = values * scale
            expect_length(payload[name], stream.tell(), f"the codes of {name}")
            change[name] = flat.reshape(shape)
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
