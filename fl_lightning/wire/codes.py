"""A tensor's codes as bytes: packed at their width or, if asked for and shorter, entropy-coded.

No flag tells the two apart. A reader knows how long the packed form is, and a coded one is shorter.
"""

from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from fl_lightning.wire.entropy import Coder, Reader, Writer, seal, unseal
from fl_lightning.wire.packing import code_dtype, pack, packed_length, unpack

_MODELLED_BITS = 8
"""Of a wider code, the bits below these are as good as random."""
_CONTEXT_BITS = 4


def write_codes(
    codes: Tensor, bits: int, entropy: bool, against: Tensor | None = None, header: bytes = b""
) -> bytes:
    """`against` holds similar codes of the same width, which the reader has too.

    `header` is what gives the codes their meaning. It is not written, but a stream's CRC covers it.
    """
    if entropy:
        coded = squeeze(codes, bits, against, header)
        if len(coded) < packed_length(codes.numel(), bits):
            return coded
    return pack(codes, bits)


def read_codes(
    data: bytes,
    count: int,
    bits: int,
    entropy: bool,
    against: Tensor | None = None,
    header: bytes = b"",
    device: torch.device | str = "cpu",
) -> Tensor:
    if entropy and len(data) < packed_length(count, bits):
        return expand(data, count, bits, against, header).to(device)
    return unpack(data, count, bits, device)


def squeeze(codes: Tensor, bits: int, against: Tensor | None = None, header: bytes = b"") -> bytes:
    """Return the entropy-coded form, however long."""
    writer = Writer()
    _code(writer, _flat(codes), bits, against)
    return seal(writer.stream(), (codes.numel(), bits, against is None, crc32(header)))


def expand(
    data: bytes, count: int, bits: int, against: Tensor | None = None, header: bytes = b""
) -> Tensor:
    reader = Reader(unseal(data, (count, bits, against is None, crc32(header))))
    codes = _code(reader, np.zeros(count, np.int32), bits, against)
    return torch.from_numpy(codes).to(code_dtype(bits))


def _flat(codes: Tensor) -> np.ndarray:
    return codes.reshape(-1).cpu().numpy().astype(np.int32)


def _code(coder: Coder, codes: np.ndarray, bits: int, against: Tensor | None) -> np.ndarray:
    """Code each code's distance from its counterpart. At one bit, that is whether it flipped."""
    base = np.zeros_like(codes) if against is None else _flat(against)
    mask, low_bits = 2**bits - 1, max(0, bits - _MODELLED_BITS)
    moves, contexts = (codes - base) & mask, base >> max(0, bits - _CONTEXT_BITS)
    coded = coder.in_context(moves >> low_bits, 2 ** (bits - low_bits), contexts) << low_bits
    if low_bits:
        coded |= coder.uniform(moves & (2**low_bits - 1), 2**low_bits)
    return (coded + base) & mask
