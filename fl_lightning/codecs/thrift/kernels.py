"""Compiled forms of `rotations.hadamard` and of the trellis code, for large models.

numba compiles them on first use and keeps the result on disk. They release the GIL.
"""

import numpy as np
from numba import njit

from fl_lightning.codecs.thrift.trellis import GAINS, PARITIES, RUN, STATES
from fl_lightning.codecs.thrift.vectors import (
    WIDTH,
    flipped,
    interleaved,
    is_below,
    larger,
    load,
    minus,
    plus,
    store,
    times,
    transformed,
)


@njit("float32[::1](float32[::1], uint32[::1], uint32[::1], float32)", nogil=True, cache=True)
def hadamard(block: np.ndarray, before: np.ndarray, after: np.ndarray, scale: float) -> np.ndarray:
    count, gap, result = len(block), WIDTH, np.empty_like(block)
    for word in range(count // WIDTH):
        at = word * WIDTH
        store(result, at, transformed(flipped(load(block, at), before[word])))
    while 4 * gap <= count:  # two levels of butterflies at a time
        for group in range(0, count, 4 * gap):
            for at in range(group, group + gap, WIDTH):
                a, b = load(result, at), load(result, at + gap)
                c, d = load(result, at + 2 * gap), load(result, at + 3 * gap)
                a, b, c, d = plus(a, b), minus(a, b), plus(c, d), minus(c, d)
                store(result, at, plus(a, c))
                store(result, at + gap, plus(b, d))
                store(result, at + 2 * gap, minus(a, c))
                store(result, at + 3 * gap, minus(b, d))
        gap *= 4
    for at in range(0, count - gap, WIDTH):  # the odd level, if there is one
        a, b = load(result, at), load(result, at + gap)
        store(result, at, plus(a, b))
        store(result, at + gap, minus(a, b))
    for word in range(count // WIDTH):
        at = word * WIDTH
        store(result, at, times(flipped(load(result, at), after[word]), scale))
    return result


@njit("float32[::1](uint8[::1], intp)", nogil=True, cache=True)
def signs_of(bits: np.ndarray, count: int) -> np.ndarray:
    registers, signs = np.empty(len(bits), np.uint8), np.empty(count, np.float32)
    for start in range(0, len(bits), RUN):
        run, into, register = bits[start : start + RUN], registers[start:], 0
        for i in range(len(run)):
            into[i] = register = register << 1 | run[i]
    for tap in range(-(-count // len(bits))):
        own, mask = signs[tap * len(bits) : (tap + 1) * len(bits)], PARITIES[tap % len(PARITIES)]
        for i in range(len(own)):
            folded = np.uint8(registers[i] & mask)
            folded = np.uint8(folded ^ folded >> 4)
            folded = np.uint8(folded ^ folded >> 2)
            own[i] = np.float32(-1) if (folded ^ folded >> 1) & 1 else np.float32(1)
    return signs


@njit("uint8[::1](float32[::1], intp)", nogil=True, cache=True)
def best_bits(vector: np.ndarray, length: int) -> np.ndarray:
    """The scores of the 64 states are two vectors: those whose oldest bit is 0, and 1."""
    bits, signs = np.empty(length, np.uint8), GAINS.reshape(-1)
    scores, oldest = np.empty(STATES, np.float32), np.empty((RUN, 2), np.uint32)
    for first in range(0, length, RUN):
        scores[:], scores[0] = -np.inf, 0
        low, high, steps = load(scores, 0), load(scores, WIDTH), min(RUN, length - first)
        for step in range(steps):
            at, row = first + step, 0
            gain = times(load(signs, 0), vector[np.uintp(at)])
            while (at := at + length) < len(vector):
                row = (row + WIDTH) % GAINS.size
                gain = plus(gain, times(load(signs, row), vector[np.uintp(at)]))
            a, b, c, d = plus(low, gain), minus(high, gain), minus(low, gain), plus(high, gain)
            oldest[step, 0], oldest[step, 1] = is_below(a, b), is_below(c, d)
            low, high = interleaved(larger(a, b), larger(c, d))
        store(scores, 0, low)
        store(scores, WIDTH, high)
        state = scores.argmax()
        for step in range(steps - 1, -1, -1):
            newest, rest = state & 1, state >> 1
            bits[np.uintp(first + step)] = newest
            state = rest + WIDTH * (oldest[np.uintp(step), np.uintp(newest)] >> rest & 1)
    return bits
