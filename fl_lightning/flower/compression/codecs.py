"""Any codec, as one for the change to a whole model."""

import inspect
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor

from fl_lightning.errors import InputError
from fl_lightning.settings.fields import match_name
from fl_lightning.settings.methods import METHODS
from fl_lightning.settings.whole_model import ThriftSettings
from fl_lightning.wire.codecs import Codec, Plain, build_codec
from fl_lightning.wire.entropy import seal, unseal
from fl_lightning.wire.feedback import encode_keeping_error
from fl_lightning.wire.payload import Tensors, decode_count, encode_count
from fl_lightning.wire.statistics import statistic_names
from fl_lightning.wire.thrift import ThriftCodec

_NAMES = ("thrift", *(name for name, row in METHODS.items() if row.codec))
_MOST_BITS = 8.0


@dataclass(frozen=True)
class EachTensor:
    """A `Codec` with error feedback, behind `ThriftCodec`'s interface.

    The bytes are each tensor's length and code, then a CRC-32. Running statistics stay float32.
    """

    codec: Codec

    def encode(
        self, change: Mapping[str, Tensor], base: Tensors, error: Mapping[str, Tensor], key: int
    ) -> tuple[bytes, Tensors]:
        generator, parts, decoded = torch.Generator().manual_seed(key), [], {}
        for name, codec in self._codecs(base).items():
            data, _ = encode_keeping_error(codec, change[name] + error.get(name, 0), generator)
            parts += [encode_count(len(data)), data]
            decoded[name] = codec.decode(data, base[name].shape).reshape(base[name].shape)
        return seal(b"".join(parts), (key,)), decoded

    def decode(self, data: bytes, base: Tensors, key: int) -> Tensors:
        data, start, change = unseal(data, (key,)), 0, {}
        for name, codec in self._codecs(base).items():
            end, shape = start + 4 + decode_count(data[start : start + 4]), base[name].shape
            change[name], start = codec.decode(data[start + 4 : end], shape).reshape(shape), end
        return change

    def _codecs(self, base: Tensors) -> dict[str, Codec]:
        statistics = set(statistic_names(base))
        return {name: Plain() if name in statistics else self.codec for name in base}


ModelCodec = ThriftCodec | EachTensor


@dataclass(frozen=True)
class Codecs:
    up: ModelCodec
    _down: ModelCodec
    signature: int
    """The same on both sides if they were given the same codec."""

    @classmethod
    def named(cls, codec: Any, settings: Mapping[str, Any]) -> Self:
        """`codec` is a method's name, or a `Codec` as a class or an instance."""
        if isinstance(codec, str):
            checked = _checked(codec, settings)
            if isinstance(checked, ThriftSettings):
                up, down = ThriftCodec.pair(checked.bits, checked.entropy)
                return cls(up, down, _signature(up))
            codec = build_codec(METHODS[checked.name].codec, checked)
        elif inspect.isclass(codec) and issubclass(codec, Codec):
            codec = codec(**settings)
        elif settings or not isinstance(codec, Codec):
            raise InputError(
                f"the codec must be one of {', '.join(_NAMES)} or a Codec class, with its "
                f"settings, or else an instance of one; not {codec!r}"
            )
        return cls(EachTensor(codec), EachTensor(codec), _signature(codec))

    def down(self, versions: int) -> ModelCodec:
        """Return the codec for a node that many versions behind. Thrift gives each its bits."""
        if isinstance(self._down, EachTensor) or self._down.bits >= _MOST_BITS:
            return self._down
        most = math.floor(_MOST_BITS / self._down.bits)
        return replace(self._down, bits=self._down.bits * min(versions, most))


def _checked(codec: str, settings: Mapping[str, Any]) -> Any:
    if (name := match_name(codec, _NAMES)) is None:
        raise InputError(f"there is no codec {codec!r}; there are {', '.join(_NAMES)}")
    cls = METHODS[name].settings
    known = [key for key in cls.model_fields if key not in ("name", "lanes", "error_feedback")]
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"{name} has no setting {unknown[0]} here; it takes {', '.join(known)}")
    try:
        return cls(name=name, **settings)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{first['loc'][0]} = {first['input']!r}: {problem}") from None


def _signature(codec: object) -> int:
    plain = sorted(
        (name, value if isinstance(value, str) else float(value))
        for name, value in vars(codec).items()
        if isinstance(value, int | float | str)
    )
    return zlib.crc32(repr((type(codec).__name__, plain)).encode())
