"""Lossy codecs: a tensor and a generator in, bytes out, and back."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fl_lightning.plugins.loading import import_object
from fl_lightning.settings.config import Config
from fl_lightning.settings.method_settings import MethodSettings
from fl_lightning.wire.codes import read_codes, write_codes
from fl_lightning.wire.packing import MAX_BITS
from fl_lightning.wire.payload import decode_number, decode_plain, encode_number, encode_plain
from fl_lightning.wire.rounding import from_codes, round_to_codes


class Codec(ABC):
    """A way to compress one tensor. Its constructor's arguments are its settings.

    It keeps nothing between calls: many clients share one, and the server has another.
    """

    @abstractmethod
    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        """Return all that `decode` needs but the shape. Draw any randomness from `generator`.

        The tensor and the generator are on the CPU, wherever the client trains.
        """

    @abstractmethod
    def decode(self, data: bytes, shape: Sequence[int]) -> Tensor:
        """Return a float32 tensor on the CPU."""


Device = torch.device | str


class DeviceCodec(Codec):
    """One of ours, which can also unpack and decode where the tensor is wanted."""

    @abstractmethod
    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor: ...


def decode_on(device: Device, codec: Codec, data: bytes, shape: Sequence[int]) -> Tensor:
    if isinstance(codec, DeviceCodec):
        return codec.decode(data, shape, device)
    return codec.decode(data, shape).reshape(tuple(shape)).to(device)


class Plain(DeviceCodec):
    """float32."""

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        return encode_plain(tensor)

    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor:
        return decode_plain(data, shape).to(device)


@dataclass(frozen=True)
class Signs(DeviceCodec):
    """One bit a value, meaning ±`step`. A zero takes a random sign, so dead units do not drift."""

    step: float = 1.0
    entropy: bool = False

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        return write_codes(round_to_codes(tensor.sign(), -1, 2, 1, 1, generator), 1, self.entropy)

    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor:
        positive = read_codes(data, math.prod(shape), 1, self.entropy, device=device)
        return from_codes(positive, -self.step, 2 * self.step).view(tuple(shape))


class Quantizer(DeviceCodec):
    """Unbiased rounding onto 2^bits even levels from a tensor's minimum to its maximum.

    The bytes are the minimum and the maximum as float32, then the codes.
    """

    entropy: bool

    @abstractmethod
    def bits_for(self, span: float) -> int:
        """Return the width for a tensor whose maximum is `span` above its minimum."""

    def bits_in(self, data: bytes) -> int:
        return self.bits_for(self._header(data)[1])

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        low, high = torch.stack(torch.aminmax(tensor)).tolist()
        bits = self.bits_for(high - low)
        codes = round_to_codes(tensor, low, high - low or 1, 2**bits - 1, 2**bits - 1, generator)
        header = encode_number(low) + encode_number(high)
        return header + write_codes(codes, bits, self.entropy, header=header)

    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor:
        low, span = self._header(data)
        bits = self.bits_for(span)
        codes = read_codes(data[8:], math.prod(shape), bits, self.entropy, None, data[:8], device)
        return from_codes(codes, low, span / (2**bits - 1)).view(tuple(shape))

    @staticmethod
    def _header(data: bytes) -> tuple[float, float]:
        low = decode_number(data[:4])
        return low, decode_number(data[4:8]) - low


@dataclass(frozen=True)
class FixedWidth(Quantizer):
    bits: int
    entropy: bool = False

    def bits_for(self, span: float) -> int:
        return self.bits


@dataclass(frozen=True)
class FixedStep(Quantizer):
    """bits = max(1, ⌈log₂(span / step)⌉). Both sides work it out, so it is not sent."""

    step: float
    entropy: bool = False

    def bits_for(self, span: float) -> int:
        return math.ceil(math.log2(min(max(span / self.step, 2), 2**MAX_BITS)))


def at_width(bits: int | str, entropy: bool) -> Codec:
    """Return the codec for a setting that is a number of bits, or "float32"."""
    return FixedWidth(bits, entropy) if isinstance(bits, int) else Plain()


def method_codec(config: Config) -> Codec:
    """Build the codec that the job's row of the method table names."""
    return build_codec(config.row.codec, config.method)


def build_codec(codec: Any, settings: MethodSettings) -> Codec:
    """`codec` is an import path, a class, or an instance whose fields the settings may replace."""
    codec = import_object(codec)
    if not (inspect.isclass(codec) or is_dataclass(codec)):
        return cast(Codec, codec)
    build: Any = codec if inspect.isclass(codec) else partial(replace, cast(Any, codec))
    wanted = inspect.signature(codec if inspect.isclass(codec) else type(codec)).parameters
    return cast(Codec, build(**{name: value for name, value in settings if name in wanted}))
