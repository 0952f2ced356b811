"""A linear code, whose messages can be added under masks (Bonawitz et al., 2019).

All clients give a piece of a tensor the same random rotation, and keep the same share p of its
values. They round those with dither to one step. Only the sum must fit the width, since it is taken
modulo 2^width. The server scales it by 1 / p, so that it is right on average. As in Thrift, a
client takes a little of its error back with each message.

The rotation is new in each round. Under a lasting one, the values that were left out would grow
larger than the others, and wrap around.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from fl_lightning.codecs.backend import Arrays, energy
from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import WireError, decode_count, encode_count, expect_length
from fl_lightning.codecs.thrift.rotations import compiled_kernels, pieces_of, rotate
from fl_lightning.link.rates import EAGERNESS
from fl_lightning.privacy.masks import Vector, zeros
from fl_lightning.seeding import Draw

ROW = np.dtype([("share", "u1"), ("width", "u1"), ("feeds_back", "?"), ("step", "<f4")])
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
        self._pieces, self._key, self.rows = pieces, key, rows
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
        wishes: np.ndarray,
    ) -> Self:
        """`spreads` has the root mean square that each piece of the sum is expected to have.

        `wishes` are rows without their steps, whose widths are the bits beyond the least.
        """
        rounding, rows = clients / 12, wishes.copy()
        least = math.ceil(math.log2(2 * _REACH * math.sqrt(_LEAST_VARIANCE * rounding)))
        rows["width"] = widths = np.minimum(least + wishes["width"], MAX_BITS)
        deviations = 2.0 ** (widths - 1) / (_REACH * headroom(widths - least))
        rows["step"] = spreads / np.sqrt(deviations**2 - rounding)
        rows["share"][rows["step"] == 0] = 0
        return cls(pieces, key & 0xFFFFFFFF, rows)

    def to_bytes(self) -> bytes:
        return encode_count(self._key) + self.rows.tobytes()

    @classmethod
    def from_bytes(cls, pieces: Sequence[Piece], data: bytes) -> Self:
        expect_length(data, 4 + ROW.itemsize * len(pieces), "the plan of a sum")
        rows = np.frombuffer(data, ROW, offset=4)
        has_step = (rows["step"] > 0) | (rows["share"] == 0)
        if not (has_step & (rows["width"] >= 1) & (rows["width"] <= MAX_BITS)).all():
            raise WireError("the plan of a sum is damaged")
        return cls(pieces, decode_count(data[:4]), rows)

    @np.errstate(invalid="ignore")  # a change that has diverged only wraps around
    def encode(self, change: Arrays, error: Arrays, weight: float, client: int) -> Vector:
        """Return the code of `weight` times a change, and turn that into the client's next error.

        Both have flat float32 arrays.
        """
        vector = zeros(self.lengths)
        for number, (piece, row) in enumerate(zip(self._pieces, self.rows, strict=True)):
            values, width = change[piece.name][piece.place], self._widths[number]
            past = error[piece.name][piece.place] if piece.name in error else np.float32(0)
            missed = values + past
            if row["share"]:
                back = EAGERNESS["uplink"] * int(row["feeds_back"]) * int(row["share"]) / 255
                rotated = rotate(values + back * past, [self._key, number], self._kernels)
                unit, dither = np.float32(row["step"] / weight), self._dither(number, client)
                codes = np.rint(rotated[self._kept(number)] / unit + dither)
                vector[width][self._places[number]] = codes.astype(np.int64) & 2**width - 1
                missed -= self._restored(number, (codes - dither) * unit)
            values[:] = missed if row["feeds_back"] else 0
        return vector

    def decode(
        self, total: Vector, clients: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray, float]]:
        """Yield the number of each piece that was sent, its sum, and the spread of the true sum."""
        for number in np.flatnonzero(self.rows["share"]).tolist():
            row, modulus = self.rows[number], 2 ** self._widths[number]
            codes = total[self._widths[number]][self._places[number]].astype(np.float32)
            dither = sum(self._dither(number, client) for client in clients)
            codes -= modulus * np.rint((codes - dither) / modulus)
            codes -= dither
            square = energy(codes) / len(codes)
            spread = float(row["step"]) * math.sqrt(max(square - len(clients) / 12, square / 4))
            yield number, self._restored(number, codes * row["step"]), spread

    def _kept(self, number: int) -> np.ndarray:
        """Return the places of the rotated values that are sent: a stretch from a random start."""
        length, own = self._pieces[number].length, self._places[number]
        return (
            np.arange(own.stop - own.start) + Draw(self._key, "start", number).key % length - length
        )

    def _dither(self, number: int, client: int) -> np.ndarray:
        """The server subtracts it again, which halves the noise of stochastic rounding."""
        count = self._places[number].stop - self._places[number].start
        raw = np.random.PCG64([self._key, number, client, 1]).random_raw(math.ceil(count / 4))
        return np.asarray(raw.astype("<u8", copy=False).view("<i2")[:count] * np.float32(2**-16))

    def _restored(self, number: int, values: np.ndarray) -> np.ndarray:
        rotated = np.zeros(self._pieces[number].length, np.float32)
        rotated[self._kept(number)] = values * np.float32(len(rotated) / len(values))
        return rotate(rotated, [self._key, number], self._kernels, backwards=True)


# Numbers that are summed without loss, as words of 64 bits.


def rounded_up(sizes: np.ndarray) -> np.ndarray:
    """Return sizes that a word holds exactly, and of which only zero is zero."""
    return np.asarray(np.ceil(sizes * _FRACTION) / _FRACTION)


def largest_size(clients: int) -> float:
    return 2.0**63 / _FRACTION / clients


def write_sizes(sizes: np.ndarray, clients: int) -> np.ndarray:
    """Return a word for each size, which is half of what `write_numbers` takes."""
    return np.asarray(np.minimum(sizes, largest_size(clients)) * _FRACTION, np.uint64)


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
