"""Wrappers for changes that come from someone else's app, and may be of any size or sparsity."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.masks import read_mask, write_mask
from fl_lightning.codecs.payload import Payload, expect_length
from fl_lightning.codecs.stage import Transform, without_statistics

_OCTAVES = (-16, 4)
"""The root mean squares, as powers of two, that Thrift's scales and float16 both serve well."""
_STARVED_OCTAVES = 2
_FAST_SHARE = 0.05
_ROUNDING_UNITS = 16
"""How far an average of equal values may stray from them, in units of the last place."""
_SHORTEST_ROW = 4


class Rescaled(Transform):
    """A change that is very small or very large is coded in other units, by a power of two.

    So is one that is small only because its array is. Thrift shares its bits out by the size of
    each change, and with too few, the noise in a fast-moving array feeds on itself.
    """

    def before(self, change: Arrays, context: Context) -> tuple[Arrays, Payload]:
        sizes = {n: _size(x) for n, x in without_statistics(change, context.spec).items()}
        octaves = {name: round(math.log2(size)) for name, size in sizes.items() if size}
        wanted = {name: min(max(o, _OCTAVES[0]), _OCTAVES[1]) for name, o in octaves.items()}
        scaled, parts, top = dict(change), {}, max(wanted.values(), default=0)
        for name, octave in wanted.items():
            is_starved = top - octave > _STARVED_OCTAVES
            if is_starved and sizes[name] > _FAST_SHARE * _size(context.base[name]):
                octave = top
            if shift := octave - octaves[name]:
                scaled[name] = np.ldexp(change[name], shift)
                parts[f"scale/{name}"] = struct.pack("<h", shift)
        return scaled, parts

    def after(self, decoded: Arrays, payload: Payload, context: Context) -> Arrays:
        change = dict(decoded)
        for name in decoded:
            if (data := payload.get(f"scale/{name}")) is not None:
                expect_length(data, 2, "a scale")
                change[name] = np.ldexp(decoded[name], -struct.unpack("<h", data)[0])
        return change


@dataclass(frozen=True)
class StillRows(Transform):
    """Rows that did not move, such as an embedding's unused ones, get none of the codec's noise."""

    only_whole_arrays: bool = False
    """Enough for a codec that leaves a zero as it is."""

    def before(self, change: Arrays, context: Context) -> tuple[Arrays, Payload]:
        parts = {}
        for name, values in without_statistics(change, context.spec).items():
            base = context.base[name]
            rounding = _ROUNDING_UNITS * min(np.finfo(base.dtype).eps, np.finfo("f4").eps.item())
            rows, sizes = _as_rows(values), _as_rows(base)
            still = abs(rows).max(1) <= rounding * abs(sizes).max(1).astype(np.float64)
            if still.all() if self.only_whole_arrays else still.any():
                parts[f"rows/{name}"] = write_mask(~still)
        return self.after(change, parts, context), parts

    def after(self, decoded: Arrays, payload: Payload, context: Context) -> Arrays:
        change = dict(decoded)
        for name, values in decoded.items():
            if (data := payload.get(f"rows/{name}")) is not None:
                rows = _as_rows(values)
                moving = read_mask(data, (len(rows), 1))
                change[name] = np.where(moving, rows, 0).reshape(values.shape)
        return change


def _as_rows(values: np.ndarray) -> np.ndarray:
    """A vector is one row. So is a matrix whose rows are too short to be worth a bit each."""
    has_rows = values.ndim > 1 and values.size >= _SHORTEST_ROW * len(values)
    return values.reshape(len(values) if has_rows else 1, -1)


def _size(values: np.ndarray) -> float:
    """Return the root mean square."""
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size)
