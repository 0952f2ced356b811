"""Thrift's codec: a change to a whole model in a fraction of a bit a value.

Plain error feedback delays an update by as many rounds as the codec needs to get it through, and
training on a late model oscillates. An unbiased codec is never late, but its noise adds up. Thrift
sends each change at once and without bias, and with it takes back a small share of the noise that
it has sent so far.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fl_lightning.wire.entropy import seal, unseal
from fl_lightning.wire.payload import Tensors
from fl_lightning.wire.rotated import RotatedCode
from fl_lightning.wire.statistics import StatisticsCode, statistic_names

_EFFICIENCY = 0.88
"""The share of the trellis code's bits that an ideal code would need for the same error."""
_VECTOR_IMPORTANCE = 2.0
"""A bias or a gain acts on a whole channel."""


@dataclass(frozen=True)
class ThriftCodec:
    """Both sides hold `base`, the model that changes, and `key`, which no two messages share.

    The bytes are the rotated code of the parameters, the running statistics, and a CRC-32.
    """

    bits: float
    eagerness: float = 0.5
    """`take_back`, as a part of the share that would leave the least error."""
    entropy: bool = True

    @classmethod
    def pair(cls, bits: float, entropy: bool) -> tuple[Self, Self]:
        """Return the codecs for up and down, with `bits` as their mean.

        The downlink also carries the uplink's noise, so it gets more bits. Taking noise back makes
        new noise, so the uplink takes back less.
        """
        return cls(bits * 5 / 6, 0.25, entropy), cls(bits * 7 / 6, 0.5, entropy)

    @property
    def take_back(self) -> float:
        """The share of the error that a message takes back.

        If a message conveys the share a of its input's energy, the error is least at a, and grows
        without bound from 2a. A tensor may get as little as half of `bits`.
        """
        return float(self.eagerness * (1 - 2 ** (-2 * _EFFICIENCY * self.bits)))

    def encode(
        self, change: Mapping[str, Tensor], base: Tensors, error: Mapping[str, Tensor], key: int
    ) -> tuple[bytes, Tensors]:
        """Return the bytes, and the change that they decode to.

        `error` is all changes before this one, less what they decoded to. It may be empty. Running
        statistics have none, since training resets them.
        """
        names, code = self._code(base, key)
        vectors = [
            (change[n] + self.take_back * error.get(n, 0)).reshape(-1).numpy() for n in names
        ]
        importances = [_VECTOR_IMPORTANCE if base[name].dim() < 2 else 1 for name in names]
        data, sent = code.encode(vectors, importances)
        generator = torch.Generator().manual_seed(key)
        more, statistics = self._statistics(base).encode(change, generator)
        return seal(data + more, code.layout), _shaped(names, sent, base) | statistics

    def decode(self, data: bytes, base: Tensors, key: int) -> Tensors:
        """Return the change."""
        names, code = self._code(base, key)
        vectors, rest = code.decode(unseal(data, code.layout))
        return _shaped(names, vectors, base) | self._statistics(base).decode(rest)

    def _statistics(self, base: Tensors) -> StatisticsCode:
        return StatisticsCode(base, min(1 / 8, 1 / (16 * self.bits)), self.entropy)

    def _code(self, base: Tensors, key: int) -> tuple[list[str], RotatedCode]:
        statistics = set(statistic_names(base))
        names = [name for name in base if name not in statistics]
        return names, RotatedCode(self.bits, [base[name].numel() for name in names], key)


def new_error(error: Mapping[str, Tensor], change: Tensors, decoded: Tensors) -> Tensors:
    statistics = set(statistic_names(change))
    return {n: change[n] - decoded[n] + error.get(n, 0) for n in change if n not in statistics}


def changed(base: Mapping[str, Tensor], change: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor + change[name] for name, tensor in base.items()}


def _shaped(names: list[str], vectors: list[np.ndarray], like: Tensors) -> Tensors:
    pairs = zip(names, vectors, strict=True)
    return {name: torch.from_numpy(vector).view(like[name].shape) for name, vector in pairs}
