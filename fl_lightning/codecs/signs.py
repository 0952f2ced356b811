"""SignSGD's uplink (Bernstein et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fl_lightning.codecs.backend import NUMPY, Array, Backend, backend_of
from fl_lightning.codecs.base import ArrayCodec
from fl_lightning.codecs.codes import read_codes, write_codes
from fl_lightning.codecs.rounding import from_codes, round_to_codes


@dataclass(frozen=True)
class Signs(ArrayCodec):
    """One bit a value, meaning ±`step`. A zero takes a random sign, so dead units do not drift."""

    step: float = 1.0
    entropy: bool = False

    def encode(self, tensor: Array, generator: Any) -> bytes:
        signs = backend_of(tensor).xp.sign(tensor)
        return write_codes(round_to_codes(signs, -1, 2, 1, 1, generator), 1, self.entropy)

    def decode(self, data: bytes, shape: Sequence[int], backend: Backend = NUMPY) -> Array:
        positive = read_codes(data, math.prod(shape), 1, self.entropy, backend=backend)
        return from_codes(positive, -self.step, 2 * self.step).reshape(tuple(shape))
