"""The columns of a run whose uplink is quantized: the widths that its clients used."""

import math
from collections import Counter

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.quantizers import Quantizer
from fl_lightning.codecs.spec import Role
from fl_lightning.wire.uplink import Uplink

from .base import Metrics


def _quantizer(uplink: Uplink) -> Quantizer | None:
    codec = getattr(uplink.codec.core, "codec", None)
    return codec if isinstance(codec, Quantizer) else None


def has_bit_widths(uplink: Uplink) -> bool:
    return _quantizer(uplink) is not None


class BitWidths:
    COLUMNS = ("bits", "min_bits", "max_bits")

    def __init__(self) -> None:
        self._values_at: Counter[int] = Counter()

    def count(self, uplink: Uplink, payload: Payload) -> None:
        if quantizer := _quantizer(uplink):
            for name in uplink.spec.names(Role.PARAMETER):
                width = quantizer.bits_in(payload[f"codes/{name}"])
                self._values_at[width] += math.prod(uplink.spec.shapes[name])

    def metrics(self) -> Metrics:
        if not (widths := self._values_at):
            return {}
        mean = sum(bits * count for bits, count in widths.items()) / widths.total()
        return dict(zip(self.COLUMNS, (mean, min(widths), max(widths)), strict=True))
