"""Random rotations: flip signs, take an orthogonal transform, and flip again.

Each transform is its own inverse, so the same call with the two flips swapped undoes a rotation.
Without the second flips, the trellis would favour some values over others.
"""

import importlib
import math
from collections.abc import Sequence
from functools import cache, reduce
from importlib.util import find_spec
from types import ModuleType

import numpy as np

BLOCKS = tuple(2**power for power in range(16, 10, -1))
"""The lengths that the Hadamard transform takes. The longest still fits the CPU's cache."""
_LONGEST_UNCUT = 2**15


@cache
def compiled_kernels() -> ModuleType | None:
    """Return None on a device without numba, where NumPy does the same work more slowly."""
    if not find_spec("numba"):
        return None
    return importlib.import_module("fl_lightning.codecs.thrift.kernels")


def pieces_of(count: int) -> list[slice]:
    """Cut a long vector into blocks and a short rest, so that any length is rotated quickly."""
    pieces, start = [], 0
    for block in BLOCKS if count > _LONGEST_UNCUT else ():
        while count - start >= block:
            pieces.append(slice(start, start := start + block))
    return [*pieces, slice(start, count)] if start < count else pieces


def rotate(
    piece: np.ndarray,
    seed: Sequence[int],
    kernels: ModuleType | None = None,
    *,
    backwards: bool = False,
) -> np.ndarray:
    """Apply the rotation that `seed` stands for to a float32 vector, or undo it."""
    # The generator's raw bits, because NumPy keeps those the same in all its versions.
    raw = np.random.PCG64(seed).random_raw(2 * math.ceil(len(piece) / 64))
    flips = raw.astype("<u8", copy=False).view(np.uint8).reshape(2, -1)[:: -1 if backwards else 1]
    scale = np.float32(1 / math.sqrt(len(piece)))
    if kernels and len(piece) in BLOCKS:
        block = np.require(piece, np.float32, ["CONTIGUOUS", "WRITEABLE"])
        return np.asarray(kernels.hadamard(block, *(each.view("<u4") for each in flips), scale))
    before, after = 1 - 2 * np.unpackbits(flips, 1, len(piece), "little").view(np.int8)
    if len(piece) in BLOCKS:
        return _hadamard(piece * before) * after * scale
    return _hartley(piece * before) * after


def _hartley(vector: np.ndarray) -> np.ndarray:
    """Transform any length. One with a large prime factor takes up to ten times longer."""
    half = np.fft.rfft(vector, norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored], dtype=np.float32)


def _hadamard(block: np.ndarray) -> np.ndarray:
    """For a block of signs every sum is a small whole number, so all machines decode alike."""
    square = block.reshape(-1, 256)
    return (_hadamard_matrix(len(square)) @ square @ _hadamard_matrix(256)).ravel()


@cache
def _hadamard_matrix(order: int) -> np.ndarray:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * int(math.log2(order)))
