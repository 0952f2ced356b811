"""PowerSGD (Vogels et al., 2019): one step of power iteration a round, on each tensor."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fl_lightning.codecs.backend import Arrays
from fl_lightning.codecs.base import Context, ModelCodec
from fl_lightning.codecs.payload import WireError, decode_plain, encode_plain


@dataclass(frozen=True)
class PowerSGD(ModelCodec):
    """For a tensor as a matrix M, send P = orthonormal(MQ) and Q = MᵀP, and keep Q for next time.

    Each sender iterates alone and sends both factors, so a round needs only one exchange. Products
    use `einsum`, whose order of summing does not depend on the number of threads.
    """

    rank: Annotated[int, Field(ge=1, le=1024, description="The rank of each matrix's change.")] = 2
    dense_up_to: Annotated[
        int, Field(ge=0, description="A tensor of up to this many values is sent whole.")
    ] = 0

    is_separable = True

    def encode(self, change: Arrays, state: Any, context: Context) -> tuple[dict[str, bytes], Any]:
        rng, payload, kept = np.random.default_rng(context.key), {}, dict(state or {})
        for name, tensor in change.items():
            if not self._is_factored(tensor.shape):
                payload[name] = encode_plain(tensor)
                continue
            matrix = tensor.reshape(len(tensor), -1)
            q = kept.pop(name, None)
            q = rng.standard_normal((self.rank, matrix.shape[1]), np.float32) if q is None else q
            p = _orthonormal(np.einsum("ij,rj->ri", matrix, _orthonormal(q)))
            q = np.einsum("ij,ri->rj", matrix, p)
            payload[name] = encode_plain(np.hstack([p, q]))
            if q.any(axis=1).all():  # a row of zeros would stay one for good
                kept[name] = q
        return payload, kept

    def decode(self, payload: dict[str, bytes], state: Any, context: Context) -> tuple[Arrays, Any]:
        change = {}
        for name, shape in context.spec.shapes.items():
            if self._is_factored(shape):
                both = decode_plain(payload[name], (self.rank, shape[0] + math.prod(shape[1:])))
                change[name] = np.einsum("ri,rj->ij", *np.hsplit(both, [shape[0]])).reshape(shape)
            else:
                change[name] = decode_plain(payload[name], shape)
            if not np.isfinite(change[name]).all():
                raise WireError("the factors are damaged")
        return change, state

    def _is_factored(self, shape: tuple[int, ...]) -> bool:
        """Vectors, small matrices and those no larger than their factors travel plainly."""
        if len(shape) < 2 or (count := math.prod(shape)) <= self.dense_up_to:
            return False
        return self.rank * (shape[0] + math.prod(shape[1:])) < count


def _orthonormal(vectors: np.ndarray) -> np.ndarray:
    """Gram–Schmidt on the rows. One that depends on those before it becomes zero."""
    rows = vectors.astype(np.float64)
    for index, (row, before) in enumerate(zip(rows, np.square(rows).sum(1), strict=True)):
        row -= np.einsum("ri,r->i", rows[:index], np.einsum("ri,i->r", rows[:index], row))
        energy = np.square(row).sum()
        row *= energy**-0.5 if energy > 1e-12 * before else 0
    return rows.astype(np.float32)
