"""A split model's front on its way to be averaged, and back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.codecs.backend import TORCH
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.floats import Float32
from fl_lightning.codecs.payload import Payload, part, read_plain, write_plain
from fl_lightning.link.meter import coding
from fl_lightning.models.tensors import Tensors


@dataclass(frozen=True)
class Fronts:
    """Quantized, the parameters go down as they are and come back as their change.

    The server adds that change to its own float32 front, so the downlink's rounding never builds
    up. Running statistics, and everything in an unquantized front, travel as float32 values.
    """

    codec: ArrayCodec
    trained: Collection[str]

    @property
    def coded(self) -> Collection[str]:
        return () if isinstance(self.codec, Float32) else self.trained

    @coding()
    def write(
        self,
        front: Mapping[str, Tensor],
        generator: torch.Generator,
        since: Mapping[str, Tensor] | None = None,
    ) -> Payload:
        payload = write_plain(front, [name for name in front if name not in self.coded])
        for name in self.coded:
            values = front[name].detach()
            values = values if since is None else values - since[name]
            payload[f"codes/{name}"] = self.codec.encode(values, generator)
        return payload

    @coding()
    def read(self, payload: Payload, like: Mapping[str, Tensor], add: bool = False) -> Tensors:
        """The result is on the host. With `add`, the payload holds changes to `like`."""
        front = read_plain(payload, like, [name for name in like if name not in self.coded])
        for name in self.coded:
            data = part(payload, f"codes/{name}")
            values = self.codec.decode(data, like[name].shape, TORCH)
            front[name] = like[name] + values if add else values
        return front
