"""Lossy codecs: a tensor and a generator in, bytes out, and back."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.settings.config import Config
from fl_lightning.settings.imports import import_object
from fl_lightning.wire.packing import MAX_BITS, pack, unpack
from fl_lightning.wire.payload import decode_number, encode_number
from fl_lightning.wire.rounding import stochastic_round


class Codec(ABC):
    @abstractmethod
    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes: ...

    @abstractmethod
    def decode(self, data: bytes, shape: Sequence[int]) -> Tensor: ...


class Signs(Codec):
    """One bit a value. A zero takes a random sign, so that dead units do not drift."""

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        coins = torch.rand(tensor.shape, generator=generator, device=tensor.device) < 0.5
        return pack(torch.where(tensor == 0, coins, tensor > 0), 1)

    def decode(self, data: bytes, shape: Sequence[int]) -> Tensor:
        return unpack(data, math.prod(shape), 1).float().mul_(2).sub_(1).view(tuple(shape))


class Quantizer(Codec):
    """Unbiased rounding onto 2^bits even levels from a tensor's minimum to its maximum.

    The bytes are the minimum and the maximum as float32, then the packed codes.
    """

    @abstractmethod
    def bits_for(self, span: float) -> int:
        """Return the width for a tensor whose maximum is `span` above its minimum."""

    def bits_in(self, data: bytes) -> int:
        return self.bits_for(self._header(data)[1])

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        low, high = torch.stack(torch.aminmax(tensor)).tolist()
        bits = self.bits_for(high - low)
        levels = (tensor - low).div_(high - low or 1).mul_(2**bits - 1)
        codes = stochastic_round(levels, generator).clamp_(max=2**bits - 1)
        return encode_number(low) + encode_number(high) + pack(codes, bits)

    def decode(self, data: bytes, shape: Sequence[int]) -> Tensor:
        low, span = self._header(data)
        bits = self.bits_for(span)
        codes = unpack(data[8:], math.prod(shape), bits)
        return codes.float().mul_(span / (2**bits - 1)).add_(low).view(tuple(shape))

    @staticmethod
    def _header(data: bytes) -> tuple[float, float]:
        low = decode_number(data[:4])
        return low, decode_number(data[4:8]) - low


@dataclass(frozen=True)
class FixedWidth(Quantizer):
    bits: int

    def bits_for(self, span: float) -> int:
        return self.bits


@dataclass(frozen=True)
class FixedStep(Quantizer):
    """bits = max(1, ⌈log₂(span / step)⌉). Both sides work it out, so it is not sent."""

    step: float

    def bits_for(self, span: float) -> int:
        return math.ceil(math.log2(min(max(span / self.step, 2), 2**MAX_BITS)))


def method_codec(config: Config) -> Codec:
    """Build the codec that the job's row of the method table names."""
    codec: type[Codec] = import_object(str(config.row.codec))
    return codec(**config.method.model_dump(include=set(inspect.signature(codec).parameters)))
