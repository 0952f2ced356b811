"""Random rotations: flip signs, take an orthogonal transform, and flip again.

Each transform is its own inverse, so the same call with the two flips swapped undoes a rotation.
Without the second flips, the trellis would favour some values over others.
"""

import importlib
import math
from collections.abc import Sequence
from functools import cache, reduce
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType

import numpy as np

BLOCKS = tuple(2**power for power in range(16, 10, -1))
"""The lengths that the Hadamard transform takes. The longest still fits the CPU's cache."""


@cache
def compiled_kernels() -> ModuleType | None:
    """Return None on a device without numba, where NumPy does the same work more slowly."""
    return importlib.import_module("fl_lightning.codecs.kernels") if find_spec("numba") else None


class Rotations:
    """One for each of several vectors. With `has_blocks`, those of a block's length are fast."""

    def __init__(self, seed: Sequence[int], lengths: Sequence[int], *, has_blocks: bool) -> None:
        self._seed, self._blocks = seed, BLOCKS if has_blocks else ()
        self._ends = [0, *accumulate(0 if n in self._blocks else n for n in lengths)]
        self._bytes = _random_bytes(seed, 2 * self._ends[-1])

    def apply(self, number: int, vector: np.ndarray, *, backwards: bool = False) -> np.ndarray:
        order = -1 if backwards else 1
        if len(vector) in self._blocks:
            flips = _random_bytes([*self._seed, 1 + number], 2 * len(vector)).reshape(2, -1)
            return hadamard(vector, *flips[::order])
        starts = self._ends[number], self._ends[-1] + self._ends[number]
        return hartley(vector, *(self._signs(start, len(vector)) for start in starts[::order]))

    def _signs(self, start: int, count: int) -> np.ndarray:
        bits = np.unpackbits(self._bytes[start // 8 :], count=start % 8 + count)[start % 8 :]
        return 1 - 2 * bits.view(np.int8)


def _random_bytes(seed: Sequence[int], bits: int) -> np.ndarray:
    """These are the generator's raw bits, because NumPy keeps those the same in all versions."""
    raw = np.random.PCG64(seed).random_raw(math.ceil(bits / 64))
    return raw.astype("<u8", copy=False).view(np.uint8)


def hartley(vector: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Rotate a vector of any length. One with a large prime factor takes up to ten times longer."""
    half = np.fft.rfft(vector * before, norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored], dtype=np.float32) * after


def hadamard(block: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Rotate a block, with flips that are packed bits.

    For a block of signs every sum is a small whole number, so all machines decode the same floats.
    """
    scale = np.float32(1 / math.sqrt(len(block)))
    if kernels := compiled_kernels():
        block = np.require(block, np.float32, ["CONTIGUOUS", "WRITEABLE"])
        return np.asarray(kernels.hadamard(block, before.view("<u4"), after.view("<u4"), scale))
    first, last = (1 - 2 * np.unpackbits(f, bitorder="little").view("i1") for f in (before, after))
    square = (block * first).reshape(-1, 256)
    return (_hadamard_matrix(len(square)) @ square @ _hadamard_matrix(256)).ravel() * last * scale


@cache
def _hadamard_matrix(order: int) -> np.ndarray:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * int(math.log2(order)))
