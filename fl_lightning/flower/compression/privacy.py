"""Keeping the bound of Flower's client-side clipping, which a codec's noise would break.

The node notes that its app's update lies within the clipping norm. The server then clips the
decoded update to that norm again, measured from the very model that the strategy sent.
"""

import math

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fl_lightning.codecs.backend import Arrays
from fl_lightning.flower.compression.records import change_energy, energy, is_float
from fl_lightning.wire.flower_private import KEY_CLIPPING_NORM


def clipping_norm(request: RecordDict) -> float | None:
    for record in request.config_records.values():
        norm = record.get(KEY_CLIPPING_NORM)
        if isinstance(norm, int | float) and norm > 0:
            return float(norm)
    return None


def is_clipped(reply: ArrayRecord, received: ArrayRecord, norm: float) -> bool:
    """An app may use the same key for something else, and its updates must then stay whole."""
    after, before = _floats(reply, received)
    rounding = math.sqrt(
        sum(energy([x]) * float(np.finfo(x.dtype).eps) ** 2 for x in after.values())
    )
    return bool(after) and math.sqrt(change_energy(after, before)) <= 1.01 * norm + rounding


def clipped(reply: ArrayRecord, sent: ArrayRecord, norm: float) -> ArrayRecord:
    """Return the reply with its update shrunk to at most `norm`, after rounding to its types."""
    after, before = _floats(reply, sent)
    shrunk, factor, margin = after, 1.0, 1e-6
    while (size := math.sqrt(change_energy(shrunk, before))) > norm and factor:
        factor, margin = factor * norm / size * max(0, 1 - margin), 4 * margin
        shrunk = {
            name: np.asarray(before[name] + factor * (x.astype("f8") - before[name]), x.dtype)
            for name, x in after.items()
        }
    return ArrayRecord({n: Array(shrunk[n]) if n in shrunk else a for n, a in reply.items()})


def _floats(after: ArrayRecord, before: ArrayRecord) -> tuple[Arrays, Arrays]:
    """Return the float arrays that both records have, with the same shape."""
    names = [
        name
        for name, array in after.items()
        if name in before and is_float(array) and tuple(array.shape) == tuple(before[name].shape)
    ]
    return {n: after[n].numpy() for n in names}, {n: before[n].numpy() for n in names}
