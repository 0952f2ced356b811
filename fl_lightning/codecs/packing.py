"""Unsigned codes packed at their true width, least significant bit first.

The work is done on the codes' device, so only packed bytes cross to the host and back.
"""

import math
from collections.abc import Iterator

import numpy as np

from fl_lightning.codecs.backend import (
    NUMPY,
    Array,
    Backend,
    backend_of,
    is_tensor,
    to_numpy,
)
from fl_lightning.codecs.payload import expect_length

MAX_BITS = 24  # float32 counts exactly up to 2^24
_WORDS = 16_384  # are worked on at a time, so that they stay in the CPU's cache


def packed_length(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def position_bits(size: int) -> int:
    """Return the width of an index into `size` values."""
    return max(1, (size - 1).bit_length())


def code_dtype(bits: int) -> str:
    return "uint8" if bits <= 8 else "int32"


def _group(bits: int) -> tuple[int, int]:
    """Return the fewest codes that fill whole bytes, and how many bytes they fill."""
    codes = 8 // math.gcd(8, bits)
    return codes, codes * bits // 8


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Yield (code, byte, the code's first bit less the byte's) wherever the two share bits."""
    for code in range(_group(bits)[0]):
        first = code * bits
        for byte in range(first // 8, (first + bits - 1) // 8 + 1):
            yield code, byte, first - 8 * byte


def _shifted(values: Array, left: int) -> Array:
    return values if left == 0 else values << left if left > 0 else values >> -left


def padded_rows(values: Array, width: int) -> Array:
    if padding := -len(values) % width:
        xp = backend_of(values).xp
        zeros = values.new_zeros(padding) if is_tensor(values) else np.zeros(padding, values.dtype)
        values = xp.concatenate([values, zeros])
    return values.reshape(-1, width)


def _zeros(rows: int, width: int, dtype: str, backend: Backend) -> Array:
    zeros = backend.empty(rows * width, dtype).reshape(rows, width)
    zeros[:] = 0
    return zeros


def _merged(codes: np.ndarray, bits: int) -> np.ndarray:
    """Merge neighbours, read as one 16-bit word, until the bytes are full."""
    if bits == 1:
        return np.packbits(codes, bitorder="little")
    while bits < 8:
        pairs = codes.view("<u2")
        codes, bits = (pairs >> (8 - bits) | pairs).astype(np.uint8), 2 * bits
    return codes


def _parted(packed: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return np.unpackbits(packed, bitorder="little")
    if bits == 8:
        return packed.copy()
    pairs = _parted(packed, 2 * bits).astype("<u2")
    pairs |= pairs << (8 - bits)
    pairs &= (2**bits - 1) * 0x0101
    return pairs.view(np.uint8)


def _halves(bits: int) -> Iterator[tuple[int, int, int]]:
    """Yield the three steps that close the gaps between a 64-bit word's eight codes.

    Each is the mask of the lower run of codes in every pair of runs, the distance that the upper
    run moves, and the width of a run.
    """
    for lane in (8, 16, 32):
        run = bits * lane // 8
        yield sum(2**run - 1 << start for start in range(0, 64, 2 * lane)), lane - run, run


def _low_bytes(words: np.ndarray, count: int) -> np.ndarray:
    """Return a view of each word's lowest bytes, as one item."""
    return np.ndarray(len(words), f"V{count}", words, strides=(8,))


def _squeezed(codes: np.ndarray, bits: int) -> bytes:
    words = codes.view("<u8").copy()
    for start in range(0, len(words), _WORDS):
        part = words[start : start + _WORDS]
        for mask, distance, _ in _halves(bits):
            upper = (part & ~np.uint64(mask)) >> distance
            part &= mask
            part |= upper
    return _low_bytes(words, bits).tobytes()


def _spread(packed: np.ndarray, bits: int) -> np.ndarray:
    words = np.zeros(len(packed) // bits, "<u8")
    _low_bytes(words, bits)[:] = packed.view(f"V{bits}")
    for start in range(0, len(words), _WORDS):
        part = words[start : start + _WORDS]
        for mask, distance, run in reversed([*_halves(bits)]):
            upper = (part & mask << run) << distance
            part &= mask
            part |= upper
    return words.view(np.uint8)


def pack(codes: Array, bits: int) -> bytes:
    """Pack whole numbers below 2^bits, in row-major order, into ceil(count × bits / 8) bytes.

    `codes` is a tensor or a NumPy array, and `bits` is at most 24.
    """
    backend, (codes_a_row, bytes_a_row) = backend_of(codes), _group(bits)
    flat = backend.astype(codes, code_dtype(bits)).reshape(-1)
    if backend.is_host:
        backend, flat = NUMPY, NUMPY.array(flat)
    if backend.is_host and 8 % bits == 0:
        return _merged(padded_rows(flat, codes_a_row).reshape(-1), bits).tobytes()
    if backend.is_host and bits < 8:
        return _squeezed(padded_rows(flat, 8).reshape(-1), bits)[: packed_length(len(flat), bits)]
    rows = padded_rows(flat, codes_a_row)
    packed = _zeros(len(rows), bytes_a_row, "uint8", backend)
    for code, byte, offset in _overlaps(bits):
        column = packed[:, byte]
        column |= backend.astype(_shifted(rows[:, code], offset), "uint8")
    return to_numpy(packed.reshape(-1)[: packed_length(len(flat), bits)]).tobytes()


def unpack(data: bytes, count: int, bits: int, backend: Backend = NUMPY) -> Array:
    """Return the `count` codes that `pack` made `data` from."""
    expect_length(data, packed_length(count, bits), f"{count} codes of {bits} bits")
    packed, (codes_a_row, bytes_a_row) = np.frombuffer(data, np.uint8), _group(bits)
    if backend.is_host and 8 % bits == 0:
        return backend.array(_parted(packed, bits)[:count])
    if backend.is_host and bits < 8:
        return backend.array(_spread(padded_rows(packed, bits).reshape(-1), bits)[:count])
    worker = NUMPY if backend.is_host else backend
    rows = worker.astype(padded_rows(worker.array(packed), bytes_a_row), code_dtype(bits))
    codes = _zeros(len(rows), codes_a_row, code_dtype(bits), worker)
    for code, byte, offset in _overlaps(bits):
        column = codes[:, code]
        column |= _shifted(rows[:, byte], -offset)
    codes &= 2**bits - 1
    return backend.array(codes.reshape(-1)[:count])
