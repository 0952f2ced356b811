"""Thrift's codec: a change to a whole model in a fraction of a bit a value.

Plain error feedback delays an update by as many rounds as the codec needs to get it through, and
training on a late model oscillates. An unbiased codec is never late, but its noise adds up. Thrift
sends each change at once and without bias, and with it takes back a small share of the noise that
it has sent so far.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fl_lightning.codecs.backend import Arrays, to_numpy
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.entropy import seal, unseal
from fl_lightning.codecs.live_rows import LiveRows
from fl_lightning.codecs.payload import Payload, part
from fl_lightning.codecs.rotated import MOST_A_PASS, RotatedCode
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.codecs.stage import Sent, Stage
from fl_lightning.codecs.statistics import StatisticsCode

_SMALL, _LARGE = "codes/model", "codes/blocks"
"""The two formats' parts. Release 0.2.0 wrote the first for any model, so both are always read."""
_FEWEST_IN_LARGE = 2**16
_MOST_BITS = 8.0
_EFFICIENCY = 0.88
"""The share of the trellis code's bits that an ideal code would need for the same error."""
_VECTOR_IMPORTANCE = 2.0
"""A bias or a gain acts on a whole channel."""
_SMALLEST, _LARGEST, _SIZE_POWER = 2**8, 2**20, 0.75
"""In a large model, importance falls with this power of a tensor's size, between those sizes."""


@dataclass(frozen=True)
class Thrift(Stage):
    """The bytes are the rotated code of the parameters, the running statistics, and a CRC-32.

    A large model is coded in blocks, after a mask of the rows that are left out.
    Checkpoints hold such bytes, so a new format needs a part of a new name.
    """

    bits: float
    entropy: bool = True
    eagerness: float = 0.5
    """`take_back`, as a part of the share that would leave the least error."""
    known_eagerness: float = 0.75
    """The same for a tensor whose rate is known, and so needs no margin."""

    def towards(self, direction: str) -> Self:
        """Return the codec for the uplink or the downlink, where `bits` is the mean of the two.

        The downlink also carries the uplink's noise, so it gets more bits. Taking noise back makes
        new noise, so the uplink takes back less.
        """
        if direction == "uplink":
            return replace(self, bits=self.bits * 5 / 6, eagerness=0.25, known_eagerness=0.25)
        return replace(self, bits=self.bits * 7 / 6)

    def at_rate(self, scale: float) -> Self:
        return replace(self, bits=max(self.bits, min(self.bits * scale, _MOST_BITS)))

    @property
    def conveyed(self) -> float:
        """The share of its input's energy that a message conveys. The rest of it is noise."""
        return float(1 - 2 ** (-2 * _EFFICIENCY * self.bits))

    def bits_for(self, energy: float) -> float:
        """Return the rate at which a change of `energy` times the usual has no more noise."""
        odds = energy * self.conveyed / (1 - self.conveyed)
        return math.log2(1 + odds) / (2 * _EFFICIENCY)

    @property
    def take_back(self) -> float:
        """The share of the error that a message takes back.

        The error is least at `conveyed`, and grows without bound from twice that. A tensor may get
        as little as half of `bits`.
        """
        return self.eagerness * self.conveyed

    def take_backs(self, state: Any) -> dict[str, float]:
        """In a large model, tensors get very unequal rates. The state has the last ones."""
        rates = {name: bits for name, bits in (state or {}).items() if bits}
        return {n: self.known_eagerness * replace(self, bits=b).conveyed for n, b in rates.items()}

    def covers(self, spec: ModelSpec) -> list[str]:
        return list(spec.shapes)

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        payload, _, state = self.send(change, state, context)
        return payload, state

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        arrays = [to_numpy(change[name]) for name in _names(context.spec)]
        large = is_large(context.spec)
        rows = LiveRows.of(arrays) if large else LiveRows([array.shape for array in arrays], {})
        importances = [
            _importance(count) if large else _VECTOR_IMPORTANCE if array.ndim < 2 else 1
            for array, count in zip(arrays, rows.counts, strict=True)
        ]
        code = self._code(rows, context, large)
        data, sent, rates = code.encode(rows.gather(arrays), importances)
        statistics = self._statistics(context).encode(change)
        data = (rows.to_bytes() if large else b"") + data + statistics
        payload = {_LARGE if large else _SMALL: seal(data, self._layout(context))}
        state = dict(zip(_names(context.spec), rates, strict=True)) if large else None
        return Sent(payload, self._change(rows.scatter(sent), statistics, context), state)

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        """Stay unbiased. `take_back` is small enough for the error to converge all the same."""
        return self.send(change, state, context)

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        large, shapes = _LARGE in payload, _shapes(context.spec)
        data = unseal(part(payload, _LARGE if large else _SMALL), self._layout(context))
        rows, data = LiveRows.read(data, shapes) if large else (LiveRows(shapes, {}), data)
        vectors, statistics = self._code(rows, context, large).decode(data)
        return self._change(rows.scatter(vectors), statistics, context), None

    def _change(self, arrays: list[np.ndarray], statistics: bytes, context: Context) -> Arrays:
        change = dict(zip(_names(context.spec), map(context.backend.array, arrays), strict=True))
        return change | self._statistics(context).decode(statistics)

    def _statistics(self, context: Context) -> StatisticsCode:
        return StatisticsCode(context, min(1 / 8, 1 / (16 * self.bits)), self.entropy)

    def _layout(self, context: Context) -> tuple[float, ...]:
        """Return all that a reader must agree on."""
        return (float(self.bits), context.key, *map(math.prod, _shapes(context.spec)))

    def _code(self, rows: LiveRows, context: Context, large: bool) -> RotatedCode:
        """The bits of rows that are left out go to the others, as far as one pass can use them."""
        gain = sum(map(math.prod, _shapes(context.spec))) / max(1, sum(rows.counts))
        bits = max(self.bits, min(self.bits * gain, MOST_A_PASS))
        return RotatedCode(bits, rows.counts, context.key, has_blocks=large)


def is_large(spec: ModelSpec) -> bool:
    return sum(map(math.prod, _shapes(spec))) >= _FEWEST_IN_LARGE


def _importance(count: int) -> float:
    """Noise does nearly as much harm in a small tensor as in a large one, and is cheap to avoid."""
    return float((_LARGEST / min(max(count, _SMALLEST), _LARGEST)) ** _SIZE_POWER)


def _names(spec: ModelSpec) -> list[str]:
    return spec.names(Role.PARAMETER, Role.BUFFER)


def _shapes(spec: ModelSpec) -> list[tuple[int, ...]]:
    return [spec.shapes[name] for name in _names(spec)]
