"""SignSGD's two codes (Bernstein et al., 2018): signs, and the majority's vote on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fl_lightning.codecs.backend import NUMPY, Array, Backend, backend_of, to_numpy
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.codes import (
    expand,
    from_codes,
    read_codes,
    round_to_codes,
    squeeze,
    write_codes,
)
from fl_lightning.codecs.payload import WireError, decode_number, encode_number, expect_length

_PLACES = 3 ** np.arange(5, dtype=np.uint8)
_VOTES_IN = (np.arange(3**5)[:, None] // _PLACES % 3 - 1).astype(np.int8)


@dataclass(frozen=True)
class Signs(ArrayCodec):
    """One bit a value, meaning ±`step`. A zero takes a random sign, so dead units do not drift."""

    step: Annotated[
        Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"],
        Field(description="What a sign stands for. `auto` sends each tensor's mean magnitude."),
    ] = "auto"
    entropy: Annotated[bool, Field(description="Entropy-code the signs where that is shorter.")] = (
        False
    )

    def encode(self, tensor: Array, generator: Any) -> bytes:
        header = encode_number(float(abs(tensor).mean())) if self.step == "auto" else b""
        signs = backend_of(tensor).xp.sign(tensor)
        return header + write_codes(round_to_codes(signs, -1, 2, 1, 1, generator), 1, self.entropy)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        step, data = (
            (decode_number(data[:4]), data[4:]) if self.step == "auto" else (self.step, data)
        )
        positive = read_codes(data, math.prod(shape), 1, self.entropy, backend=backend)
        return from_codes(positive, -step, 2 * step).reshape(tuple(shape))


@dataclass(frozen=True)
class Votes(ArrayCodec):
    """Each value becomes `step` times its sign, which is zero for a tie."""

    step: float
    entropy: bool = False

    def encode(self, tensor: Array, generator: Any) -> bytes:
        return pack_votes(backend_of(tensor).xp.sign(tensor), self.entropy)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        return backend.array(unpack_votes(data, shape, self.entropy).astype(np.float32)) * self.step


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
