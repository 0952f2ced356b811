"""Unbiased rounding."""

import torch
from torch import Tensor


def stochastic_round(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round up with a probability equal to the fractional part, else down.

    This is floor(x + U) for U uniform on [0, 1), in a form that float32 cannot carry a whole
    number out of. Draws are in row-major order, whatever the tensor's memory format.
    """
    below = values.floor()
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return below.add_(noise.lt_(values - below))
