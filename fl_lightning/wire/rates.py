"""A message may have more than its codec's usual bits. One byte then says how many times more."""

from fl_lightning.codecs.payload import Payload, expect_length
from fl_lightning.codecs.stage import Stage

_PART = "rate/"


def write_rate(codec: Stage, scale: float) -> Payload:
    """Return the part for a scale, in quarters, or nothing if the codec would ignore it."""
    quarters = min(255, round(4 * scale))
    return {} if codec.core.at_rate(quarters / 4) == codec.core else {_PART: bytes([quarters])}


def read_rate(payload: Payload) -> float:
    data = payload.get(_PART, b"\4")
    expect_length(data, 1, "a rate")
    return data[0] / 4
