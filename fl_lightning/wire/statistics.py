"""Changes to BatchNorm's running statistics and to integer counters, as small whole numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.wire.codes import read_codes, write_codes
from fl_lightning.wire.packing import MAX_BITS
from fl_lightning.wire.payload import Tensors, WireError
from fl_lightning.wire.rounding import stochastic_round

_MEAN, _VARIANCE = "running_mean", "running_var"
_EPSILON = 1e-5
"""BatchNorm's own: variances below it make no difference."""
_MOST_STEPS = 2 ** (MAX_BITS - 1) - 1


def statistic_names(model: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, tensor in model.items()
        if not tensor.is_floating_point()
        or (name.endswith((_MEAN, _VARIANCE)) and _variance_name(name) in model)
    ]


def _variance_name(name: str) -> str:
    return name.removesuffix(_MEAN).removesuffix(_VARIANCE) + _VARIANCE


@dataclass(frozen=True)
class StatisticsCode:
    """A mean, and the deviation too, moves in steps of `step` times its channel's deviation.

    So the precision suits any scale, and a variance never turns negative. Counters are exact. The
    bytes are the width of the codes, then the codes.
    """

    base: Mapping[str, Tensor]
    step: float
    entropy: bool

    def encode(
        self, change: Mapping[str, Tensor], generator: torch.Generator
    ) -> tuple[bytes, Tensors]:
        """Return the bytes, and the change that they decode to."""
        parts = [self._in_steps(name, change[name]).reshape(-1) for name in self._counts()]
        if not parts:
            return b"", {}
        steps = (
            stochastic_round(torch.cat(parts), generator).clamp_(-_MOST_STEPS, _MOST_STEPS).long()
        )
        codes = 2 * steps.abs() - (steps < 0).long()
        bits = max(1, int(codes.max()).bit_length())
        return bytes([bits]) + write_codes(codes, bits, self.entropy), self._change(steps)

    def decode(self, data: bytes) -> Tensors:
        if not (count := sum(self._counts().values())):
            return {}
        if not data or not 1 <= data[0] <= MAX_BITS:
            raise WireError("the running statistics are damaged")
        codes = read_codes(data[1:], count, data[0], self.entropy).long()
        return self._change((codes >> 1) ^ -(codes & 1))

    def _counts(self) -> dict[str, int]:
        return {name: self.base[name].numel() for name in statistic_names(self.base)}

    def _change(self, steps: Tensor) -> Tensors:
        counts = self._counts()
        return {
            name: self._from_steps(name, part.view(self.base[name].shape))
            for name, part in zip(counts, steps.split(list(counts.values())), strict=True)
        }

    def _in_steps(self, name: str, change: Tensor) -> Tensor:
        if not change.is_floating_point():
            return change.float()
        variance = self.base[_variance_name(name)] + _EPSILON
        if name.endswith(_MEAN):
            return change / variance.sqrt() / self.step
        after = (self.base[name] + change).clamp(min=0) + _EPSILON
        return (after / variance).log() / (2 * self.step)

    def _from_steps(self, name: str, steps: Tensor) -> Tensor:
        if not self.base[name].is_floating_point():
            return steps
        variance = self.base[_variance_name(name)] + _EPSILON
        if name.endswith(_MEAN):
            return steps * self.step * variance.sqrt()
        return (variance * (steps * (2 * self.step)).expm1()).maximum(-self.base[name])
