"""Thrift's codec: any tensors at any number of bits a value, with an error that is zero on average.

A random rotation, which both sides draw from one key, makes a tensor's values Gaussian whatever
they were. The trellis code turns them into signs, and one scale restores their size. Above half a
bit a value, further passes code what the ones before have missed. A long tensor is cut into pieces,
and each is coded by itself.

The bytes are each tensor's rate, each piece's scales, the bits of all passes, and a CRC-32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import Arrays, energy, inner
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.entropy import seal, unseal
from fl_lightning.codecs.payload import expect_length
from fl_lightning.codecs.thrift import trellis
from fl_lightning.codecs.thrift.rotations import compiled_kernels, pieces_of, rotate
from fl_lightning.machine import usable_cpus

MOST_A_PASS = 0.53
"""Above this, two passes at half the rate leave less error than one."""
MOST_BITS = 12.0
_EFFICIENCY = 0.88
"""The share of the trellis code's bits that an ideal code would need for the same error."""
_FEWEST_BITS = 16
"""With a bit or two, the signs may barely overlap the values, and the unbiased scale explodes."""
_VALUES_A_THREAD, _MOST_THREADS = 2**19, 8
_RATE_UNIT = 2**21
_RATES = (0, *(round(1024 * 2 ** (i % 16 / 16)) << i // 16 for i in range(255)))
"""What each byte stands for, in whole `_RATE_UNIT`s, so that all machines count the same bits."""
_SCALE_STEPS, _RATIO_STEPS = 128, 16
"""The steps to an octave of a piece's first scale, and of each later one's ratio to it."""


def conveyed(bits: float) -> float:
    """Return the share of a decoded message's energy that is the true change. The rest is noise."""
    return float(1 - 2 ** (-2 * _EFFICIENCY * bits))


def noise_at(bits: float) -> float:
    """Return the energy of a message's noise, over that of the change."""
    return 1 / conveyed(bits) - 1


def bits_for(noise: float) -> float:
    """Undo `noise_at`."""
    return min(MOST_BITS, math.log2(1 + 1 / max(noise, 1e-12)) / (2 * _EFFICIENCY))


def rate_byte(bits: float) -> int:
    """Return the byte of the nearest rate, in sixteenths of an octave."""
    return max(1, 1 + round(16 * (math.log2(min(bits, MOST_BITS)) + 11))) if bits > 0 else 0


def rate_of(byte: int) -> float:
    return _RATES[byte] / _RATE_UNIT


@dataclass
class _Piece:
    """A stretch of a tensor, and its code."""

    values: np.ndarray
    seed: list[int]
    passes: int
    length: int
    """The bits of each pass."""
    bits: list[np.ndarray] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)

    def signs(self, number: int, kernels: ModuleType | None) -> np.ndarray:
        return np.asarray((kernels or trellis).signs_of(self.bits[number], len(self.values)))

    def pattern(self, number: int, kernels: ModuleType | None) -> np.ndarray:
        """Return what a pass adds to the decoded values."""
        signs = self.signs(number, kernels)
        pattern = rotate(signs, [*self.seed, number], kernels, backwards=True)
        pattern *= np.float32(self.scales[number])
        return pattern


@dataclass(frozen=True)
class Thrift(ModelCodec):
    """`context.rates` gives each tensor's bits a value. One that it leaves out gets `bits`."""

    bits: float = 0.45

    is_separable = has_rates = True

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[bytes, Any]:
        rates = bytes(
            rate_byte(context.rates.get(name, self.bits)) if values.any() else 0
            for name, values in change.items()
        )
        pieces = list(_pieces(change, rates, context.key))
        if kernels := compiled_kernels():
            _for_each(lambda piece: _search([piece], kernels), pieces)
        else:
            _search(pieces, None)
        bits = np.concatenate([np.zeros(0, np.uint8), *(b for each in pieces for b in each.bits)])
        scales = b"".join(_write_scales(piece.scales) for piece in pieces)
        return seal(rates + scales + np.packbits(bits).tobytes(), _layout(context)), state

    def decode(self, payload: bytes, state: Any, context: Context) -> tuple[Arrays, Any]:
        data = unseal(payload, _layout(context))
        change = {name: np.zeros(shape, np.float32) for name, shape in context.spec.shapes.items()}
        pieces, at = list(_pieces(change, data[: len(change)], context.key)), len(change)
        start = at + sum(1 + piece.passes for piece in pieces)
        count = sum(piece.passes * piece.length for piece in pieces)
        expect_length(data, start + math.ceil(count / 8), "Thrift's code")
        bits = np.unpackbits(np.frombuffer(data, np.uint8, offset=start))
        kernels = compiled_kernels()
        for piece in pieces:
            piece.scales = _read_scales(data[at : (at := at + 1 + piece.passes)])
            own, bits = np.split(bits, [piece.passes * piece.length])
            piece.bits = np.split(own, piece.passes)

        def add_up(piece: _Piece) -> None:
            for number in range(piece.passes):
                piece.values += piece.pattern(number, kernels)

        _for_each(add_up, pieces)
        return change, state


def _layout(context: Context) -> tuple[int, ...]:
    """Return all that a reader must agree on."""
    return context.key, *map(math.prod, context.spec.shapes.values())


def _pieces(change: Arrays, rates: bytes, key: int) -> Iterator[_Piece]:
    """Yield views of the tensors that have a rate."""
    for number, (values, byte) in enumerate(zip(change.values(), rates, strict=True)):
        flat = values.reshape(-1)
        for place in pieces_of(len(flat)) if byte else ():
            count = place.stop - place.start
            total, fewest = _RATES[byte] * count // _RATE_UNIT, min(count, _FEWEST_BITS)
            passes = max(1, min(math.ceil(rate_of(byte) / MOST_A_PASS), round(total / fewest)))
            length = min(count, max(fewest, total // passes))
            yield _Piece(flat[place], [key, number, place.start], passes, length)


def _for_each(work: Callable[[_Piece], None], pieces: Sequence[_Piece]) -> None:
    """Use as many threads as pay. Their number changes no byte."""
    threads = min(_MOST_THREADS, sum(len(piece.values) for piece in pieces) // _VALUES_A_THREAD)
    if threads < 2 or (threads := min(threads, usable_cpus())) < 2:
        list(map(work, pieces))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, pieces))


def _search(pieces: Sequence[_Piece], kernels: ModuleType | None) -> None:
    """Find the pieces' bits and scales. Without kernels, it pays to search many side by side."""
    sizes = [math.sqrt(energy(piece.values) / len(piece.values)) or 1 for piece in pieces]
    missing = {i: piece.values / np.float32(sizes[i]) for i, piece in enumerate(pieces)}
    for number in range(max((piece.passes for piece in pieces), default=0)):
        rotated = {i: rotate(x, [*pieces[i].seed, number], kernels) for i, x in missing.items()}
        vectors, lengths = list(rotated.values()), [pieces[i].length for i in rotated]
        found = (
            map(kernels.best_bits, vectors, lengths)
            if kernels
            else trellis.best_bits(vectors, lengths)
        )
        for (i, vector), bits in zip(rotated.items(), found, strict=True):
            piece = pieces[i]
            piece.bits.append(bits)
            closest = max(0, inner(vector, piece.signs(number, kernels)) / len(vector))
            # Later passes must make up for the rounding of this scale too.
            piece.scales = _read_scales(_write_scales([*piece.scales, closest]))
            if number + 1 < piece.passes:
                missing[i] -= piece.pattern(number, kernels)
                continue
            # The closest result is short by the share that it misses. Stretching unbiases it.
            overlap = 1 - energy(missing.pop(i)) / len(vector) + closest * piece.scales[-1]
            piece.scales = [scale * sizes[i] / max(overlap, 1e-6) for scale in piece.scales]


def _write_scales(scales: Sequence[float]) -> bytes:
    """Write the first's logarithm in two bytes, and that of each later one's ratio in one."""
    first = 2**15 + round(_SCALE_STEPS * math.log2(scales[0])) if scales[0] else 0
    ratios = (math.log2(scales[0] / scale) if scale and first else 99 for scale in scales[1:])
    later = (min(255, max(0, round(_RATIO_STEPS * (ratio + 1)))) for ratio in ratios)
    return first.to_bytes(2, "little") + bytes(later)


def _read_scales(data: bytes) -> list[float]:
    steps = int.from_bytes(data[:2], "little")
    first = 2 ** ((steps - 2**15) / _SCALE_STEPS) if steps else 0.0
    return [first, *(first * 2 ** (1 - byte / _RATIO_STEPS) * (byte < 255) for byte in data[2:])]
