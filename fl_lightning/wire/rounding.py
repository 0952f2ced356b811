"""Unbiased rounding."""

import numpy as np
import torch
from torch import Tensor

CHUNK = 32_768
"""Values that are worked on at a time, so that they stay in the CPU's cache."""


def stochastic_round(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round up with a probability equal to the fractional part, else down.

    This is floor(x + U) for U uniform on [0, 1), in a form that float32 cannot carry a whole
    number out of. Draws are in row-major order, whatever the tensor's memory format.
    """
    below = values.floor()
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return below.add_(noise.lt_(values - below))


def round_to_codes(
    values: Tensor, low: float, span: float, steps: int, top: int, generator: torch.Generator
) -> Tensor:
    """Return min(top, floor((values − low) / span × steps + U)), for values of at least `low`.

    On the CPU, codes of up to 8 bits are found in fixed point, with 16 bits of U.
    """
    if values.device.type != "cpu" or top > 255:
        return stochastic_round((values - low).div_(span).mul_(steps), generator).clamp_(max=top)
    flat = values.detach().float().reshape(-1).numpy()
    codes = np.empty(len(flat), np.uint8)
    # Torch's generator would take longer than all the rest.
    noise = np.random.SFC64(int(torch.randint(2**62, (), generator=generator)))
    for start in range(0, len(flat), CHUNK):
        scaled = flat[start : start + CHUNK] - np.float32(low)
        scaled /= np.float32(span)
        scaled *= np.float32(steps << 16)
        fixed = np.rint(scaled, out=scaled).astype(np.int32)
        fixed += noise.random_raw((len(fixed) + 3) // 4).view(np.uint16)[: len(fixed)]
        fixed >>= 16
        if top < steps:
            fixed.clip(0, top, out=fixed)
        codes[start : start + CHUNK] = fixed
    return torch.from_numpy(codes).view(values.shape)


def from_codes(codes: Tensor, low: float, step: float) -> Tensor:
    """Return low + step × code for a vector of codes, as float32."""
    values = torch.empty(len(codes), dtype=torch.float32, device=codes.device)
    if codes.device.type != "cpu":
        return values.copy_(codes).mul_(step).add_(low)
    source, target = codes.numpy(), values.numpy()
    for start in range(0, len(source), CHUNK):
        part = target[start : start + CHUNK]
        part[:] = source[start : start + CHUNK]
        part *= np.float32(step)
        part += np.float32(low)
    return values
