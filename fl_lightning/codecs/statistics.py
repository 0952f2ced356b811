"""Changes to BatchNorm's running statistics and to integer counters, as small whole numbers.

A mean, and the deviation too, moves in steps of a fixed share of its channel's deviation. So the
precision suits any scale, and a variance never turns negative. Counters are exact. The bytes are
one for the width of the codes and that share, and then the codes.
"""

import numpy as np

from fl_lightning.codecs.backend import Arrays, is_floating
from fl_lightning.codecs.codes import (
    read_codes,
    stochastic_round,
    to_signed,
    to_unsigned,
    write_codes,
)
from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.spec import MEAN, variance_name

_EPSILON = 1e-5
"""BatchNorm's own: variances below it make no difference."""
_MOST_STEPS = 2 ** (MAX_BITS - 1) - 1
COARSEST, FINEST = 3, 10
"""The range of a precision p, which stands for steps of 2^−p deviations."""


def encode_statistics(
    change: Arrays, base: Arrays, precision: int, entropy: bool, key: int
) -> bytes:
    """`change` and `base` have a NumPy array for each of the statistics."""
    parts = [_in_steps(name, change[name], base, 2.0**-precision).reshape(-1) for name in base]
    steps = stochastic_round(np.concatenate(parts), np.random.default_rng(key))
    codes = to_unsigned(steps.clip(-_MOST_STEPS, _MOST_STEPS).astype(np.int64))
    bits = max(1, int(codes.max(initial=0)).bit_length())
    header = bytes([(precision - COARSEST) << 5 | bits])
    return header + write_codes(codes, bits, entropy, header=header)


def decode_statistics(data: bytes, base: Arrays, entropy: bool) -> Arrays:
    if not data or not 1 <= (bits := data[0] & 31) <= MAX_BITS:
        raise WireError("the running statistics are damaged")
    total, step = sum(values.size for values in base.values()), 2.0 ** -(COARSEST + (data[0] >> 5))
    steps = to_signed(read_codes(data[1:], total, bits, entropy, None, data[:1]).astype(np.int64))
    change = {}
    for name, values in base.items():
        own, steps = steps[: values.size].reshape(values.shape), steps[values.size :]
        change[name] = _from_steps(name, own, base, step)
    return change


def _variance(name: str, base: Arrays) -> np.ndarray:
    return base[variance_name(name)].astype(np.float32).clip(0, None) + _EPSILON


def _in_steps(name: str, change: np.ndarray, base: Arrays, step: float) -> np.ndarray:
    if not is_floating(base[name]):
        return change
    if name.endswith(MEAN):
        return change / np.sqrt(_variance(name, base)) / step
    after = (base[name].astype(np.float32) + change).clip(0, None) + _EPSILON
    return np.log(after / _variance(name, base)) / (2 * step)


def _from_steps(name: str, steps: np.ndarray, base: Arrays, step: float) -> np.ndarray:
    if not is_floating(base[name]):
        return steps
    moves, variance = steps.astype(np.float32) * step, _variance(name, base)
    if name.endswith(MEAN):
        return moves * np.sqrt(variance)
    return np.maximum(variance * np.expm1(2 * moves), -base[name].astype(np.float32))
