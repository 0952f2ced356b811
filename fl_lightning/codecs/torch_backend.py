"""The codecs' operations on torch tensors, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_lightning.codecs import packing
from fl_lightning.codecs.backend import Array, Backend, clearly_largest, to_numpy


@dataclass(frozen=True)
class TorchBackend(Backend):
    device: torch.device

    xp = torch

    @property
    def is_host(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    @property
    def host(self) -> Backend:
        return TORCH

    def array(self, values: Array) -> Tensor:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        return values.detach().to(self.device).contiguous()

    def empty(self, count: int, dtype: str) -> Tensor:
        return torch.empty(count, dtype=getattr(torch, dtype), device=self.device)

    def astype(self, values: Tensor, dtype: str) -> Tensor:
        return values.to(getattr(torch, dtype))

    def generator(self, key: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(key)

    def seed(self, generator: torch.Generator) -> int:
        return int(torch.randint(2**62, (), generator=generator))

    def uniform(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return torch.rand(tuple(shape), generator=generator, device=self.device)

    def extremes(self, values: Tensor) -> tuple[float, float]:
        low, high = torch.stack(torch.aminmax(values)).tolist()
        return low, high

    def largest(self, values: Tensor, count: int) -> Tensor:
        if self.is_host and (positions := clearly_largest(to_numpy(values), count)) is not None:
            return self.array(positions)
        return values.topk(count, sorted=False).indices.sort().values

    def row_norms(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64).float()


TORCH = TorchBackend(torch.device("cpu"))


def unpack(data: bytes, count: int, bits: int, device: torch.device | str = "cpu") -> Tensor:
    """Return the `count` codes of that many `bits` that `pack` made `data` from, as a tensor."""
    return packing.unpack(data, count, bits, TorchBackend(torch.device(device)))
