"""Finding out whether a strategy takes a plain mean of its replies.

At a fraction of a bit, one decoded update is mostly noise. A mean cancels that. A strategy that
clips, squares, ranks or selects updates does not, and needs each one to be good by itself.
"""

from collections.abc import Mapping

import numpy as np

from fl_lightning.codecs.backend import Arrays

_SAMPLES_AN_ARRAY = 32
_TOLERANCE = 0.02
"""Of the mean change."""


class MeanCheck:
    """Keeps a few values of each mean that the replies allow, to compare with the next model."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[np.ndarray, float]] = {}
        self._start = np.zeros(0)

    def add(self, reply: Arrays, start: Arrays, metrics: Mapping[str, float]) -> None:
        """Any of the reply's `metrics` may be its weight."""
        values = _sample(reply)
        if len(values) != len(self._start):
            self._sums = {}
        self._start = _sample(start)
        for name, weight in {**metrics, "": 1.0}.items():
            total, weights = self._sums.get(name, (np.zeros(1), 0.0))
            self._sums[name] = total + weight * values, weights + weight

    def is_mean(self, model: Arrays) -> bool | None:
        """Judge the model that follows the replies so far. Without any, return None."""
        sums, self._sums, values = self._sums, {}, _sample(model)
        if not sums or len(values) != len(self._start):
            return None
        precision = max(float(np.finfo(array.dtype).eps) for array in model.values())
        rounding = 8 * max(precision, 1e-7) * np.linalg.norm(values)
        means = [total / weights for total, weights in sums.values() if weights > 0]
        return any(
            np.linalg.norm(values - mean)
            <= _TOLERANCE * np.linalg.norm(mean - self._start) + rounding
            for mean in means
        )


def _sample(arrays: Arrays) -> np.ndarray:
    picks = [
        x.flat[np.linspace(0, x.size - 1, _SAMPLES_AN_ARRAY, dtype=int)] for x in arrays.values()
    ]
    return np.concatenate(picks).astype(np.float64)
