"""Changes to BatchNorm's running statistics and to integer counters, as small whole numbers."""

import math
from dataclasses import dataclass

from fl_lightning.codecs.backend import Array, Arrays, is_floating
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.codes import read_codes, to_signed, to_unsigned, write_codes
from fl_lightning.codecs.packing import MAX_BITS
from fl_lightning.codecs.payload import Payload, WireError, expect_length, part
from fl_lightning.codecs.rounding import stochastic_round
from fl_lightning.codecs.spec import MEAN, ModelSpec, Role, variance_name
from fl_lightning.codecs.stage import Transform

_EPSILON = 1e-5
"""BatchNorm's own: variances below it make no difference."""
_MOST_STEPS = 2 ** (MAX_BITS - 1) - 1
_PART = "statistics/"


@dataclass(frozen=True)
class StatisticsCode:
    """A mean, and the deviation too, moves in steps of `step` times its channel's deviation.

    So the precision suits any scale, and a variance never turns negative. Counters are exact. The
    bytes are the width of the codes, then the codes. The work is done on the host.
    """

    context: Context
    step: float
    entropy: bool

    def encode(self, change: Arrays) -> bytes:
        host = self.context.backend.host
        parts = [self._in_steps(n, host.array(change[n])).reshape(-1) for n in self._counts()]
        if not parts:
            return b""
        steps = stochastic_round(host.xp.concatenate(parts), host.generator(self.context.key))
        codes = to_unsigned(host.astype(steps.clip(-_MOST_STEPS, _MOST_STEPS), "int64"))
        bits = max(1, int(codes.max()).bit_length())
        return bytes([bits]) + write_codes(codes, bits, self.entropy)

    def decode(self, data: bytes) -> Arrays:
        backend, counts = self.context.backend, self._counts()
        if not (total := sum(counts.values())):
            expect_length(data, 0, "the statistics of a model without any")
            return {}
        if not data or not 1 <= data[0] <= MAX_BITS:
            raise WireError("the running statistics are damaged")
        codes = read_codes(data[1:], total, data[0], self.entropy, backend=backend.host)
        steps, change = to_signed(backend.host.astype(codes, "int64")), {}
        for name, count in counts.items():
            own, steps = steps[:count].reshape(self.context.spec.shapes[name]), steps[count:]
            change[name] = backend.array(self._from_steps(name, own))
        return change

    def _counts(self) -> dict[str, int]:
        spec = self.context.spec
        return {name: math.prod(spec.shapes[name]) for name in spec.names(Role.STATISTIC)}

    def _base(self, name: str) -> Array:
        return self.context.backend.host.astype(self.context.base[name], "float32")

    def _variance(self, name: str) -> Array:
        return self._base(variance_name(name)).clip(0, None) + _EPSILON

    def _in_steps(self, name: str, change: Array) -> Array:
        host = self.context.backend.host
        if not is_floating(change):
            return host.astype(change, "float32")
        if name.endswith(MEAN):
            return change / host.xp.sqrt(self._variance(name)) / self.step
        after = (self._base(name) + change).clip(0, None) + _EPSILON
        return host.xp.log(after / self._variance(name)) / (2 * self.step)

    def _from_steps(self, name: str, steps: Array) -> Array:
        host = self.context.backend.host
        if not is_floating(self.context.base[name]):
            return steps
        steps, variance = host.astype(steps, "float32"), self._variance(name)
        if name.endswith(MEAN):
            return steps * self.step * host.xp.sqrt(variance)
        growth = variance * host.xp.expm1(steps * (2 * self.step))
        return host.xp.maximum(growth, -self._base(name))


class WithStatistics(Transform):
    """Also codes the running statistics, whose plain floats can outweigh a small model's codes."""

    def covers(self, spec: ModelSpec) -> list[str]:
        return spec.names(Role.PARAMETER, Role.STATISTIC)

    def before(self, change: Arrays, context: Context) -> tuple[Arrays, Payload]:
        parameters = {name: change[name] for name in context.spec.names(Role.PARAMETER)}
        data = self._code(context).encode(change)
        return parameters, {_PART: data} if data else {}

    def after(self, decoded: Arrays, payload: Payload, context: Context) -> Arrays:
        if not context.spec.names(Role.STATISTIC):
            return decoded
        return decoded | self._code(context).decode(part(payload, _PART))

    @staticmethod
    def _code(context: Context) -> StatisticsCode:
        return StatisticsCode(context, step=1 / 16, entropy=True)
