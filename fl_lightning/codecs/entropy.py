"""Lossless range coding, with probabilities that both sides learn from what has been coded so far.

No table is sent. Probabilities come from integer counts alone, since a decoder whose tables differ
in the last bit reads nonsense. A range decoder also reads a cut stream without complaint, so every
stream ends in a CRC-32.
"""

import zlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fl_lightning.codecs.payload import WireError, encode_count

_FIRST_BLOCK = 8
_WEIGHT = 16
"""A symbol that was seen once is taken to be this much likelier than one that never was."""


class Coder(ABC):
    """Either end of a stream, so that a format is written down once for both.

    Each method takes the symbols and returns them. A `Reader` uses only their number, and returns
    what the stream holds.
    """

    def __init__(self) -> None:
        import constriction  # here, so that a job without entropy coding never loads it

        self._models, self._queue = constriction.stream.model, constriction.stream.queue

    @abstractmethod
    def _code(self, symbols: np.ndarray, model: Any) -> np.ndarray: ...

    def uniform(self, symbols: np.ndarray, alphabet: int) -> np.ndarray:
        """Code symbols below `alphabet`, at most 2^16, that are all equally likely."""
        return self._code(symbols, self._models.Uniform(alphabet))

    def weighted(self, symbols: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Code symbols whose odds are these integers."""
        model = self._models.Categorical(weights.astype(np.float64), perfect=False)
        return self._code(symbols, model)

    def adaptive(self, symbols: np.ndarray, alphabet: int) -> np.ndarray:
        """Code blocks that double in length, each by the counts of those before it."""
        weights, blocks, start = np.ones(alphabet, np.int64), [symbols[:0]], 0
        while start < len(symbols):
            end = max(_FIRST_BLOCK, 2 * start)
            blocks.append(self.weighted(symbols[start:end], weights))
            weights += _WEIGHT * np.bincount(blocks[-1], minlength=alphabet)
            start = end
        return np.concatenate(blocks)

    def in_context(self, symbols: np.ndarray, alphabet: int, contexts: np.ndarray) -> np.ndarray:
        """Code adaptively, with separate counts for each of the small numbers in `contexts`."""
        coded = np.empty_like(symbols)
        for context in np.flatnonzero(np.bincount(contexts)):
            where = np.flatnonzero(contexts == context)
            coded[where] = self.adaptive(symbols[where], alphabet)
        return coded


class Writer(Coder):
    def __init__(self) -> None:
        super().__init__()
        self._encoder = self._queue.RangeEncoder()

    def _code(self, symbols: np.ndarray, model: Any) -> np.ndarray:
        self._encoder.encode(symbols.astype(np.int32, copy=False), model)
        return symbols

    def stream(self) -> bytes:
        # Most significant byte first and without trailing zeros, which the reader puts back.
        return bytes(self._encoder.get_compressed().astype(">u4").tobytes().rstrip(b"\0"))


class Reader(Coder):
    def __init__(self, data: bytes) -> None:
        super().__init__()
        words = np.frombuffer(data + bytes(-len(data) % 4), ">u4")
        self._decoder = self._queue.RangeDecoder(words.astype(np.uint32))

    def _code(self, symbols: np.ndarray, model: Any) -> np.ndarray:
        try:
            return np.asarray(self._decoder.decode(model, len(symbols)))
        except AssertionError as error:
            raise WireError("the coded stream is damaged") from error


def seal(data: bytes, layout: object) -> bytes:
    """Append a CRC-32 of the data, and of the layout that a reader must assume to decode it."""
    return data + encode_count(zlib.crc32(data, zlib.crc32(repr(layout).encode())))


def unseal(sealed: bytes, layout: object) -> bytes:
    data = sealed[:-4]
    if seal(data, layout) != sealed:
        raise WireError(f"a coded stream of {len(sealed)} bytes is damaged, or not for this model")
    return data
