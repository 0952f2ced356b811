"""FedBiF's weights: m-bit codes on a symmetric grid, of which a few bits are open each round."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fl_lightning.codecs.backend import backend_of
from fl_lightning.codecs.codes import read_codes, round_to_codes, write_codes
from fl_lightning.codecs.payload import Payload, decode_number, encode_number, part
from fl_lightning.link.meter import coding
from fl_lightning.seeding import Draw
from fl_lightning.settings.whole_model import FedBiFSettings

_FIRST_RADIUS = 1 / 16
"""The grid of a change reaches at least this far, relative to the first weights' RMS."""
_RADIUS_OVER_CHANGE = 4
"""It also reaches this far, relative to the change's own."""
_SPIKE = 1.25


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def is_learnt(weight: Tensor) -> bool:
    """Return whether a weight has more structure than a random draw, of any distribution.

    The largest singular value of m × n independent values of deviation σ is about σ(√m + √n).
    Training puts some well above that (Martin and Mahoney, 2021).
    """
    matrix = (weight - weight.mean()).flatten(1)
    with Draw(0, "power iteration").as_default():
        largest = torch.svd_lowrank(matrix, q=min(4, *matrix.shape), niter=4)[1][0]
    return bool(largest > _SPIKE * _rms(matrix) * sum(map(math.sqrt, matrix.shape)))


def active_positions(settings: FedBiFSettings, seed: int, round_: int) -> range:
    """Return the bit positions that all clients train in a round, which counts from 1.

    Where `active_bits` does not divide `bits`, the lowest group overlaps the one above it.
    """
    bits, active_bits = settings.bits, settings.active_bits
    groups = math.ceil(bits / active_bits)
    if settings.order == "random":
        turn = int(Draw(seed, "active bits", round_).for_numpy().integers(groups))
    else:
        turn = (round_ - 1) % groups
    lowest = max(0, bits - (turn + 1) * active_bits)
    return range(lowest, lowest + active_bits)


@dataclass(frozen=True)
class CodedTensor:
    """A code means α · code − R, where R is `radius` and α = R / 2^(bits − 1)."""

    codes: Tensor
    radius: float
    bits: int

    @classmethod
    def quantize(cls, weights: Tensor, bits: int, generator: torch.Generator) -> Self:
        radius = max(map(abs, torch.stack(torch.aminmax(weights)).tolist()))
        reach = radius or 1
        codes = round_to_codes(weights, -reach, 2 * reach, 2**bits, 2**bits - 1, generator)
        return cls(codes.to(torch.uint8), radius, bits)

    @classmethod
    def quantize_change(
        cls, weights: Tensor, origin: Tensor, bits: int, generator: torch.Generator
    ) -> Self:
        """Code `weights − origin`, on a grid that starts narrow and widens as the change grows."""
        change = weights - origin
        radius = float(max(_FIRST_RADIUS * _rms(origin), _RADIUS_OVER_CHANGE * _rms(change)))
        reach = radius or 1
        change.clamp_(-reach, reach)
        codes = round_to_codes(change, -reach, 2 * reach, 2**bits, 2**bits - 1, generator)
        return cls(codes.to(torch.uint8), radius, bits)

    @classmethod
    @coding()
    def read(
        cls,
        payload: Payload,
        name: str,
        like: Tensor,
        bits: int,
        entropy: bool = False,
        against: Tensor | None = None,
    ) -> Self:
        data, scale = part(payload, f"codes/{name}"), part(payload, f"scale/{name}")
        codes = read_codes(data, like.numel(), bits, entropy, against, scale, backend_of(like))
        return cls(codes.view(like.shape), decode_number(scale), bits)

    def write(self, name: str, entropy: bool = False, against: Tensor | None = None) -> Payload:
        scale = encode_number(self.radius)
        codes = write_codes(self.codes, self.bits, entropy, against, scale)
        return {f"codes/{name}": codes, f"scale/{name}": scale}

    @property
    def step(self) -> float:
        """α, the distance between neighbouring codes."""
        return self.radius / 2 ** (self.bits - 1)

    def field(self, active: range) -> Tensor:
        """Return each code's active bits as one small number."""
        return (self.codes >> active.start).bitwise_and_(2 ** len(active) - 1)

    def frozen(self, active: range) -> Tensor:
        """Return the weights as they would be with every active bit at zero."""
        mask = 2**self.bits - 1 - sum(2**position for position in active)
        return (self.codes & mask).float().sub_(2 ** (self.bits - 1)).mul_(self.step)
