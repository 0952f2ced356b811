"""Changes to BatchNorm's running statistics and to integer counters, as small whole numbers.

A mean moves in sixteenths of its channel's deviation and a variance by factors of e^(1/8), so the
precision suits any scale, and a variance never turns negative. Counters are exact.

The bytes are the width of the codes, then the codes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fl_lightning.wire.codes import read_codes, write_codes
from fl_lightning.wire.packing import MAX_BITS
from fl_lightning.wire.payload import Tensors, WireError
from fl_lightning.wire.rounding import stochastic_round

_MEAN, _VARIANCE = "running_mean", "running_var"
_STEPS_A_DEVIATION = 16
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


def write_statistics(
    change: Mapping[str, Tensor],
    base: Mapping[str, Tensor],
    entropy: bool,
    generator: torch.Generator,
) -> tuple[bytes, Tensors]:
    """Return the bytes, and the change that they decode to."""
    parts = [_in_steps(name, change[name], base).reshape(-1) for name in statistic_names(base)]
    if not parts:
        return b"", {}
    steps = stochastic_round(torch.cat(parts), generator).clamp_(-_MOST_STEPS, _MOST_STEPS).long()
    codes = 2 * steps.abs() - (steps < 0).long()
    bits = max(1, int(codes.max()).bit_length())
    return bytes([bits]) + write_codes(codes, bits, entropy), _change(steps, base)


def read_statistics(data: bytes, base: Mapping[str, Tensor], entropy: bool) -> Tensors:
    count = sum(base[name].numel() for name in statistic_names(base))
    if not count:
        return {}
    if not data or not 1 <= data[0] <= MAX_BITS:
        raise WireError("the running statistics are damaged")
    codes = read_codes(data[1:], count, data[0], entropy).long()
    return _change((codes >> 1) ^ -(codes & 1), base)


def _change(steps: Tensor, base: Mapping[str, Tensor]) -> Tensors:
    counts = {name: base[name].numel() for name in statistic_names(base)}
    return {
        name: _from_steps(name, part.view(base[name].shape), base)
        for name, part in zip(counts, steps.split(list(counts.values())), strict=True)
    }


def _variance_name(name: str) -> str:
    return name.removesuffix(_MEAN).removesuffix(_VARIANCE) + _VARIANCE


def _in_steps(name: str, change: Tensor, base: Mapping[str, Tensor]) -> Tensor:
    if not change.is_floating_point():
        return change.float()
    variance = base[_variance_name(name)] + _EPSILON
    if name.endswith(_MEAN):
        return change / variance.sqrt() * _STEPS_A_DEVIATION
    after = (base[name] + change).clamp(min=0) + _EPSILON
    return (after / variance).log() * (_STEPS_A_DEVIATION / 2)


def _from_steps(name: str, steps: Tensor, base: Mapping[str, Tensor]) -> Tensor:
    if not base[name].is_floating_point():
        return steps
    variance = base[_variance_name(name)] + _EPSILON
    if name.endswith(_MEAN):
        return steps / _STEPS_A_DEVIATION * variance.sqrt()
    return (variance * (steps / (_STEPS_A_DEVIATION / 2)).expm1()).maximum(-base[name])
