"""A codec of single tensors, as one of a whole model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fl_lightning.codecs.backend import Array, Arrays, Backend
from fl_lightning.codecs.base import ArrayCodec, Codec, Context
from fl_lightning.codecs.payload import Payload, WireError, part
from fl_lightning.codecs.stage import Sent, Stage, shrinkage
from fl_lightning.plugins.loading import describe


@dataclass(frozen=True)
class PerTensor(Stage):
    """Each tensor is one part. They are encoded in the model's order, with one generator."""

    codec: Codec

    @property
    def on_device(self) -> bool:
        return isinstance(self.codec, ArrayCodec)

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        generator = self._backend(context).generator(context.key)
        return {f"codes/{n}": self._encode(x, generator, context) for n, x in change.items()}, None

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        shapes = context.spec.shapes.items()
        return {n: self._decode(part(payload, f"codes/{n}"), s, context) for n, s in shapes}, None

    def send_closest(self, change: Arrays, state: Any, context: Context) -> Sent:
        """Only the tensors that need shrinking are encoded twice."""
        generator, payload, decoded = self._backend(context).generator(context.key), {}, {}
        for name, wanted in change.items():
            data = self._encode(wanted, generator, context)
            decoded[name] = self._decode(data, wanted.shape, context)
            if (factor := shrinkage(wanted, decoded[name])) != 1:
                data = self._encode(wanted * factor, generator, context)
                decoded[name] = self._decode(data, wanted.shape, context)
            payload[f"codes/{name}"] = data
        return Sent(payload, decoded, None)

    def _backend(self, context: Context) -> Backend:
        """A user's codec is promised torch tensors on the CPU."""
        if self.on_device:
            return context.backend
        from fl_lightning.codecs.torch_backend import TORCH

        return TORCH

    def _encode(self, values: Array, generator: Any, context: Context) -> bytes:
        values = self._backend(context).array(values)
        # A user's codec may work in place, and feedback still needs what it was given.
        data = self.codec.encode(values if self.on_device else values.clone(), generator)
        if not isinstance(data, bytes):
            raise TypeError(f"a codec's encode must return bytes, not {type(data).__name__}")
        return data

    def _decode(self, data: bytes, shape: Sequence[int], context: Context) -> Array:
        if isinstance(self.codec, ArrayCodec):
            return self.codec.decode(data, shape, context.backend)
        try:
            torch = self._backend(context)
            values = torch.array(self.codec.decode(data, torch.xp.Size(shape)))
        except WireError:
            raise
        except Exception as error:
            raise WireError(f"cannot decode {len(data)} bytes: {describe(error)}") from error
        if values.numel() != math.prod(shape):
            raise WireError(f"{len(data)} bytes decode to {values.numel()} values, not {shape}")
        return context.backend.array(values.reshape(tuple(shape)))
