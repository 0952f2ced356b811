"""A random rotation of a vector of any length, made of Hadamard transforms."""

from collections.abc import Sequence

import numpy as np


class Rotation:
    """Flips signs and transforms the longest power of two, at the vector's start and at its end.

    So no padding is needed. This is done twice, because once leaves a sparse vector far from
    Gaussian. In between, even and odd places are parted, which mixes the two ends.
    """

    def __init__(self, count: int, seed: Sequence[int]) -> None:
        width = 1 << (count.bit_length() - 1)
        self._windows = [slice(start, start + width) for start in sorted({0, count - width})]
        flips = 2 * len(self._windows) * width
        # Raw bits, because NumPy keeps those the same in all its versions.
        raw = np.random.PCG64(seed).random_raw(-(-flips // 64)).astype("<u8")
        bits = np.unpackbits(raw.view(np.uint8), count=flips).view(np.int8)
        self._signs = (1 - 2 * bits).reshape(2, -1, width)

    def forward(self, values: np.ndarray) -> np.ndarray:
        for signs in self._signs:
            values = np.concatenate([values[0::2], values[1::2]])
            for window, flips in zip(self._windows, signs, strict=True):
                values[window] = _transform(values[window] * flips)
        return values

    def backward(self, values: np.ndarray) -> np.ndarray:
        for signs in self._signs[::-1]:
            parted, values = values.copy(), np.empty_like(values)
            for window, flips in zip(self._windows[::-1], signs[::-1], strict=True):
                parted[window] = _transform(parted[window]) * flips
            values[0::2], values[1::2] = np.split(parted, [(len(parted) + 1) // 2])
        return values


def _transform(values: np.ndarray) -> np.ndarray:
    """Return the orthonormal Walsh–Hadamard transform, which is its own inverse."""
    half = len(values) // 2
    source, target = values * np.float32(len(values) ** -0.5), np.empty_like(values)
    for _ in range(half.bit_length()):
        np.add(source[0::2], source[1::2], out=target[:half])
        np.subtract(source[0::2], source[1::2], out=target[half:])
        source, target = target, source
    return source
