"""SignSGD's downlink: the vote on each parameter, and the new running statistics."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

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


def pack_votes(votes: Tensor) -> bytes:
    """Pack values of −1, 0 and 1 in base 3, five to a byte: 1.6 bits each."""
    digits = (votes.reshape(-1) + 1).to(torch.uint8).numpy()
    return (np.pad(digits, (0, -len(digits) % 5)).reshape(-1, 5) @ _PLACES).tobytes()


def unpack_votes(data: bytes, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    expect_length(data, math.ceil(count / 5), f"{count} votes")
    numbers = np.frombuffer(data, np.uint8)
    if numbers.max(initial=0) >= 3**5:
        raise WireError("the votes are damaged")
    return torch.from_numpy(_VOTES_IN[numbers].reshape(-1)[:count]).view(tuple(shape))


def write_vote(votes: Mapping[str, Tensor], statistics: Mapping[str, Tensor]) -> Payload:
    return write_plain(statistics) | {f"votes/{n}": pack_votes(v) for n, v in votes.items()}


def apply_vote(weights: Tensors, vote: Payload, voted: Sequence[str], step: float) -> Tensors:
    """Return the next model. Server and clients both call this, so they agree to the bit."""
    result = weights | read_plain(vote, weights, weights.keys() - set(voted))
    for name in voted:
        votes = unpack_votes(part(vote, f"votes/{name}"), weights[name].shape)
        result[name] = weights[name] + step * votes.float()
    return result
