"""Telling the user when a codec's noise is drowning the model."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from fl_lightning.codecs.backend import Arrays, to_numpy

log = logging.getLogger(__name__)

_MOST_NOISE = 0.5
"""Of the weights' energy. On the reference job, 0.3 costs a few points, 1 ten and 10 everything."""
_LONGEST_GAIN = 2**13
_PATIENCE = 5
"""Versions in a row. A fresh model's first steps are large, and so is their noise."""


@dataclass
class NoiseWatch:
    """Compares the energy of the error in clients' copies with that of the weights."""

    error: float = 0
    weights: float = 0
    noisy_versions: int = 0
    has_warned: bool = False

    def note(self, error: Arrays, target: Arrays) -> None:
        self.error += matrix_energy(error)
        self.weights += matrix_energy({name: target[name] for name in error})

    def end_version(self) -> None:
        share = self.error / self.weights if self.weights else 0
        self.error = self.weights = 0
        self.noisy_versions = self.noisy_versions + 1 if share > _MOST_NOISE else 0
        if self.noisy_versions == _PATIENCE and not self.has_warned:
            self.has_warned = True
            log.warning(
                "Thrift's noise is ruining training: clients' copies are off by %.0f%% of the "
                "weights' size. Raise `bits`, or let more clients take part in a round",
                100 * share**0.5,
            )


def matrix_energy(arrays: Arrays) -> float:
    """Return the sum of all squares. Short vectors may be gains near 1, which would swamp it."""
    matrices = (x for x in arrays.values() if x.ndim > 1 or math.prod(x.shape) > _LONGEST_GAIN)
    flat = (to_numpy(values).reshape(-1) for values in matrices)
    return sum(float(np.einsum("i,i", values, values)) for values in flat)
