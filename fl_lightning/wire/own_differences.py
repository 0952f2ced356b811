"""What both sides must agree on for a difference that is made for one client alone."""

import math
import struct
from typing import NamedTuple, Self

import numpy as np

from fl_lightning.codecs.backend import Array, backend_of
from fl_lightning.codecs.payload import Payload, expect_length

OWN, FRESH = "own", "fresh"
"""The part that marks such a difference, and the part of a payload that starts from zeros."""
_HEADER = struct.Struct("<IIe")
_STEP_OCTAVES = 5
"""How far the grid's step lies below a tensor's largest change, at under one bit a value."""


class Own(NamedTuple):
    version: int
    """The one that it leads to."""
    client: int
    scale: float
    """Its bits over the codec's usual ones."""

    def write(self) -> Payload:
        return {OWN: _HEADER.pack(*self)}

    @classmethod
    def read(cls, difference: Payload) -> Self:
        expect_length(difference[OWN], _HEADER.size, "the header of a client's own difference")
        return cls(*_HEADER.unpack(difference[OWN]))


def on_grid(values: Array, change: Array, bits: float) -> Array:
    """Round the values that a change has moved, by far less than its noise.

    The server keeps each client's copy, which then packs into a third of the bytes. The grid's
    step is a power of two, and zero lies between two of its points.
    """
    if values.itemsize < 4 or not math.prod(values.shape):
        return values
    backend = backend_of(values)
    largest = max(map(abs, backend.extremes(change)))
    step = math.ldexp(1, math.frexp(largest)[1] - _STEP_OCTAVES - int(bits))
    with np.errstate(all="ignore"):  # where it is not used
        rounded = (backend.xp.floor(values / step) + 0.5) * step
    return backend.xp.where((change != 0) & (abs(values) < 2**22 * step), rounded, values)
