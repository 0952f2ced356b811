"""Unsigned codes packed at their true width, least significant bit first.

The work is done by tensor operations on the codes' device, so only packed bytes reach the host.
On the CPU, NumPy is several times faster for the widths that divide a byte.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fl_lightning.wire.payload import expect_length

MAX_BITS = 24  # float32 counts exactly up to 2^24


def packed_length(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def position_bits(size: int) -> int:
    """Return the width of an index into `size` values."""
    return max(1, (size - 1).bit_length())


def code_dtype(bits: int) -> torch.dtype:
    return torch.uint8 if bits <= 8 else torch.int32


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


def _shifted(values: Tensor, left: int) -> Tensor:
    return values if left == 0 else values << left if left > 0 else values >> -left


def padded_rows(values: Tensor, width: int) -> Tensor:
    padding = -len(values) % width
    return (torch.cat([values, values.new_zeros(padding)]) if padding else values).view(-1, width)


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


def pack(codes: Tensor, bits: int) -> bytes:
    """Pack codes below 2^bits, in row-major order, into ceil(count × bits / 8) bytes."""
    codes_a_row, bytes_a_row = _group(bits)
    rows = padded_rows(codes.to(code_dtype(bits)).reshape(-1), codes_a_row)
    if codes.device.type == "cpu" and 8 % bits == 0:
        return _merged(rows.contiguous().view(-1).numpy(), bits).tobytes()
    packed = torch.zeros(len(rows), bytes_a_row, dtype=torch.uint8, device=codes.device)
    for code, byte, offset in _overlaps(bits):
        packed[:, byte].bitwise_or_(_shifted(rows[:, code], offset).to(torch.uint8))
    return packed.view(-1)[: packed_length(codes.numel(), bits)].cpu().numpy().tobytes()


def unpack(data: bytes, count: int, bits: int, device: torch.device | str = "cpu") -> Tensor:
    """Return the `count` codes that `pack` made `data` from."""
    expect_length(data, packed_length(count, bits), f"{count} codes of {bits} bits")
    codes_a_row, bytes_a_row = _group(bits)
    if torch.device(device).type == "cpu" and 8 % bits == 0:
        return torch.from_numpy(_parted(np.frombuffer(data, np.uint8), bits)[:count])
    packed = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).to(device)
    rows = padded_rows(packed, bytes_a_row).to(code_dtype(bits))
    codes = rows.new_zeros(len(rows), codes_a_row)
    for code, byte, offset in _overlaps(bits):
        codes[:, code].bitwise_or_(_shifted(rows[:, byte], -offset))
    return codes.view(-1)[:count].bitwise_and_(2**bits - 1)
