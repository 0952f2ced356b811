"""Unbiased rounding."""

from typing import Any

import numpy as np

from fl_lightning.codecs.backend import Array, backend_of, to_numpy

CHUNK = 32_768
"""Values that are worked on at a time, so that they stay in the CPU's cache."""


def stochastic_round(values: Array, generator: Any) -> Array:
    """Round up with a probability equal to the fractional part, else down.

    This is floor(x + U) for U uniform on [0, 1), in a form that float32 cannot carry a whole
    number out of. Draws are in row-major order, whatever the tensor's memory format.
    """
    backend = backend_of(values)
    below = backend.xp.floor(values)
    below += backend.uniform(values.shape, generator) < values - below
    return below


def round_to_codes(
    values: Array, low: float, span: float, steps: int, top: int, generator: Any
) -> Array:
    """Return min(top, floor((values − low) / span × steps + U)), for values of at least `low`.

    On the CPU, codes of up to 8 bits are found in fixed point, with 16 bits of U.
    """
    backend = backend_of(values)
    if not backend.is_host or top > 255:
        scaled = values - low
        scaled /= span
        scaled *= steps
        return stochastic_round(scaled, generator).clip(None, top)
    flat = to_numpy(backend.astype(values, "float32").reshape(-1))
    codes = np.empty(len(flat), np.uint8)
    noise = np.random.SFC64(backend.seed(generator))  # torch's would take longer than all the rest
    for start in range(0, len(flat), CHUNK):
        scaled = flat[start : start + CHUNK] - np.float32(low)
        scaled /= np.float32(span)
        scaled *= np.float32(steps << 16)
        fixed = np.rint(scaled, out=scaled).astype(np.int32)
        fixed += noise.random_raw((len(fixed) + 3) // 4).view(np.uint16)[: len(fixed)]
        fixed >>= 16
        if top < steps:
            fixed.clip(0, top, out=fixed)
        codes[start : start + CHUNK] = fixed
    return backend.array(codes.reshape(values.shape))


def from_codes(codes: Array, low: float, step: float) -> Array:
    """Return low + step × code for a vector of codes, as float32."""
    backend = backend_of(codes)
    values = backend.empty(len(codes), "float32")
    if not backend.is_host:
        return values.copy_(codes).mul_(step).add_(low)
    source, target = to_numpy(codes), to_numpy(values)
    for start in range(0, len(source), CHUNK):
        part = target[start : start + CHUNK]
        part[:] = source[start : start + CHUNK]
        part *= np.float32(step)
        part += np.float32(low)
    return values
