"""Error feedback: what a codec leaves out of one update is added to the next."""

import torch
from torch import Tensor

from fl_lightning.wire.codecs import Codec, decode_on

_NOISY_BELOW = 0.9


def encode_keeping_error(
    codec: Codec, tensor: Tensor, generator: torch.Generator
) -> tuple[bytes, Tensor]:
    """Return the bytes, and the part of `tensor` that they do not carry.

    A coarse unbiased codec errs by more than its input, so that the error would grow with every
    round. There the input is first shrunk by the factor that brings the result closest to `tensor`.
    """

    def attempt(values: Tensor) -> tuple[bytes, Tensor]:
        data = codec.encode(values, generator)
        return data, decode_on(tensor.device, codec, data, tensor.shape)

    data, sent = attempt(tensor)
    overlap, energy = float((sent * tensor).sum()), float(sent.square().sum())
    if 0 < overlap < _NOISY_BELOW * energy:
        data, sent = attempt(tensor * (overlap / energy))
    return data, tensor - sent
