"""Rounding to a grid that follows each tensor's size, with entropy coding."""

import math
import struct
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.codes import code_stream, to_signed, to_unsigned
from fl_lightning.codecs.entropy import Reader, Writer, seal, unseal

_HEADER = struct.Struct("<fB")
_SMALL_TENSOR = 500
"""A tensor of up to so many values has a step of at most 1. It costs little, and acts on much."""


@dataclass(frozen=True)
class Round(ModelCodec):
    """Each value becomes the nearest multiple of `step` × its tensor's root mean square.

    The bytes are each tensor's spacing and code width, one range-coded stream, and a CRC-32.
    """

    step: Annotated[
        float, Field(ge=0.01, le=100, description="The spacing, over a tensor's root mean square.")
    ] = 3.2

    is_separable = True
    may_shrink = False  # it never errs by more than its input, and its overshoot offsets the delay

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[bytes, Any]:
        headers, writer = b"", Writer()
        for tensor in change.values():
            values = tensor.reshape(-1)
            spacing = self._spacing(values)
            codes = to_unsigned(np.rint(values / np.float32(spacing or 1)).astype(np.int32))
            if bits := int(codes.max()).bit_length():
                code_stream(writer, codes, bits)
            headers += _HEADER.pack(spacing, bits)
        return seal(headers + writer.stream(), _layout(context)), state

    def decode(self, payload: bytes, state: Any, context: Context) -> tuple[Arrays, Any]:
        data, shapes = unseal(payload, _layout(context)), context.spec.shapes
        end, change = _HEADER.size * len(shapes), {}
        reader, headers = Reader(data[end:]), _HEADER.iter_unpack(data[:end])
        for (name, shape), (spacing, bits) in zip(shapes.items(), headers, strict=True):
            codes = np.zeros(math.prod(shape), np.int32)
            codes = code_stream(reader, codes, bits) if bits else codes
            change[name] = (to_signed(codes).astype(np.float32) * spacing).reshape(shape)
        return change, state

    def _spacing(self, values: np.ndarray) -> float:
        step = min(self.step, 1) if values.size <= _SMALL_TENSOR else self.step
        spacing = step * math.sqrt(np.square(values, dtype=np.float64).mean())
        peak = float(np.abs(values).max())
        # Values of one size would all round to zero, however long their error were fed back.
        return float(np.float32(spacing if peak > 0.501 * spacing else peak))


def _layout(context: Context) -> list[int]:
    return [math.prod(shape) for shape in context.spec.shapes.values()]
