"""Top-k sparsification: the largest values of a tensor, and where they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from fl_lightning.wire.codecs import Device, DeviceCodec
from fl_lightning.wire.codes import expand, squeeze
from fl_lightning.wire.packing import pack, packed_length, position_bits, unpack
from fl_lightning.wire.payload import WireError, decode_plain, encode_plain


@dataclass(frozen=True)
class TopK(DeviceCodec):
    """The values as float32, then their positions: as a list or a mask, whichever is shorter."""

    fraction: float
    entropy: bool = False

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        values, count = tensor.reshape(-1), tensor.numel()
        positions = values.abs().topk(self._kept(count), sorted=False).indices.sort().values
        mask = torch.zeros_like(values, dtype=torch.uint8).index_fill_(0, positions, 1)
        places = pack(positions, position_bits(count)) if self._listed(count) else pack(mask, 1)
        header = encode_plain(values[positions])
        if self.entropy:
            places = min(places, squeeze(mask, 1, header=header), key=len)
        return header + places

    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor:
        count = math.prod(shape)
        kept = self._kept(count)
        header = data[: 4 * kept]
        values = decode_plain(header, [kept])
        if not values.isfinite().all():
            raise WireError("the values are damaged")
        positions = self._positions(data[4 * kept :], count, header)
        if len(positions) != kept or positions[-1] >= count or (positions.diff() <= 0).any():
            raise WireError("the positions are damaged")
        dense = torch.zeros(count, device=device)
        return dense.index_copy_(0, positions.to(device), values.to(device)).view(tuple(shape))

    def _positions(self, data: bytes, count: int, header: bytes) -> Tensor:
        listed = self._listed(count)
        layout = (self._kept(count), position_bits(count)) if listed else (count, 1)
        if self.entropy and len(data) < packed_length(*layout):
            return expand(data, count, 1, header=header).nonzero().view(-1)
        codes = unpack(data, *layout)
        return codes.long() if listed else codes.nonzero().view(-1)

    def _kept(self, count: int) -> int:
        return math.ceil(Fraction(str(self.fraction)) * count)  # 0.07 × 100 is 7, not a hair more

    def _listed(self, count: int) -> bool:
        return self._kept(count) * position_bits(count) < count
