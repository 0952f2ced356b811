"""SignSGD's downlink: the vote on each parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import Array, Arrays, to_numpy
from fl_lightning.codecs.base import Context
from fl_lightning.codecs.codes import expand, squeeze
from fl_lightning.codecs.payload import Payload, WireError, expect_length, part
from fl_lightning.codecs.stage import Stage

_PLACES = 3 ** np.arange(5, dtype=np.uint8)
_VOTES_IN = (np.arange(3**5)[:, None] // _PLACES % 3 - 1).astype(np.int8)


def pack_votes(votes: Array, entropy: bool = False) -> bytes:
    """Pack values of −1, 0 and 1 in base 3, five to a byte, or entropy-code them if shorter."""
    digits = (to_numpy(votes).reshape(-1) + 1).astype(np.uint8)
    packed = (np.pad(digits, (0, -len(digits) % 5)).reshape(-1, 5) @ _PLACES).tobytes()
    return min(packed, squeeze(digits, 2), key=len) if entropy else packed


def unpack_votes(data: bytes, shape: Sequence[int], entropy: bool = False) -> np.ndarray:
    count = math.prod(shape)
    if entropy and len(data) < math.ceil(count / 5):
        return (expand(data, count, 2).astype(np.int8) - 1).reshape(shape)
    expect_length(data, math.ceil(count / 5), f"{count} votes")
    numbers = np.frombuffer(data, np.uint8)
    if numbers.max(initial=0) >= 3**5:
        raise WireError("the votes are damaged")
    return _VOTES_IN[numbers].reshape(-1)[:count].reshape(shape)


@dataclass(frozen=True)
class Votes(Stage):
    """Each value becomes `step` times its sign, which is zero for a tie."""

    step: float
    entropy: bool = False

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Payload, Any]:
        sign = context.backend.xp.sign
        return {f"votes/{n}": pack_votes(sign(x), self.entropy) for n, x in change.items()}, None

    def decode(self, payload: Payload, state: Any, context: Context) -> tuple[Arrays, Any]:
        change = {}
        for name, shape in context.spec.shapes.items():
            votes = unpack_votes(part(payload, f"votes/{name}"), shape, self.entropy)
            change[name] = context.backend.array(votes.astype(np.float32)) * self.step
        return change, None
