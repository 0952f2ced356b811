"""What a lossy codec must not get wrong in arrays whose meaning nobody has told us.

The sender compares what the receiver has with what it should have, and adds parts that:

- put every exact zero back, so that pruned weights stay pruned;
- keep an array without negative values that way;
- carry an array exactly, if noise could ruin it: a variance or a covariance matrix, say.

A run knows each tensor's role, and needs none of this. It works on NumPy arrays alone.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fl_lightning.codecs.backend import Arrays, energy
from fl_lightning.codecs.payload import Payload, read_mask, read_plain, write_mask, write_plain
from fl_lightning.codecs.spec import VARIANCE, ModelSpec, Role

_GAIN = re.compile(r"(^|[./_])(weight|bias|gamma|beta|scale)(:0)?$")
"""A norm's gains start at 1, and so are all positive without having to be."""
_SAFE_DISTANCE = 8
"""From zero, in root mean squares of the change. Noise reaches no further."""
_FLOAT32_SQUARES = (1e-15, 1e15)
"""The sizes of change whose squares float32 can sum."""
_SYMMETRY = 1e-4
"""How far mirrored values may differ by rounding, as a share of the largest in the first row."""
_NOT_NEGATIVE, _SIGNED = b"+", b"-"


class Repairs(NamedTuple):
    parts: Payload
    settled: Arrays
    """For some arrays, a mask of the values that `parts` decide, and that a codec may skip."""

    def blanked(self, change: Arrays) -> Arrays:
        """Return a change with zeros wherever the repairs decide."""
        masks = {name: mask for name, mask in self.settled.items() if name in change}
        return change | {name: np.where(mask, 0, change[name]) for name, mask in masks.items()}


NO_REPAIRS = Repairs({}, {})


def find_repairs(goal: Arrays, base: Arrays, spec: ModelSpec) -> Repairs:
    """Return what a holder of `base` needs, beside a lossy change, to come near `goal`."""
    parts: Payload = {}
    settled: Arrays = {}
    for name, role in spec.roles.items():
        values = goal[name]
        if np.array_equal(values, base[name]):
            continue
        if role == Role.STATISTIC:
            # An optimizer on the server may push a variance below zero, where it has no logarithm.
            if name.endswith(VARIANCE) and min(values.min(), base[name].min()) < 0:
                parts |= write_plain(goal, [name])
                settled[name] = np.True_
            continue
        is_gain = values.ndim == 1 and bool(_GAIN.search(name))
        is_not_negative = not is_gain and values.min() >= 0
        if _must_be_exact(values, base[name], is_not_negative):
            parts |= write_plain(goal, [name])
            settled[name] = np.True_
        elif (zeros := values == 0).any() or is_not_negative:
            sign = _NOT_NEGATIVE if is_not_negative else _SIGNED
            parts[f"zeros/{name}"] = sign + write_mask(zeros ^ (base[name] == 0))
            settled[name] = zeros
    return Repairs(parts, settled)


def _must_be_exact(values: np.ndarray, base: np.ndarray, is_not_negative: bool) -> bool:
    with np.errstate(all="ignore"):
        change = np.subtract(values, base, dtype=np.result_type(values, np.float32))
        size = math.sqrt(energy(change) / change.size)
    if not _FLOAT32_SQUARES[0] < size < _FLOAT32_SQUARES[1]:
        return True
    if is_symmetric(values):
        return True
    if not (is_not_negative and values.any()):
        return False
    return values.ndim == 1 or float(values[values > 0].min()) < _SAFE_DISTANCE * size


def is_symmetric(values: np.ndarray) -> bool:
    """Such a matrix, or stack of them, may have to stay positive definite as well."""
    if values.ndim < 2 or not 1 < values.shape[-1] == values.shape[-2] or not values.any():
        return False
    tolerance = _SYMMETRY * float(abs(values[..., 0, :]).max())
    return all(
        np.allclose(values[..., rows, :], values.swapaxes(-1, -2)[..., rows, :], 0, tolerance)
        for rows in (0, slice(None))  # the first row settles it for nearly every array
    )


def apply_repairs(arrays: Arrays, base: Arrays, payload: Payload, names: Iterable[str]) -> Arrays:
    """Return the arrays with a payload's repairs, which were found for this `base`."""
    repaired = dict(arrays)
    for name in names:
        if f"plain/{name}" in payload:
            repaired |= read_plain(payload, base, [name])
        elif (data := payload.get(f"zeros/{name}")) is not None:
            zeros = (base[name] == 0) ^ read_mask(data[1:], base[name].shape)
            if data[:1] == _NOT_NEGATIVE:
                zeros |= arrays[name] < 0
            repaired[name] = np.where(zeros, 0, arrays[name])
    return repaired
