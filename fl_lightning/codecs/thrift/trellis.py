"""A convolutional code used as a quantizer, at one bit a value or any fraction of it.

Each bit is shifted into a 7-bit register, and each tap turns the register into a sign: the parity
of the bits under its mask. So b bits stand for n ≥ b signs. The Viterbi algorithm finds the bits
whose signs agree best with n given values. On Gaussian values this needs about an eighth more bits
than the rate-distortion bound, where entropy-coded rounding needs over half as many again.

Value i belongs to bit i mod b and tap i div b. The register is cleared every `RUN` bits, so that
runs can be searched side by side.
"""

from collections.abc import Iterator, Sequence

import numpy as np

_MEMORY = 6
STATES = 2**_MEMORY
RUN = 256
_RUNS_AT_ONCE = 256
# All masks that hold both ends of the register. The first ten were chosen one after another, each
# for the least error on Gaussian values, after the usual pair for rate 1/2.
_MASKS = (
    *(91, 121, 111, 77, 93, 119, 127, 101, 75, 123, 113, 99, 89, 79, 81, 65),
    *(69, 67, 83, 115, 105, 125, 97, 103, 117, 107, 87, 85, 95, 109, 71, 73),
)
_SIGNS = np.array(
    [[(-1) ** (mask & register).bit_count() for register in range(2 * STATES)] for mask in _MASKS],
    np.float32,
)
PARITIES = np.array(_MASKS, np.uint8)
GAINS = np.ascontiguousarray(_SIGNS[:, :STATES:2])
"""Each tap's sign for register 2j, which leads from state j to state 2j. Every mask holds the
register's two ends, so flipping its newest or its oldest bit only negates that sign."""


def signs_of(bits: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` signs that these bits stand for."""
    registers = _padded(bits.astype(np.uint8), RUN)
    for age in (1, 2, 4):  # each step doubles the bits that a register holds
        registers[:, age:] |= registers[:, :-age] << age
    registers &= 2 * STATES - 1
    taps = np.arange(-(-count // len(bits))) % len(_MASKS)
    return _SIGNS[taps].take(registers.reshape(-1)[: len(bits)], axis=1).reshape(-1)[:count]


def best_bits(vectors: Sequence[np.ndarray], lengths: Sequence[int]) -> list[np.ndarray]:
    """For each vector, return the bits of that length whose signs correlate most with it."""
    runs = [run for pair in zip(vectors, lengths, strict=True) for run in _runs(*pair)]
    found = (
        bits
        for start in range(0, len(runs), _RUNS_AT_ONCE)
        for bits in _viterbi(runs[start : start + _RUNS_AT_ONCE])
    )
    return [np.concatenate([next(found) for _ in range(0, n, RUN)])[:n] for n in lengths]


def _padded(values: np.ndarray, width: int) -> np.ndarray:
    rows = np.zeros((-(-len(values) // width), width), values.dtype)
    rows.reshape(-1)[: len(values)] = values
    return rows


def _runs(vector: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Yield the values as taps × bits, a run at a time. Values that share a mask are summed."""
    taps = _padded(vector, length)
    if len(taps) > len(_MASKS):
        taps = _padded(vector, length * len(_MASKS)).sum(0).reshape(-1, length)
    return (taps[:, start : start + RUN] for start in range(0, length, RUN))


def _viterbi(runs: Sequence[np.ndarray]) -> np.ndarray:
    """Return runs × bits. A state is the register without its oldest bit."""
    taps, steps = (max(run.shape[axis] for run in runs) for axis in (0, 1))
    values = np.zeros((steps, taps, len(runs)), np.float32)
    for column, run in enumerate(runs):
        values[: run.shape[1], : run.shape[0], column] = run.T
    half = STATES // 2
    gains = np.ascontiguousarray(GAINS[:taps].T) @ values

    scores = np.full((2, half, len(runs)), -np.inf, np.float32)
    scores[0, 0] = 0
    by_newest = scores.reshape(half, 2, -1).swapaxes(0, 1)
    plus, minus = paths = np.empty((2, *scores.shape), np.float32)
    from_low, from_high = paths[:, 0], paths[::-1, 1]
    oldest = np.empty((steps, *scores.shape), bool)
    for gain, choices in zip(gains, oldest, strict=True):
        np.add(scores, gain, out=plus)
        np.subtract(scores, gain, out=minus)
        np.greater(from_high, from_low, out=choices)
        by_newest[:] = np.maximum(from_high, from_low)

    every = np.arange(STATES)
    rows = (every % 2 * half + every // 2) * len(runs)
    before = np.concatenate([every // 2, every // 2 + half]).reshape(2, -1)
    states, columns = scores.reshape(STATES, -1).argmax(0), np.arange(len(runs))
    visited = []
    for choices in oldest.view(np.uint8)[::-1]:
        visited.append(states)
        states = before[choices.take(rows[states] + columns), states]
    return (np.stack(visited[::-1], axis=1) & 1).astype(np.uint8)
