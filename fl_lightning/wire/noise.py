"""Telling the user when a codec's noise is drowning the model, or what it has learned."""

import logging
import math
import statistics
from dataclasses import dataclass

import numpy as np

from fl_lightning.codecs.backend import Arrays, difference, to_numpy

log = logging.getLogger(__name__)

_OF_THE_WEIGHTS = 0.5
"""The share of their energy that noise may have. At 0.7, the reference job loses ten points."""
_OF_THE_PROGRESS = 5
"""The same for the change since the first model. At 8, a transformer loses 26 points."""
_PATIENCE = 5
"""Versions in a row. The first steps are large beside both, and so is their noise."""
_LONGEST_GAIN = 2**13


@dataclass
class NoiseWatch:
    errors: tuple[float, ...] = ()
    """The energy of the error in each copy of this version."""
    noisy_versions: int = 0
    has_warned: bool = False

    def note(self, error: Arrays) -> None:
        self.errors += (matrix_energy(error),)

    def end_version(self, target: Arrays, first: Arrays) -> None:
        noise, self.errors = statistics.fmean(self.errors or [0]), ()
        progress = sum(matrix_energy({n: difference(x, first[n])}) for n, x in target.items())
        bearable = min(_OF_THE_WEIGHTS * matrix_energy(target), _OF_THE_PROGRESS * progress)
        self.noisy_versions = self.noisy_versions + 1 if noise > bearable else 0
        if self.noisy_versions == _PATIENCE and not self.has_warned:
            self.has_warned = True
            log.warning(
                "Thrift's noise is ruining training: it swamps the clients' copies of the model. "
                "Raise `bits`, or let more clients take part in a round"
            )


def matrix_energy(arrays: Arrays) -> float:
    """Return the sum of all squares. Short vectors may be gains near 1, which would swamp it."""
    matrices = (x for x in arrays.values() if x.ndim > 1 or math.prod(x.shape) > _LONGEST_GAIN)
    flat = (to_numpy(values).reshape(-1) for values in matrices)
    return sum(float(np.einsum("i,i", values, values, dtype=np.float64)) for values in flat)
