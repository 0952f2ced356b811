"""SignSGD's downlink: the vote on each parameter, and the new running statistics."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fl_lightning.wire.codes import expand, squeeze
from fl_lightning.wire.payload import (
    Payload,
    Tensors,
    WireError,
    expect_length,
    part,
    read_plain,
    write_plain,
)

_PLACES = 3 ** np.arange(5, dtype=np.uint8)
_VOTES_IN = (np.arange(3**5)[:, None] // _PLACES % 3 - 1).astype(np.int8)


def pack_votes(votes: Tensor, entropy: bool = False) -> bytes:
    """Pack values of −1, 0 and 1 in base 3, five to a byte, or entropy-code them if shorter."""
    digits = (votes.reshape(-1) + 1).to(torch.uint8)
    packed = (np.pad(digits.numpy(), (0, -len(digits) % 5)).reshape(-1, 5) @ _PLACES).tobytes()
    return min(packed, squeeze(digits, 2), key=len) if entropy else packed


def unpack_votes(data: bytes, shape: Sequence[int], entropy: bool = False) -> Tensor:
    count = math.prod(shape)
    if entropy and len(data) < math.ceil(count / 5):
        return expand(data, count, 2).to(torch.int8).sub_(1).view(tuple(shape))
    expect_length(data, math.ceil(count / 5), f"{count} votes")
    numbers = np.frombuffer(data, np.uint8)
    if numbers.max(initial=0) >= 3**5:
        raise WireError("the votes are damaged")
    return torch.from_numpy(_VOTES_IN[numbers].reshape(-1)[:count]).view(tuple(shape))


def write_vote(
    votes: Mapping[str, Tensor], statistics: Mapping[str, Tensor], entropy: bool
) -> Payload:
    packed = {f"votes/{name}": pack_votes(values, entropy) for name, values in votes.items()}
    return write_plain(statistics) | packed


def apply_vote(
    weights: Tensors, vote: Payload, voted: Sequence[str], step: float, entropy: bool
) -> Tensors:
    """Return the next model. Server and clients both call this, so they agree to the bit."""
    result = weights | read_plain(vote, weights, weights.keys() - set(voted))
    for name in voted:
        votes = unpack_votes(part(vote, f"votes/{name}"), weights[name].shape, entropy)
        result[name] = weights[name] + step * votes.float()
    return result
