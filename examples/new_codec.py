"""fl-lightning run digits method.name=examples/new_codec.py:Ternary method.threshold=0.5"""

import struct
from dataclasses import dataclass

import torch

import fl_lightning


@dataclass
class Ternary(fl_lightning.Codec):
    """Two bits a value: zero, or plus or minus the mean size of the large ones."""

    threshold: float = 0.7

    def encode(self, tensor: torch.Tensor, generator: torch.Generator) -> bytes:
        large = tensor.abs() >= self.threshold * tensor.abs().mean()
        size = tensor.abs()[large].mean().nan_to_num()
        return struct.pack("<f", size) + fl_lightning.pack(tensor.sign() * large + 1, bits=2)

    def decode(self, data: bytes, shape: torch.Size) -> torch.Tensor:
        (size,) = struct.unpack("<f", data[:4])
        codes = fl_lightning.unpack(data[4:], shape.numel(), bits=2)
        return (codes.float() - 1).view(shape) * size
