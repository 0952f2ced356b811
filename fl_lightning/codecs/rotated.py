"""Any tensors at a given number of bits a value, with an error that is zero on average.

A random rotation, which both sides draw from one key, makes each tensor's values Gaussian whatever
they were. The trellis code turns them into signs, and one scale a tensor restores their size.
Above 0.6 bits a value, further passes code what the ones before have missed.

A pass is a byte a tensor for its claim on the bits, a byte a tensor for its scale, then the bits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.trellis import best_bits, signs_of

_MOST_A_PASS = 0.6
_FEWEST_BITS = 16
"""With a bit or two, the signs may barely overlap the values, and the unbiased scale explodes."""
_EIGHTHS = (128, 140, 152, 166, 181, 197, 215, 235)
_CLAIMS = (0, *(mantissa << octave for octave in range(32) for mantissa in _EIGHTHS))
"""In proportion to `_size`, but integers, so that all machines share out the same bits."""


def _size(byte: int) -> float:
    """Return what a byte stands for: zero, or 2^-24 to 215 in eighths of an octave."""
    return float(2 ** ((byte - 1) / 8 - 24)) if byte else 0.0


def _nearest_byte(size: float) -> int:
    return max(0, 1 + round(8 * (math.log2(min(size, _size(255))) + 24))) if size > 0 else 0


def share_out(bits: float, counts: Sequence[int], claims: Sequence[int]) -> list[int]:
    """Return each tensor's bits: half of all by its count alone, half by count × claim.

    None gets more than one a value, and a tensor without a claim gets none.
    """
    live = [i for i, claim in enumerate(claims) if claim]
    shares = [0] * len(counts)
    for i in live:
        shares[i] = min(counts[i], max(_FEWEST_BITS, math.ceil(bits * counts[i] / 2)))
    spare = max(0, int(bits * sum(counts[i] for i in live)) - sum(shares))
    demand = sum(counts[i] * claims[i] for i in live)
    for i in sorted(live, key=lambda i: -claims[i]):
        more = min(counts[i] - shares[i], spare * counts[i] * claims[i] // demand)
        shares[i] += more
        spare, demand = spare - more, demand - counts[i] * claims[i]
    return shares


def _rotate(vector: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """Flip signs, take the Hartley transform, and flip again. With the rows swapped, undo that.

    Without the second flips, the trellis would favour some values over others.
    """
    half = np.fft.rfft(vector * flips[0], norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored], dtype=np.float32) * flips[1]


def _patterns(
    packed: bytes, shares: Mapping[int, int], flips: Sequence[np.ndarray]
) -> dict[int, np.ndarray]:
    """Return what the bits of each tensor stand for, at a root mean square of 1."""
    bits, patterns = np.unpackbits(np.frombuffer(packed, np.uint8)), {}
    for i, share in shares.items():
        patterns[i] = _rotate(signs_of(bits[:share], flips[i].shape[1]), flips[i][::-1])
        bits = bits[share:]
    return patterns


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    # Not `dot`, whose order of summing depends on the number of threads.
    return float(np.einsum("i,i", first, second))


@dataclass(frozen=True)
class _Pass:
    claims: bytes
    scales: bytearray
    packed: bytes
    patterns: dict[int, np.ndarray]


@dataclass(frozen=True)
class RotatedCode:
    """The code for one message of flat float32 vectors with these `counts`."""

    bits: float
    counts: Sequence[int]
    key: int

    @property
    def layout(self) -> tuple[float, ...]:
        """All that a reader must agree on."""
        return (float(self.bits), self.key, *self.counts)

    @property
    def _passes(self) -> int:
        return math.ceil(self.bits / _MOST_A_PASS)

    def encode(
        self, vectors: Sequence[np.ndarray], importances: Sequence[float]
    ) -> tuple[bytes, list[np.ndarray]]:
        """Return the bytes, and exactly what they decode to.

        A tensor's claim on the bits is its importance times its root mean square.
        """
        passes, missing = [], list(vectors)
        for number in range(self._passes):
            passes.append(latest := self._encode_pass(missing, importances, number))
            for i, pattern in latest.patterns.items():
                missing[i] = missing[i] - _size(latest.scales[i]) * pattern
        # The closest result is too short by the share that it misses. Stretch it to be unbiased.
        for i, (vector, rest) in enumerate(zip(vectors, missing, strict=True)):
            energy = _inner(vector, vector)
            if (overlap := energy - _inner(vector, rest)) > 0:
                for each in passes:
                    each.scales[i] = _nearest_byte(_size(each.scales[i]) * energy / overlap)
        data = b"".join(each.claims + each.scales + each.packed for each in passes)
        return data, self._sum(passes)

    def decode(self, data: bytes) -> tuple[list[np.ndarray], bytes]:
        """Return the vectors, and the bytes that follow theirs."""
        passes, tensors = [], len(self.counts)
        for number in range(self._passes):
            claims = data[:tensors].ljust(tensors, b"\0")
            shares = self._shares(claims)
            end = 2 * tensors + math.ceil(sum(shares.values()) / 8)
            if len(data) < end:
                raise WireError(f"a pass must take {end} bytes, but {len(data)} arrived")
            scales, packed = bytearray(data[tensors : 2 * tensors]), data[2 * tensors : end]
            patterns = _patterns(packed, shares, self._flips(number))
            passes.append(_Pass(claims, scales, packed, patterns))
            data = data[end:]
        return self._sum(passes), data

    def _encode_pass(
        self, vectors: Sequence[np.ndarray], importances: Sequence[float], number: int
    ) -> _Pass:
        claims = bytes(
            _nearest_byte(importance * math.sqrt(_inner(vector, vector) / max(1, len(vector))))
            for importance, vector in zip(importances, vectors, strict=True)
        )
        shares, flips = self._shares(claims), self._flips(number)
        found = best_bits([_rotate(vectors[i], flips[i]) for i in shares], list(shares.values()))
        packed = np.packbits(np.concatenate(found)).tobytes() if found else b""
        scales, patterns = bytearray(len(vectors)), _patterns(packed, shares, flips)
        for i, pattern in patterns.items():
            scales[i] = _nearest_byte(_inner(vectors[i], pattern) / len(pattern))
        return _Pass(claims, scales, packed, patterns)

    def _sum(self, passes: Sequence[_Pass]) -> list[np.ndarray]:
        vectors = [np.zeros(count, np.float32) for count in self.counts]
        for each in passes:
            for i, pattern in each.patterns.items():
                vectors[i] += _size(each.scales[i]) * pattern
        return vectors

    def _shares(self, claims: bytes) -> dict[int, int]:
        """Return the bits of each tensor that gets any."""
        shares = share_out(self.bits / self._passes, self.counts, [_CLAIMS[c] for c in claims])
        return {i: share for i, share in enumerate(shares) if share}

    def _flips(self, number: int) -> list[np.ndarray]:
        """Return two rows of random signs for each tensor."""
        ends = [0, *accumulate(self.counts)]
        # Raw bits, because NumPy keeps those the same in all its versions.
        raw = np.random.PCG64([self.key, number]).random_raw(math.ceil(ends[-1] / 32))
        bits = np.unpackbits(raw.astype("<u8").view(np.uint8), count=2 * ends[-1])
        signs = 1 - 2 * bits.view(np.int8).reshape(2, -1)
        return [signs[:, start:end] for start, end in pairwise(ends)]
