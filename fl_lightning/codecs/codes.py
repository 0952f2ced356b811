"""Values as whole-number codes, by unbiased rounding, and codes as bytes.

Codes are packed at their width or, if asked for and shorter, entropy-coded.
No flag tells the two apart. A reader knows how long the packed form is, and a coded one is shorter.
"""

import math
from typing import Any
from zlib import crc32

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    backend_of,
    to_numpy,
)
from fl_lightning.codecs.entropy import Coder, Reader, Writer, seal, unseal
from fl_lightning.codecs.packing import code_dtype, pack, packed_length, unpack

_MODELLED_BITS = 8
"""Of a wider code, the bits below these are as good as random."""
_CONTEXT_BITS = 4
CHUNK = 32_768
"""Values that are worked on at a time, so that they stay in the CPU's cache."""


def stochastic_round(values: Array, generator: Any) -> Array:
    """Round up with a probability equal to the fractional part, else down.

    This is floor(x + U) for U uniform on [0, 1), in a form that float32 cannot carry a whole
    number out of. Draws are in row-major order, whatever the tensor's memory format.
    """
    backend = backend_of(values)
    below = backend.xp.floor(values)
    below += backend.uniform(values.shape, generator) < values - below
    return below


def round_to_codes(
    values: Array, low: float, span: float, steps: int, top: int, generator: Any
) -> Array:
    """Return min(top, floor((values − low) / span × steps + U)), for values of at least `low`.

    On the CPU, codes of up to 8 bits are found in fixed point, with 16 bits of U.
    """
    backend = backend_of(values)
    if not backend.is_host or top > 255:
        scaled = values - low
        scaled /= span
        scaled *= steps
        return stochastic_round(scaled, generator).clip(None, top)
    flat = to_numpy(backend.astype(values, "float32").reshape(-1))
    codes = np.empty(len(flat), np.uint8)
    noise = np.random.SFC64(backend.seed(generator))  # torch's would take longer than all the rest
    for start in range(0, len(flat), CHUNK):
        scaled = flat[start : start + CHUNK] - np.float32(low)
        scaled /= np.float32(span)
        scaled *= np.float32(steps << 16)
        fixed = np.rint(scaled, out=scaled).astype(np.int32)
        fixed += noise.random_raw((len(fixed) + 3) // 4).view(np.uint16)[: len(fixed)]
        fixed >>= 16
        if top < steps:
            fixed.clip(0, top, out=fixed)
        codes[start : start + CHUNK] = fixed
    return backend.array(codes.reshape(values.shape))


def from_codes(codes: Array, low: float, step: float) -> Array:
    """Return low + step × code for a vector of codes, as float32."""
    backend = backend_of(codes)
    values = backend.empty(len(codes), "float32")
    if not backend.is_host:
        return values.copy_(codes).mul_(step).add_(low)
    source, target = to_numpy(codes), to_numpy(values)
    for start in range(0, len(source), CHUNK):
        part = target[start : start + CHUNK]
        part[:] = source[start : start + CHUNK]
        part *= np.float32(step)
        part += np.float32(low)
    return values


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
