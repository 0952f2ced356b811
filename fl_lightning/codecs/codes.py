"""A tensor's codes as bytes: packed at their width or, if asked for and shorter, entropy-coded.

No flag tells the two apart. A reader knows how long the packed form is, and a coded one is shorter.
"""

import math
from zlib import crc32

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    to_numpy,
)
from fl_lightning.codecs.entropy import Coder, Reader, Writer, seal, unseal
from fl_lightning.codecs.packing import code_dtype, pack, packed_length, unpack

_MODELLED_BITS = 8
"""Of a wider code, the bits below these are as good as random."""
_CONTEXT_BITS = 4


def write_codes(
    codes: Array, bits: int, entropy: bool, against: Array | None = None, header: bytes = b""
) -> bytes:
    """`against` holds similar codes of the same width, which the reader has too.

    `header` is what gives the codes their meaning. It is not written, but a stream's CRC covers it.
    """
    if entropy:
        coded = squeeze(codes, bits, against, header)
        if len(coded) < packed_length(math.prod(codes.shape), bits):
            return coded
    return pack(codes, bits)


def read_codes(
    data: bytes,
    count: int,
    bits: int,
    entropy: bool,
    against: Array | None = None,
    header: bytes = b"",
    backend: Backend = NUMPY,
) -> Array:
    if entropy and len(data) < packed_length(count, bits):
        return backend.array(expand(data, count, bits, against, header))
    return unpack(data, count, bits, backend)


def squeeze(codes: Array, bits: int, against: Array | None = None, header: bytes = b"") -> bytes:
    """Return the entropy-coded form, however long."""
    writer = Writer()
    code_stream(writer, _flat(codes), bits, against)
    return seal(writer.stream(), (math.prod(codes.shape), bits, against is None, crc32(header)))


def expand(
    data: bytes, count: int, bits: int, against: Array | None = None, header: bytes = b""
) -> Array:
    reader = Reader(unseal(data, (count, bits, against is None, crc32(header))))
    codes = code_stream(reader, np.zeros(count, np.int32), bits, against)
    return codes.astype(code_dtype(bits))


def _flat(codes: Array) -> np.ndarray:
    return to_numpy(codes.reshape(-1)).astype(np.int32)


def code_stream(
    coder: Coder, codes: np.ndarray, bits: int, against: Array | None = None
) -> np.ndarray:
    """Code each code's distance from its counterpart. At one bit, that is whether it flipped."""
    base = np.zeros_like(codes) if against is None else _flat(against)
    mask, low_bits = 2**bits - 1, max(0, bits - _MODELLED_BITS)
    moves, contexts = (codes - base) & mask, base >> max(0, bits - _CONTEXT_BITS)
    coded = coder.in_context(moves >> low_bits, 2 ** (bits - low_bits), contexts) << low_bits
    if low_bits:
        coded |= coder.uniform(moves & (2**low_bits - 1), 2**low_bits)
    return (coded + base) & mask


def to_unsigned(numbers: Array) -> Array:
    """Map 0, −1, 1, −2, … to 0, 1, 2, 3, …"""
    return (2 * numbers) ^ (numbers >> 31)


def to_signed(codes: Array) -> Array:
    return (codes >> 1) ^ -(codes & 1)
