"""Leaving out the rows of large matrices that are all zeros, such as an embedding's unused ones."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from fl_lightning.codecs.masks import read_mask, write_mask
from fl_lightning.codecs.payload import decode_count, encode_count

Shape = tuple[int, ...]
_FEWEST_VALUES = 2**14
_SHORTEST_ROW = 16


class LiveRows:
    """Which rows of each tensor are coded. The bytes are a length, and one mask for all."""

    def __init__(self, shapes: Sequence[Shape], still: dict[int, np.ndarray]) -> None:
        self._shapes, self._still = shapes, still
        self._live = {i: ~mask for i, mask in still.items() if mask.any()}

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> Self:
        shapes = [array.shape for array in arrays]
        rows = {i: arrays[i].reshape(len(arrays[i]), -1) for i in _with_rows(shapes)}
        return cls(shapes, {i: ~(values != 0).any(1) for i, values in rows.items()})

    def to_bytes(self) -> bytes:
        mask = write_mask(np.concatenate([np.zeros(0, bool), *self._still.values()]))
        return encode_count(len(mask)) + mask

    @classmethod
    def read(cls, data: bytes, shapes: Sequence[Shape]) -> tuple[Self, bytes]:
        """Also return the bytes that follow."""
        end, counts = 4 + decode_count(data[:4]), {i: shapes[i][0] for i in _with_rows(shapes)}
        masks = np.split(
            read_mask(data[4:end], (sum(counts.values()),)),
            np.cumsum([*counts.values()], dtype=int),
        )
        return cls(shapes, dict(zip(counts, masks, strict=False))), data[end:]

    @property
    def counts(self) -> list[int]:
        return [
            int(self._live[i].sum()) * math.prod(shape[1:]) if i in self._live else math.prod(shape)
            for i, shape in enumerate(self._shapes)
        ]

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        live = self._live
        return [
            (array[live[i]] if i in live else array).reshape(-1) for i, array in enumerate(arrays)
        ]

    def scatter(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Undo `gather`."""
        arrays = []
        for i, (vector, shape) in enumerate(zip(vectors, self._shapes, strict=True)):
            arrays.append(np.zeros(shape, np.float32) if i in self._live else vector.reshape(shape))
            if i in self._live:
                arrays[i][self._live[i]] = vector.reshape(-1, *shape[1:])
        return arrays


def _with_rows(shapes: Sequence[Shape]) -> list[int]:
    return [
        i
        for i, shape in enumerate(shapes)
        if math.prod(shape) >= _FEWEST_VALUES and math.prod(shape[1:]) >= _SHORTEST_ROW
    ]
