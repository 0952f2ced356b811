"""SparseLoCo's message (Sarfi et al., 2025), and the downlink that relays such messages.

A tensor's message has four float32 levels, and then for each kept value its level in 2 bits and its
position in its tile. Its length follows from the tensor's shape.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.packing import pack, position_bits, unpack
from fl_lightning.codecs.payload import (
    WireError,
    decode_count,
    decode_plain,
    encode_count,
    encode_plain,
    expect_length,
)

SIDE = 64
_LEVELS, _LEVEL_BITS, _BIN_DEVIATIONS = 4, 2, 1.5
_COUNT_BYTES = len(encode_count(0))


class Tiling:
    """A tensor as tiles of up to 64 × 64, each of which keeps k in 4,096 of its values, or one.

    A vector is one row, and a kernel has a row for each output channel.
    """

    def __init__(self, shape: Sequence[int], k: int) -> None:
        self.size, rows = math.prod(shape), shape[0] if len(shape) > 1 else 1
        places = np.arange(self.size).reshape(rows, -1)
        height, width = (min(SIDE, side) for side in places.shape)
        padding = (0, -rows % height), (0, -places.shape[1] % width)
        places = np.pad(places, padding, constant_values=-1)
        tiles = places.reshape(len(places) // height, height, -1, width).swapaxes(1, 2)
        self._places = tiles.reshape(-1, height * width)
        """The flat index of each value of each tile, or −1 beyond the tensor's edge."""
        self._kept = np.maximum(1, (self._places >= 0).sum(1) * k // SIDE**2)
        self._tile_of = np.repeat(np.arange(len(self._kept)), self._kept)
        self._bits = position_bits(height * width) + _LEVEL_BITS

    def write(self, values: np.ndarray) -> bytes:
        flat, most = values.reshape(-1), self._kept.max()
        keys = np.where(self._places >= 0, -abs(flat[self._places]), np.inf)
        positions = keys.argpartition(most - 1, axis=1)[:, :most]
        order = np.take_along_axis(keys, positions, 1).argsort(axis=1, kind="stable")
        positions = np.take_along_axis(positions, order, 1)[np.arange(most) < self._kept[:, None]]
        kept = flat[self._places[self._tile_of, positions]].astype(np.float64)
        spread = _BIN_DEVIATIONS * kept.std(ddof=min(1, len(kept) - 1)) or 1.0
        codes = np.rint((kept - kept.mean()) / spread + _LEVELS // 2).clip(0, _LEVELS - 1)
        codes = codes.astype(np.int64)
        sums, counts = (np.bincount(codes, weights, _LEVELS) for weights in (kept, None))
        levels = (sums / counts.clip(min=1)).astype(np.float32)
        return encode_plain(levels) + pack(positions << _LEVEL_BITS | codes, self._bits)

    def read(self, data: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices that a message has values for, and those values."""
        levels = decode_plain(data[: 4 * _LEVELS], [_LEVELS])
        codes = unpack(data[4 * _LEVELS :], len(self._tile_of), self._bits)
        positions = codes >> _LEVEL_BITS
        if np.isfinite(levels).all() and positions.max() < self._places.shape[1]:
            indices = self._places[self._tile_of, positions]
            if indices.min() >= 0:
                return indices, levels[codes % _LEVELS]
        raise WireError("the kept values are damaged")

    def mean(self, messages: Sequence[bytes]) -> np.ndarray:
        """Average each value over the messages that have it. Their order makes no difference."""
        sums, senders = np.zeros((2, self.size), np.float32)
        for indices, values in map(self.read, sorted(messages)):
            sums[indices] += values
            senders[indices] += 1
        return sums / senders.clip(min=1)


@dataclass(frozen=True)
class LargestOfTiles(ModelCodec):
    """The uplink. A sender keeps e ← decay · e + Δ, sends the largest of e, and subtracts that."""

    k: int
    decay: float

    is_separable = True

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Any, Any]:
        payload, errors = {}, {}
        for name, values in change.items():
            tiling = Tiling(values.shape, self.k)
            wanted = values.reshape(-1) + (self.decay * state[name] if state else 0)
            payload[name] = tiling.write(wanted)
            errors[name] = wanted - tiling.mean([payload[name]])
        return payload, errors

    def decode(self, payload: Any, state: Any, context: Context) -> tuple[Arrays, Any]:
        shapes = context.spec.shapes.items()
        return {n: Tiling(s, self.k).mean([payload[n]]).reshape(s) for n, s in shapes}, None


@dataclass(frozen=True)
class Relay(ModelCodec):
    """The downlink. It sends a round's `messages`, and the model's change is what those make."""

    k: int
    lr: float
    messages: Mapping[str, Sequence[bytes]] = field(default_factory=dict)

    is_separable = True

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[Any, Any]:
        own = {name: self.messages[name] for name in change}
        return {name: encode_count(len(each)) + b"".join(each) for name, each in own.items()}, None

    def decode(self, payload: Any, state: Any, context: Context) -> tuple[Arrays, Any]:
        change = {}
        for name, shape in context.spec.shapes.items():
            mean = Tiling(shape, self.k).mean(_messages_in(payload[name]))
            change[name] = self.lr * mean.reshape(shape)
        return change, None


def _messages_in(relayed: bytes) -> list[bytes]:
    count, joined = decode_count(relayed[:_COUNT_BYTES]), relayed[_COUNT_BYTES:]
    length = max(1, len(joined) // max(1, count))
    expect_length(joined, count * length, f"{count} relayed messages")
    return [joined[start : start + length] for start in range(0, len(joined), length)]


def without_own(relayed: bytes, place: int) -> bytes:
    """Leave one message out. Its sender completes the rest by appending it."""
    messages = _messages_in(relayed)
    return relayed[:_COUNT_BYTES] + b"".join(messages[:place] + messages[place + 1 :])
