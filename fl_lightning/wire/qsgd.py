"""QSGD (Alistarh et al., 2017): unbiased rounding to multiples of a bucket's L2 norm over s."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fl_lightning.wire.codecs import Device, DeviceCodec
from fl_lightning.wire.codes import read_codes, write_codes
from fl_lightning.wire.packing import padded_rows
from fl_lightning.wire.payload import WireError, decode_plain, encode_plain
from fl_lightning.wire.rounding import round_to_codes


@dataclass(frozen=True)
class QSGD(DeviceCodec):
    """Each bucket's norm as float32, then for each value s plus its signed level."""

    bits: int
    bucket: int | Literal["tensor"]
    entropy: bool = False

    @property
    def levels(self) -> int:
        """s: with a sign, the levels 0 to s fit into `bits`."""
        return int(2 ** (self.bits - 1) - 1)

    def encode(self, tensor: Tensor, generator: torch.Generator) -> bytes:
        rows = padded_rows(tensor.reshape(-1), self._width(tensor.numel()))
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64).float()
        shares = (rows / norms.where(norms > 0, 1)).view(-1)[: tensor.numel()].clamp_(-1, 1)
        codes = round_to_codes(shares, -1, 2, 2 * self.levels, 2 * self.levels, generator)
        header = encode_plain(norms)
        return header + write_codes(codes, self.bits, self.entropy, header=header)

    def decode(self, data: bytes, shape: Sequence[int], device: Device = "cpu") -> Tensor:
        count = math.prod(shape)
        width = self._width(count)
        buckets = math.ceil(count / width)
        header = data[: 4 * buckets]
        norms = decode_plain(header, [buckets, 1])
        codes = read_codes(
            data[4 * buckets :], count, self.bits, self.entropy, None, header, device
        )
        if not norms.isfinite().all() or (norms < 0).any() or codes.max() > 2 * self.levels:
            raise WireError("the norms or levels are damaged")
        rows = padded_rows(codes.float().sub_(self.levels), width)
        rows.mul_(norms.to(device) / self.levels)
        return rows.view(-1)[:count].view(tuple(shape))

    def _width(self, count: int) -> int:
        return count if self.bucket == "tensor" else min(self.bucket, count)
