"""Many tensors between the host and a device in one copy, since each copy has a fixed cost."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 256
"""That of CUDA's own allocations. Its fastest kernels need it."""


def to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return host tensors on a device, without waiting for it. On the CPU nothing is copied."""
    if device.type == "cpu" or not tensors:
        return list(tensors)
    *starts, end = accumulate((t.nbytes + -t.nbytes % _ALIGNMENT for t in tensors), initial=0)
    packed = torch.empty(end, dtype=torch.uint8)
    for place, tensor in zip(_views(packed, starts, tensors), tensors, strict=True):
        place.copy_(tensor)
    return _views(packed.to(device, non_blocking=True), starts, tensors)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the host, row-major and without their graph."""
    tensors = [tensor.detach().contiguous() for tensor in tensors]
    # The widest types go first, so that each tensor starts at a multiple of its type's size.
    away = sorted((t for t in tensors if not t.is_cpu), key=lambda tensor: -tensor.itemsize)
    if not away:
        return tensors
    packed = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in away]).cpu()
    *starts, _ = accumulate((tensor.nbytes for tensor in away), initial=0)
    moved = dict(zip(map(id, away), _views(packed, starts, away), strict=True))
    return [moved.get(id(tensor), tensor) for tensor in tensors]


def _views(packed: Tensor, starts: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    return [
        packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(starts, like, strict=True)
    ]
