"""From what a config names to a `ModelCodec` that the link can rely on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_lightning.codecs import packing
from fl_lightning.codecs.backend import TORCH, Array, Arrays, TorchBackend, to_numpy
from fl_lightning.codecs.base import ArrayCodec, Codec, Context, ModelCodec
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.trees import dump_tree, load_tree
from fl_lightning.plugins.construction import construct
from fl_lightning.plugins.loading import describe


def build_codec(part: Any, settings: Mapping[str, Any]) -> ModelCodec | None:
    """Build an import path, a class or an instance. `float32` codes nothing, and gives None."""
    codec = construct(part, settings)
    if isinstance(codec, Codec):
        return None if isinstance(codec, Float32) else PerTensor(codec)
    return codec if codec.is_separable else Isolated(codec)


@dataclass(frozen=True)
class PerTensor(ModelCodec):
    """A `Codec`, applied to each tensor in the model's order with one generator."""

    codec: Codec

    is_separable = True

    @property
    def on_device(self) -> bool:
        return isinstance(self.codec, ArrayCodec)

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[dict[str, bytes], Any]:
        # A user's codec is promised torch tensors on the CPU, and may change them in place.
        generator = (context.backend if self.on_device else TORCH).generator(context.key)
        payload = {}
        for name, values in change.items():
            given = values if self.on_device else TORCH.array(values).clone()
            payload[name] = data = self.codec.encode(given, generator)
            if not isinstance(data, bytes):
                raise TypeError(f"a codec's encode must return bytes, not {type(data).__name__}")
        return payload, None

    def decode(self, payload: dict[str, bytes], state: Any, context: Context) -> tuple[Arrays, Any]:
        shapes = context.spec.shapes.items()
        return {name: self._decode(payload[name], shape, context) for name, shape in shapes}, None

    def _decode(self, data: bytes, shape: Sequence[int], context: Context) -> Array:
        if isinstance(self.codec, ArrayCodec):
            return self.codec.decode(data, shape, context.backend)
        try:
            values = TORCH.array(self.codec.decode(data, TORCH.xp.Size(shape)))
        except WireError:
            raise
        except Exception as error:
            raise WireError(f"cannot decode {len(data)} bytes: {describe(error)}") from error
        if values.numel() != math.prod(shape):
            raise WireError(f"{len(data)} bytes decode to {values.numel()} values, not {shape}")
        return context.backend.array(values.reshape(tuple(shape)))


@dataclass(frozen=True)
class Isolated(ModelCodec):
    """A user's `ModelCodec`. It gets copies, and its states are held as bytes between calls.

    So it may change either in place, and it sees the same state after a resume as without one. A
    state that still equals `init`'s is held as None, and then never has to be kept or sent.
    """

    codec: ModelCodec

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Any, Any]:
        copies = {name: np.array(array) for name, array in change.items()}
        data, state = self._call("encode", copies, state, context)
        if isinstance(data, bytes):
            return data, state
        if not (isinstance(data, dict) and data.keys() == change.keys()):
            raise TypeError(
                f"{self._name}.encode must give bytes, or a dict of bytes with the change's names"
            )
        if not all(isinstance(each, bytes) for each in data.values()):
            raise TypeError(f"each value of {self._name}.encode's dict must be bytes")
        return data, state

    def decode(self, payload: Any, state: Any, context: Context) -> tuple[Arrays, Any]:
        try:
            decoded, state = self._call("decode", payload, state, context)
        except Exception as error:  # its sender could decode these bytes when it made them
            raise WireError(f"the codes are damaged: {type(error).__name__}: {error}") from error
        change = {}
        for name, shape in context.spec.shapes.items():
            if name not in decoded or np.shape(decoded[name]) != shape:
                raise WireError(f"{self._name}.decode must give {name} the shape {shape}")
            change[name] = np.array(to_numpy(decoded[name]), np.float32)
            if not np.isfinite(change[name]).all():
                raise WireError(f"{self._name}.decode gave NaN or infinity: {name} is damaged")
        return change, state

    def _call(self, method: str, given: Any, held: bytes | None, context: Context) -> Any:
        first = self._dumped(self.codec.init(context.spec))
        state, public = load_tree(held or first), Context(context.key, context.spec)
        result = getattr(self.codec, method)(given, state, public)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"{self._name}.{method} must return a pair, whose second is the state")
        after = self._dumped(result[1])
        return result[0], None if after == first else after

    def _dumped(self, state: Any) -> bytes:
        try:
            return dump_tree(state)
        except TypeError as error:
            raise TypeError(
                f"the state of {self._name} must be dicts and lists of arrays, bytes, numbers and "
                f"strings: {error}"
            ) from None

    @property
    def _name(self) -> str:
        return type(self.codec).__name__


def unpack(data: bytes, count: int, bits: int, device: Any = "cpu") -> Array:
    """Return the `count` codes of that many `bits` that `pack` made `data` from, as a tensor."""
    return packing.unpack(data, count, bits, TorchBackend(device))
