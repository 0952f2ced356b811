"""Any tensors at a given number of bits a value, with an error that is zero on average.

A random rotation, which both sides draw from one key, makes each tensor's values Gaussian whatever
they were. The trellis code turns them into signs, and one scale a tensor restores their size.
Above half a bit a value, further passes code what the ones before have missed.

A pass is a byte a tensor for its claim on the bits, a byte a tensor for its scale, then the bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_lightning.wire.payload import WireError
from fl_lightning.wire.trellis import best_bits, signs_of

_MOST_A_PASS = 0.5
_EIGHTHS = (128, 140, 152, 166, 181, 197, 215, 235)
_CLAIMS = (0, *(mantissa << octave for octave in range(32) for mantissa in _EIGHTHS))
"""In proportion to `_size`, but integers, so that all machines share out the same bits."""


def _size(byte: int) -> float:
    """Return what a byte stands for: zero, or 2^-24 to 215 in eighths of an octave."""
    return float(2 ** ((byte - 1) / 8 - 24)) if byte else 0.0


def _nearest_byte(size: float) -> int:
    return min(255, max(0, 1 + round(8 * (math.log2(size) + 24)))) if size > 0 else 0


def share_out(bits: float, counts: Sequence[int], claims: Sequence[int]) -> list[int]:
    """Return each tensor's bits: half of all by its count alone, half by count × claim.

    None gets more than one a value, and a tensor without a claim gets none.
    """
    live = [i for i, claim in enumerate(claims) if claim]
    shares = [
        math.ceil(bits * n / 2) if claim else 0 for n, claim in zip(counts, claims, strict=True)
    ]
    spare = max(0, int(bits * sum(counts[i] for i in live)) - sum(shares))
    demand = sum(counts[i] * claims[i] for i in live)
    for i in sorted(live, key=lambda i: -claims[i]):
        more = min(counts[i] - shares[i], spare * counts[i] * claims[i] // demand)
        shares[i] += more
        spare, demand = spare - more, demand - counts[i] * claims[i]
    return shares


def _hartley(vector: np.ndarray) -> np.ndarray:
    """An orthonormal transform of any length that is its own inverse."""
    half = np.fft.rfft(vector, norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored], dtype=np.float32)


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    # Not `dot`, whose order of summing depends on the number of threads.
    return float((first * second).sum(dtype=np.float64))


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

    def encode(self, vectors: Sequence[np.ndarray], importances: Sequence[float]) -> bytes:
        """A tensor's claim on the bits is its importance times its root mean square."""
        passes, sent = [], [np.zeros(count, np.float32) for count in self.counts]
        for number in range(self._passes):
            missing = [vector - part for vector, part in zip(vectors, sent, strict=True)]
            passes.append(self._encode_pass(missing, importances, number))
            self._add_pass(bytes(passes[-1]), number, sent)
        # The closest result is too short by the share that it misses. Stretch it to be unbiased.
        for i, (vector, part) in enumerate(zip(vectors, sent, strict=True)):
            if (overlap := _inner(vector, part)) > 0:
                stretch, scale = _inner(vector, vector) / overlap, len(vectors) + i
                for data in passes:
                    data[scale] = _nearest_byte(_size(data[scale]) * stretch)
        return b"".join(passes)

    def decode(self, data: bytes) -> tuple[list[np.ndarray], bytes]:
        """Return the vectors, and the bytes that follow theirs."""
        vectors = [np.zeros(count, np.float32) for count in self.counts]
        for number in range(self._passes):
            data = self._add_pass(data, number, vectors)
        return vectors, data

    def _encode_pass(
        self, vectors: Sequence[np.ndarray], importances: Sequence[float], number: int
    ) -> bytearray:
        claims = bytes(
            _nearest_byte(importance * math.sqrt(_inner(vector, vector) / max(1, len(vector))))
            for importance, vector in zip(importances, vectors, strict=True)
        )
        shares = self._shares(claims)
        rotated = [self._rotate(vectors[i], number, i) for i in shares]
        found = best_bits(rotated, list(shares.values()))
        scales = bytearray(len(vectors))
        for i, values, bits in zip(shares, rotated, found, strict=True):
            scales[i] = _nearest_byte(_inner(values, signs_of(bits, len(values))) / len(values))
        packed = np.packbits(np.concatenate(found)).tobytes() if found else b""
        return bytearray(claims + scales + packed)

    def _add_pass(self, data: bytes, number: int, vectors: Sequence[np.ndarray]) -> bytes:
        """Add a pass to `vectors`, and return the bytes that follow it."""
        tensors = len(self.counts)
        shares = self._shares(data[:tensors].ljust(tensors, b"\0"))
        end = 2 * tensors + math.ceil(sum(shares.values()) / 8)
        if len(data) < end:
            raise WireError(f"a pass must take {end} bytes, but {len(data)} arrived")
        bits = np.unpackbits(np.frombuffer(data[2 * tensors : end], np.uint8))
        for i, share in shares.items():
            values = self._rotate(signs_of(bits[:share], self.counts[i]), number, i, back=True)
            values *= _size(data[tensors + i])
            np.add(vectors[i], values, out=vectors[i])
            bits = bits[share:]
        return data[end:]

    def _shares(self, claims: bytes) -> dict[int, int]:
        """Return the bits of each tensor that gets any."""
        shares = share_out(self.bits / self._passes, self.counts, [_CLAIMS[c] for c in claims])
        return {i: share for i, share in enumerate(shares) if share}

    def _rotate(
        self, vector: np.ndarray, number: int, tensor: int, back: bool = False
    ) -> np.ndarray:
        """Flip signs, transform, and flip again, without which the trellis favours some values."""
        # Raw bits, because NumPy keeps those the same in all its versions.
        raw = np.random.PCG64([self.key, number, tensor]).random_raw(math.ceil(len(vector) / 32))
        bits = np.unpackbits(raw.astype("<u8").view(np.uint8), count=2 * len(vector))
        flips = 1 - 2 * bits.view(np.int8).reshape(2, -1)
        return _hartley(vector * flips[int(back)]) * flips[1 - back]
