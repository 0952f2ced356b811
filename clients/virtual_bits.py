"""FedBiF's virtual bits: floats whose signs are the bits being trained."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from fl_lightning.codecs.codes import stochastic_round
from fl_lightning.settings.train import TrainSettings
from fl_lightning.wire.bitplanes import CodedTensor

from .training import Parameters, StepHook


@dataclass(frozen=True)
class Storage:
    """A float format for virtual bits. What is stored is v × `scale`."""

    dtype: torch.dtype
    scale: float = 1.0

    @property
    def smallest(self) -> float:
        """The least positive stored value that is safe from being flushed to zero."""
        info = torch.finfo(self.dtype)
        return max(info.tiny * info.eps, 2.0**-100)

    def store(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """Round float32 values without bias, so that updates below the format's spacing count."""
        if self.dtype == torch.float32:
            return values
        info = torch.finfo(self.dtype)
        values = values.clamp(-info.max, info.max)
        power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = power_of_two.mul_(info.eps).clamp_(min=self.smallest)
        return stochastic_round(values.div_(spacing), generator).mul_(spacing).to(self.dtype)


STORAGE = {
    "float32": Storage(torch.float32),
    "float16": Storage(torch.float16),
    "bfloat16": Storage(torch.bfloat16),
    # E4M3 spans 0.002 to 448, and virtual bits are mostly far below 1.
    "float8": Storage(torch.float8_e4m3fn, scale=64.0),
}


def first_magnitudes(weight: Tensor, bound: float, generator: torch.Generator) -> Tensor:
    """Return |v| drawn from U(0, bound)."""
    return torch.rand(weight.shape, generator=generator, device=weight.device).mul_(bound)


def inherited_bound(weight: Tensor, radius: float) -> float:
    """Return 1/√fan_in, which bounds a fresh layer's weights, or a larger `radius`.

    A flip of the highest bit moves a weight by `radius`, so a smaller bound would multiply the
    learning rate by their ratio.
    """
    return max(1 / math.sqrt(weight[0].numel()), radius)


@dataclass(frozen=True)
class Received:
    """A weight's codes as a round's training needs them. They are the same for every client."""

    step: float
    frozen: Tensor
    """The weights with every active bit at zero."""
    signs: dict[int, Tensor]
    """For each active position, in rising order: 1 where its bit is set, else −1."""

    @classmethod
    def of(
        cls, coded: CodedTensor, active: range, weight: Tensor, origin: Tensor | None = None
    ) -> Self:
        """The codes are of the weight, or of its change since an `origin`."""
        coded = replace(coded, codes=_laid_out(coded.codes, weight))
        bits = {i: coded.field(range(i, i + 1)).to(torch.int8) for i in active}
        frozen = coded.frozen(active)
        if origin is not None:
            frozen += origin.to(frozen.device)
        return cls(coded.step, frozen, {i: 2 * bit - 1 for i, bit in bits.items()})


def _laid_out(values: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copy into the weight's memory format, which keeps each step's arithmetic sequential."""
    return torch.empty_like(weight, dtype=dtype or values.dtype, requires_grad=False).copy_(values)


class VirtualBits:
    """Trains the active bits of one weight tensor: w = frozen + α · Σ_i 2^i · [v_i > 0].

    The gradient passes straight through, ∂L/∂v_i = ∂L/∂w, so autograd needs only `weight`: a step
    moves each v_i by its gradient and then writes `weight` anew.
    """

    def __init__(
        self,
        weight: Tensor,
        received: Received,
        magnitudes: dict[int, Tensor],
        storage: Storage,
        generator: torch.Generator,
    ) -> None:
        """`magnitudes` holds the stored |v| for each active position, in rising order."""
        self.weight, self._storage, self._generator = weight, storage, generator
        self._active = range(min(magnitudes), max(magnitudes) + 1)
        self._step, self._frozen = received.step, received.frozen
        self._velocity: dict[int, Tensor] = {}
        self.virtual: dict[int, Tensor] = {}
        for position, magnitude in magnitudes.items():
            # A magnitude of zero would lose the received bit.
            size = _laid_out(magnitude, weight, torch.float32).clamp_(min=storage.smallest)
            self.virtual[position] = storage.store(size.mul_(received.signs[position]), generator)
        self._write_weight()

    @torch.no_grad()
    def step(self, lr: float, settings: TrainSettings) -> None:
        """Take an SGD step on the virtual bits, with the weight's gradient."""
        if self.weight.grad is None:
            return
        for position, stored in self.virtual.items():
            virtual, change = stored.float(), self.weight.grad.to_dense()
            if settings.weight_decay:
                change = change.add(virtual, alpha=settings.weight_decay / self._storage.scale)
            if settings.momentum:
                if position not in self._velocity:
                    self._velocity[position] = torch.zeros_like(change)
                change = self._velocity[position].mul_(settings.momentum).add_(change)
            virtual.sub_(change, alpha=lr * self._storage.scale)
            self.virtual[position] = self._storage.store(virtual, self._generator)
        self.weight.grad = None
        self._write_weight()

    @torch.no_grad()
    def lend(self) -> None:
        """Put the highest virtual bits in the weight's place, for any optimizer to step on."""
        self.weight.copy_(self._highest())

    @torch.no_grad()
    def take_back(self) -> None:
        """Move every position's virtual bits as the optimizer has moved those that were lent."""
        change = (self.weight - self._highest()).mul_(self._storage.scale)
        for position, stored in self.virtual.items():
            self.virtual[position] = self._storage.store(stored.float() + change, self._generator)
        self._write_weight()

    def _highest(self) -> Tensor:
        return self.virtual[self._active[-1]].float() / self._storage.scale

    @torch.no_grad()
    def _write_weight(self) -> None:
        base = self._frozen
        for position, stored in self.virtual.items():
            bit = self.weight if base is self._frozen else torch.empty_like(self._frozen)
            torch.gt(stored.float(), 0, out=bit)
            base = torch.add(base, bit, alpha=self._step * 2**position, out=self.weight)

    def finish(self) -> tuple[Tensor, dict[int, Tensor]]:
        """Return each weight's active bits as one small number, and each position's stored |v|.

        Both are in row-major order. The virtual bits are used up.
        """
        codes, magnitudes = None, {}
        for position in reversed(self._active):
            virtual = self.virtual.pop(position).float().contiguous()
            bit = (virtual > 0).view(torch.uint8)
            codes = bit if codes is None else codes << 1 | bit
            magnitudes[position] = virtual.abs_().to(self._storage.dtype)
        return cast(Tensor, codes), magnitudes


class LentBits(StepHook):
    """Has any optimizer step on the virtual bits, by putting them in their weights' place."""

    def __init__(self, bits: Mapping[str, VirtualBits]) -> None:
        self._bits = bits

    def before_step(self, parameters: Parameters) -> None:
        for name in filter(parameters.__contains__, self._bits):
            self._bits[name].lend()

    def after_step(self, parameters: Parameters) -> None:
        for name in filter(parameters.__contains__, self._bits):
            self._bits[name].take_back()


class SgdOnBits(StepHook):
    """Takes SGD's step on the virtual bits itself, which spares the copies of `LentBits`.

    It uses up their weights' gradients, so the optimizer leaves those weights alone.
    """

    def __init__(
        self, bits: Mapping[str, VirtualBits], rates: Iterable[float], settings: TrainSettings
    ) -> None:
        self._bits, self._rates, self._settings = bits, iter(rates), settings

    def before_step(self, parameters: Parameters) -> None:
        lr = next(self._rates)
        for bits in self._bits.values():
            bits.step(lr, self._settings)
