"""Scales for the rows and columns of arrays whose values are in unlike units.

A rotated code spreads its noise evenly over an array. That drowns the small coefficients of a
feature that is measured in large numbers, and they matter as much as any. So a row or column whose
weights and change are both far smaller than the array's is enlarged before it is coded, by a power
of two, and gets noise in proportion. A network's layers seldom have one.
"""

import math

import numpy as np

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.codes import read_codes, write_codes
from fl_lightning.codecs.payload import Payload

_LEAST_EXPONENT, _EXPONENT_BITS = 2, 5
_LEEWAY = 4
"""An enlarged change may have this much more energy than most. Without any, the noise that training
takes back would even the scales out, round by round."""
_SHORTEST_LINE = 4
"""A shorter row or column is often small by chance, and its scale costs more than its code."""
_LONGEST_COEFFICIENTS = 10_000
"""A vector that is most of the model gets a scale for each value, up to this length."""


def find_scales(weights: Arrays, change: Arrays) -> Payload:
    """Return the parts that `rescaled` takes, for the arrays that need any."""
    parts, total = {}, sum(values.size for values in change.values())
    for name, values in change.items():
        pair = [_as_matrix(weights[name]), _as_matrix(values)]
        are_coefficients = total / 2 < values.size < _LONGEST_COEFFICIENTS
        exponents = []
        for lines in "ij":
            of_weights, of_change = (_shares(matrix, lines) for matrix in pair)
            shares = np.fmax(of_weights, of_change / _LEEWAY)
            own = np.floor(-np.log2(shares, where=shares > 0, out=np.zeros_like(shares)) / 2)
            is_telling = are_coefficients or values.size >= _SHORTEST_LINE * len(own)
            own = own.clip(0, 2**_EXPONENT_BITS - 1).astype(np.int32)
            exponents.append(own := own * (is_telling & (own >= _LEAST_EXPONENT)))
            if lines == "i" and own.any():
                pair = [np.ldexp(matrix, own[:, None], dtype="f8") for matrix in pair]
        if (codes := np.concatenate(exponents).astype(np.uint8)).any():
            parts[f"scales/{name}"] = write_codes(codes, _EXPONENT_BITS, True)
    return parts


def rescaled(arrays: Arrays, payload: Payload, sign: int) -> Arrays:
    """Enlarge the rows and columns that a payload names, or with a `sign` of −1, undo that."""
    scaled = dict(arrays)
    for name, values in arrays.items():
        if (data := payload.get(f"scales/{name}")) is not None:
            rows, columns = (matrix := _as_matrix(values)).shape
            codes = sign * read_codes(data, rows + columns, _EXPONENT_BITS, True).astype(np.int8)
            scaled[name] = np.ldexp(matrix, codes[:rows, None] + codes[rows:]).reshape(values.shape)
    return scaled


def _as_matrix(values: np.ndarray) -> np.ndarray:
    return values.reshape(math.prod(values.shape[:1]), math.prod(values.shape[1:]))


def _shares(matrix: np.ndarray, lines: str) -> np.ndarray:
    """Return the energy of each row (`i`) or column (`j`) over their mean."""
    with np.errstate(all="ignore"):
        energies = np.einsum(f"ij,ij->{lines}", matrix, matrix, dtype="f8")
        return np.asarray(energies * len(energies) / energies.sum())
