"""A linear code, whose messages can be added under masks (Bonawitz et al., 2019).

All clients give a piece of a tensor the same random rotation, and keep the same share of its
values. They round those with dither to one step. Only the sum must fit the width, since it is
taken modulo 2^width. The decoded sum is right on average, unless it has wrapped around.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from fl_lightning.codecs.backend import energy
from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import WireError, decode_count, encode_count, expect_length
from fl_lightning.codecs.thrift.rotations import compiled_kernels, pieces_of, rotate
from fl_lightning.privacy.masks import Vector, zeros

_ROW = np.dtype([("share", "u1"), ("width", "u1"), ("step", "<f4")])
"""How one piece is coded. The share is in 255ths."""
_REACH = 3.2
"""Half the modulus, in standard deviations of the sum. One value in 700 then wraps around."""
_LEAST_VARIANCE = 6
"""Of the sum, over that of all clients' rounding. Bits beyond it are better spent on the share."""
ROUNDING_NOISE = 0.22
"""What rounding and wrapping add at the least width, over the energy of the sum."""
_FEWEST_COMPILED = 2**18
_FRACTION, _NOT_FINITE = 2**32, 2**48


class Piece(NamedTuple):
    name: str
    place: slice
    """In the flattened tensor."""

    @property
    def length(self) -> int:
        return int(self.place.stop - self.place.start)


def pieces_in(shapes: Mapping[str, tuple[int, ...]]) -> list[Piece]:
    return [Piece(n, place) for n, shape in shapes.items() for place in pieces_of(math.prod(shape))]


def headroom(extra_bits: np.ndarray) -> np.ndarray:
    """A third of the bits beyond the least widens the range, and the rest refine the step."""
    return np.asarray(2 ** (extra_bits / 3))


def extra_bits_for(noise: float) -> int:
    """Return the bits beyond the least at which rounding adds no more than this."""
    return max(0, math.ceil(0.75 * math.log2(ROUNDING_NOISE / noise)))


class SummableCode:
    """One round's code. The server lays it out, and sends it to the clients as `to_bytes`."""

    def __init__(self, pieces: Sequence[Piece], key: int, rows: np.ndarray) -> None:
        self._pieces, self._key, self._rows = pieces, key, rows
        self._widths: list[int] = rows["width"].tolist()
        self.lengths = Counter[int]()
        """The values of each width."""
        self._places = []
        for piece, share, width in zip(pieces, rows["share"].tolist(), self._widths, strict=True):
            start = self.lengths[width]
            self.lengths[width] += math.ceil(share * piece.length / 255)
            self._places.append(slice(start, self.lengths[width]))
        self.lengths = +self.lengths
        is_large = sum(piece.length for piece in pieces) >= _FEWEST_COMPILED
        self._kernels = compiled_kernels() if is_large else None

    @classmethod
    def fitted(
        cls,
        pieces: Sequence[Piece],
        key: int,
        clients: int,
        spreads: np.ndarray,
        shares: np.ndarray,
        extra_bits: np.ndarray,
    ) -> Self:
        """`spreads` has the root mean square that each piece of the sum is expected to have."""
        rounding = clients / 12
        least = math.ceil(math.log2(2 * _REACH * math.sqrt(_LEAST_VARIANCE * rounding)))
        rows = np.zeros(len(pieces), _ROW)
        rows["width"] = widths = np.minimum(least + extra_bits, MAX_BITS)
        deviations = 2.0 ** (widths - 1) / (_REACH * headroom(widths - least))
        rows["step"] = spreads / np.sqrt(deviations**2 - rounding)
        rows["share"] = np.where(rows["step"] > 0, np.ceil(255 * shares), 0)
        return cls(pieces, key & 0xFFFFFFFF, rows)

    def to_bytes(self) -> bytes:
        return encode_count(self._key) + self._rows.tobytes()

    @classmethod
    def from_bytes(cls, pieces: Sequence[Piece], data: bytes) -> Self:
        expect_length(data, 4 + _ROW.itemsize * len(pieces), "the plan of a sum")
        rows = np.frombuffer(data, _ROW, offset=4)
        has_step = (rows["step"] > 0) | (rows["share"] == 0)
        if not (has_step & (rows["width"] >= 1) & (rows["width"] <= MAX_BITS)).all():
            raise WireError("the plan of a sum is damaged")
        return cls(pieces, decode_count(data[:4]), rows)

    def encode(self, arrays: Mapping[str, np.ndarray], weight: float, client: int) -> Vector:
        """Return the code of `weight` times flat arrays, and leave in them what it has missed."""
        vector = zeros(self.lengths)
        for number, piece, kept in self._sent():
            values, width = arrays[piece.name][piece.place], self._widths[number]
            unit, dither = float(self._rows["step"][number]) / weight, self._dither(number, client)
            rotated = rotate(values, [self._key, number], self._kernels)
            codes = np.rint(rotated[kept] / np.float32(unit) + dither)
            vector[width][self._places[number]] = codes.astype(np.int64) & 2**width - 1
            values -= self._restored(number, kept, (codes - dither) * np.float32(unit))
        return vector

    def decode(
        self, total: Vector, clients: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray, float]]:
        """Yield the number of each piece that was sent, its sum, and the spread of the true sum."""
        for number, _, kept in self._sent():
            step, modulus = float(self._rows["step"][number]), 2 ** self._widths[number]
            codes = total[self._widths[number]][self._places[number]].astype(np.float32)
            dither = np.sum([self._dither(number, client) for client in clients], axis=0)
            codes -= modulus * np.rint((codes - dither) / modulus)
            codes -= dither
            square = energy(codes) / len(codes)
            spread = step * math.sqrt(max(square - len(clients) / 12, square / 4))
            yield number, self._restored(number, kept, codes * np.float32(step)), spread

    def _sent(self) -> Iterator[tuple[int, Piece, np.ndarray]]:
        """Yield each piece with the rotated values that are kept: a stretch from a random start."""
        starts = np.random.PCG64(self._key).random_raw(len(self._pieces)).tolist()
        for number, (piece, place) in enumerate(zip(self._pieces, self._places, strict=True)):
            if count := place.stop - place.start:
                start = starts[number] % piece.length
                yield number, piece, np.arange(start - piece.length, start - piece.length + count)

    def _dither(self, number: int, client: int) -> np.ndarray:
        """The server subtracts it again, which halves the noise of stochastic rounding."""
        count = self._places[number].stop - self._places[number].start
        raw = np.random.PCG64([self._key, number, client, 1]).random_raw(math.ceil(count / 4))
        return np.asarray(raw.astype("<u8", copy=False).view("<i2")[:count] * np.float32(2**-16))

    def _restored(self, number: int, kept: np.ndarray, values: np.ndarray) -> np.ndarray:
        rotated = np.zeros(self._pieces[number].length, np.float32)
        rotated[kept] = values * np.float32(len(rotated) / len(kept))
        return rotate(rotated, [self._key, number], self._kernels, backwards=True)


# Numbers that are summed without loss, as words of 64 bits.


def write_sizes(sizes: np.ndarray, clients: int) -> np.ndarray:
    """Return a word for each size. It is rounded up, so that only zero is zero."""
    return np.asarray(np.ceil(np.minimum(sizes * _FRACTION, 2.0**63 / clients)), np.uint64)


def read_sizes(words: np.ndarray) -> np.ndarray:
    return words / _FRACTION


def write_numbers(numbers: np.ndarray, clients: int) -> np.ndarray:
    """Return a word for each whole part, and one for each fraction. What is too large gives NaN."""
    fits = abs(numbers) < 2.0**62 / clients
    wholes, fractions = np.divmod(np.where(fits, numbers, 0), 1)
    fractions = np.where(fits, np.rint(fractions * _FRACTION), _NOT_FINITE)
    return np.concatenate([wholes, fractions]).astype(np.int64).view(np.uint64)


def read_numbers(words: np.ndarray) -> np.ndarray:
    wholes, fractions = words.reshape(2, -1)
    return np.where(fractions < _NOT_FINITE, wholes.view(np.int64) + fractions / _FRACTION, np.nan)
