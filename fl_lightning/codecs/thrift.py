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
from fl_lightning.codecs.payload import Payload, part
from fl_lightning.codecs.rotated import RotatedCode
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.codecs.stage import Sent, Stage
from fl_lightning.codecs.statistics import StatisticsCode

_PART = "codes/model"
_MOST_BITS = 8.0
_EFFICIENCY = 0.88
"""The share of the trellis code's bits that an ideal code would need for the same error."""
_VECTOR_IMPORTANCE = 2.0
"""A bias or a gain acts on a whole channel."""


@dataclass(frozen=True)
class Thrift(Stage):
    """The bytes are the rotated code of the parameters, the running statistics, and a CRC-32.

    Checkpoints hold such bytes, so their format cannot change.
    """

    bits: float
    entropy: bool = True
    eagerness: float = 0.5
    """`take_back`, as a part of the share that would leave the least error."""

    def towards(self, direction: str) -> Self:
        """Return the codec for the uplink or the downlink, where `bits` is the mean of the two.

        The downlink also carries the uplink's noise, so it gets more bits. Taking noise back makes
        new noise, so the uplink takes back less.
        """
        if direction == "uplink":
            return replace(self, bits=self.bits * 5 / 6, eagerness=0.25)
        return replace(self, bits=self.bits * 7 / 6, eagerness=0.5)

    def at_rate(self, scale: float) -> Self:
        return replace(self, bits=max(self.bits, min(self.bits * scale, _MOST_BITS)))

    @property
    def take_back(self) -> float:
        """The share of the error that a message takes back.

        If a message conveys the share a of its input's energy, the error is least at a, and grows
        without bound from 2a. A tensor may get as little as half of `bits`.
        """
        return float(self.eagerness * (1 - 2 ** (-2 * _EFFICIENCY * self.bits)))

    def covers(self, spec: ModelSpec) -> list[str]:
        return list(spec.shapes)

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        return self.send(change, state, context).payload, None

    def send(self, change: Arrays, state: Any, context: Context) -> Sent:
        names, code = self._code(context)
        vectors = [to_numpy(change[name]).reshape(-1) for name in names]
        importances = [_VECTOR_IMPORTANCE if change[name].ndim < 2 else 1 for name in names]
        data, sent = code.encode(vectors, importances)
        statistics = self._statistics(context).encode(change)
        payload = {_PART: seal(data + statistics, code.layout)}
        return Sent(payload, self._change(names, sent, statistics, context), None)

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        """Stay unbiased. `take_back` is small enough for the error to converge all the same."""
        return self.send(change, state, context)

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        names, code = self._code(context)
        vectors, statistics = code.decode(unseal(part(payload, _PART), code.layout))
        return self._change(names, vectors, statistics, context), None

    def _change(
        self, names: list[str], vectors: list[np.ndarray], statistics: bytes, context: Context
    ) -> Arrays:
        shapes, pairs = context.spec.shapes, zip(names, vectors, strict=True)
        change = {name: context.backend.array(v.reshape(shapes[name])) for name, v in pairs}
        return change | self._statistics(context).decode(statistics)

    def _statistics(self, context: Context) -> StatisticsCode:
        return StatisticsCode(context, min(1 / 8, 1 / (16 * self.bits)), self.entropy)

    def _code(self, context: Context) -> tuple[list[str], RotatedCode]:
        names = context.spec.names(Role.PARAMETER, Role.BUFFER)
        counts = [math.prod(context.spec.shapes[name]) for name in names]
        return names, RotatedCode(self.bits, counts, context.key)
