"""From pixels of 16 bits or more to 8, without losing the contrast of a narrow range."""

import logging
from collections.abc import Sequence

import numpy as np

log = logging.getLogger(__name__)

FULL = (0, 65536)
_OUTLIERS = 0.05
"""The percent of pixels at each end that may be clipped, such as a sensor's hot ones."""


def choose_window(sample: np.ndarray, given: Sequence[int]) -> tuple[int, int]:
    """Return the values that become 0 and 256: those given, or else by some training pixels."""
    if given:
        return given[0], given[1]
    low, high = map(int, np.percentile(sample, [_OUTLIERS, 100 - _OUTLIERS], method="nearest"))
    if low >= FULL[0] and high < FULL[1] and high - low > FULL[1] // 2:
        return FULL
    log.info("pixels from %d to %d become black to white; data.window changes that", low, high)
    return low, high + 1


def to_8_bits(pixels: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    low, high = window
    return ((pixels.astype(np.int64) - low) * 256 // (high - low)).clip(0, 255).astype(np.uint8)


def labelling_of(window: tuple[int, int]) -> dict[str, tuple[int, int]]:
    """Return what a `TaskSpec` notes of the window."""
    return {} if window == FULL else {"window": window}
