"""A mask as bytes: none if it is all false, else its bits, deflated if that is shorter."""

import math
import zlib

import numpy as np

from fl_lightning.codecs.payload import WireError


def write_mask(mask: np.ndarray) -> bytes:
    if not mask.any():
        return b""
    packed = np.packbits(mask).tobytes()
    return min(packed, zlib.compress(packed, wbits=-15), key=len)


def read_mask(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    length = -(-count // 8)
    try:
        if len(data) < length:
            data = zlib.decompress(data, wbits=-15) if data else bytes(length)
    except zlib.error as error:
        raise WireError("a mask is damaged") from error
    if len(data) != length:
        raise WireError("a mask is damaged")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).view(bool).reshape(shape)
