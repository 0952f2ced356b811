"""NNCodec, an implementation of the standard ISO/IEC 15938-17, as a contestant in our study.

It is no dependency of ours, since it pins NumPy below 2 and its licence grants no patent rights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from nncodec import nnc

import fl_lightning

Change = dict[str, np.ndarray]


@dataclass(frozen=True)
class NNCodec(fl_lightning.ModelCodec):
    """Its dependent quantizer and its arithmetic coder, DeepCABAC.

    Adding 4 to a `qp` doubles the quantizer's step. A bitstream holds each tensor's name, so
    the tensors get numbers, which are shorter.
    """

    qp: int = -22
    vector_qp: int = -32

    def encode(self, change: Change, state: Any, context: Any) -> tuple[bytes, Any]:
        tensors = {str(number): change[name] for number, name in enumerate(context.spec.shapes)}
        steps = {key: self.qp if x.ndim > 1 else self.vector_qp for key, x in tensors.items()}
        stream = nnc.compress(
            tensors, None, qp_per_tensor=steps, row_skipping=True, return_bitstream=True
        )
        return bytes(stream), state

    def decode(self, payload: bytes, state: Any, context: Any) -> tuple[Change, Any]:
        tensors, shapes = nnc.decompress(bytearray(payload)), context.spec.shapes.items()
        return {
            name: tensors[str(n)].reshape(shape) for n, (name, shape) in enumerate(shapes)
        }, state
