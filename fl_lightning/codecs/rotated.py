"""Any tensors at a given number of bits a value, with an error that is zero on average.

A random rotation, which both sides draw from one key, makes each tensor's values Gaussian whatever
they were. The trellis code turns them into signs, and one scale a tensor restores their size.
Above 0.6 bits a value, further passes code what the ones before have missed.

In a large model, a tensor is cut into blocks and a short rest, and each piece is coded by itself.
So the time that a value takes does not depend on its tensor's length.

A pass is a byte a piece for its claim on the bits, a byte a piece for its scale, then the bits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from types import ModuleType
from typing import NamedTuple, TypeVar

import numpy as np

from fl_lightning.codecs.payload import WireError
from fl_lightning.codecs.rotations import BLOCKS, Rotations, compiled_kernels
from fl_lightning.codecs.trellis import best_bits, signs_of
from fl_lightning.machine import usable_cpus

T = TypeVar("T")

MOST_A_PASS = 0.6
_VALUES_A_THREAD = 2**19
_MOST_THREADS = 8
_FEWEST_BITS = 16
"""With a bit or two, the signs may barely overlap the values, and the unbiased scale explodes."""
_EIGHTHS = (128, 140, 152, 166, 181, 197, 215, 235)
_CLAIMS = (0, *(mantissa << octave for octave in range(32) for mantissa in _EIGHTHS))
"""In proportion to `_size`, but integers, so that all machines share out the same bits."""


def _size(byte: int) -> float:
    """Return what a byte stands for: zero, or 2^-24 to 215 in eighths of an octave."""
    return float(2 ** ((byte - 1) / 8 - 24)) if byte else 0.0


def _nearest_byte(size: float) -> int:
    return max(0, 1 + round(8 * (math.log2(min(size, _size(255))) + 24))) if size > 0 else 0


def share_out(bits: float, counts: Sequence[int], claims: Sequence[int]) -> list[int]:
    """Return each tensor's bits: half of all by its count alone, half by count × claim.

    None gets more than one a value, and a tensor without a claim gets none.
    """
    live = [i for i, claim in enumerate(claims) if claim]
    shares = [0] * len(counts)
    for i in live:
        shares[i] = min(counts[i], max(_FEWEST_BITS, math.ceil(bits * counts[i] / 2)))
    spare = max(0, int(bits * sum(counts[i] for i in live)) - sum(shares))
    demand = sum(counts[i] * claims[i] for i in live)
    for i in sorted(live, key=lambda i: -claims[i]):
        more = min(counts[i] - shares[i], spare * counts[i] * claims[i] // demand)
        shares[i] += more
        spare, demand = spare - more, demand - counts[i] * claims[i]
    return shares


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    # Not `dot`, whose order of summing depends on the number of threads.
    return float(np.einsum("i,i", first, second))


class Encoded(NamedTuple):
    data: bytes
    decoded: list[np.ndarray]
    """Exactly what the receiver will get."""
    rates: list[float]
    """The bits a value that each vector got."""


@dataclass
class _Pass:
    claims: bytes
    scales: bytearray
    rotations: Rotations
    bits: dict[int, np.ndarray]
    """Of each piece that gets any."""

    def to_bytes(self) -> bytes:
        packed = np.packbits(np.concatenate([*self.bits.values()])).tobytes() if self.bits else b""
        return self.claims + self.scales + packed


@dataclass(frozen=True)
class RotatedCode:
    """The code for one message of flat float32 vectors with these `counts`."""

    bits: float
    counts: Sequence[int]
    key: int
    has_blocks: bool = False
    """Whether they are cut. For a small model, loading the kernels takes longer than they save."""
    threads: int = 0
    """The most that work on blocks, which changes no byte. With 0, as many as are of use."""

    def encode(self, vectors: Sequence[np.ndarray], importances: Sequence[float]) -> Encoded:
        """A piece's claim on the bits is its tensor's importance times its own root mean square."""
        pieces, decoded = self._cut(vectors), self._blank()
        missing, outputs = list(pieces), self._cut(decoded)
        passes: list[_Pass] = []

        def claim(i: int) -> int:
            power = _inner(missing[i], missing[i]) / max(1, len(missing[i]))
            return _nearest_byte(importances[self._spans[i][0]] * math.sqrt(power))

        def fit_scale(i: int) -> None:
            latest, rest, pattern = passes[-1], missing[i], None
            if i in latest.bits:
                pattern = self._pattern(latest, i)
                latest.scales[i] = _nearest_byte(_inner(rest, pattern) / len(pattern))
                rest = rest - _size(latest.scales[i]) * pattern
            if len(passes) < self._passes:
                missing[i] = rest
                return
            # The closest result is short by the share that it misses. Stretching unbiases it.
            energy = _inner(pieces[i], pieces[i])
            if (overlap := energy - _inner(pieces[i], rest)) > 0:
                for each in passes:
                    each.scales[i] = _nearest_byte(_size(each.scales[i]) * energy / overlap)
            self._add_up(passes, outputs, i, pattern)

        for number in range(self._passes):
            claims, rotations = bytes(map(claim, range(len(pieces)))), self._rotations(number)
            found = self._search(missing, self._shares(claims), rotations)
            passes.append(_Pass(claims, bytearray(len(pieces)), rotations, found))
            self._map(fit_scale, range(len(pieces)))
        rates = [0.0] * len(vectors)
        for i, bits in (pair for each in passes for pair in each.bits.items()):
            tensor = self._spans[i][0]
            rates[tensor] += len(bits) / self.counts[tensor]
        return Encoded(b"".join(each.to_bytes() for each in passes), decoded, rates)

    def decode(self, data: bytes) -> tuple[list[np.ndarray], bytes]:
        """Return the vectors, and the bytes that follow theirs."""
        passes, count = [], len(self._spans)
        for number in range(self._passes):
            claims = data[:count].ljust(count, b"\0")
            shares = self._shares(claims)
            end = 2 * count + math.ceil(sum(shares.values()) / 8)
            if len(data) < end:
                raise WireError(f"a pass must take {end} bytes, but {len(data)} arrived")
            bits = np.unpackbits(np.frombuffer(data[2 * count : end], np.uint8))
            own = dict(zip(shares, np.split(bits, [*accumulate(shares.values())]), strict=False))
            scales = bytearray(data[count : 2 * count])
            passes.append(_Pass(claims, scales, self._rotations(number), own))
            data = data[end:]
        decoded = self._blank()
        self._map(partial(self._add_up, passes, self._cut(decoded)), range(count))
        return decoded, data

    @property
    def _passes(self) -> int:
        return math.ceil(self.bits / MOST_A_PASS)

    @cached_property
    def _spans(self) -> list[tuple[int, int, int]]:
        """Each piece's tensor, and its start and its end there."""
        spans = []
        for tensor, count in enumerate(self.counts):
            start = 0
            for block in BLOCKS if self.has_blocks else ():
                while count - start >= block:
                    spans.append((tensor, start, start := start + block))
            if start < count or not count:
                spans.append((tensor, start, count))
        return spans

    @cached_property
    def _lengths(self) -> list[int]:
        return [end - start for _, start, end in self._spans]

    def _cut(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [vectors[tensor][start:end] for tensor, start, end in self._spans]

    def _blank(self) -> list[np.ndarray]:
        return [np.zeros(count, np.float32) for count in self.counts]

    def _map(self, work: Callable[[int], T], pieces: Iterable[int]) -> list[T]:
        threads = min(self.threads or _MOST_THREADS, sum(self.counts) // _VALUES_A_THREAD)
        if not self._kernels or threads < 2 or (threads := min(threads, usable_cpus())) < 2:
            return list(map(work, pieces))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, pieces))

    @property
    def _kernels(self) -> ModuleType | None:
        return compiled_kernels() if self.has_blocks else None

    def _search(
        self, pieces: Sequence[np.ndarray], shares: dict[int, int], rotations: Rotations
    ) -> dict[int, np.ndarray]:
        def rotated(i: int) -> np.ndarray:
            return rotations.apply(i, pieces[i])

        if kernels := self._kernels:
            found = self._map(lambda i: kernels.best_bits(rotated(i), shares[i]), shares)
        else:
            found = best_bits([*map(rotated, shares)], [*shares.values()])
        return dict(zip(shares, found, strict=True))

    def _pattern(self, pass_: _Pass, i: int) -> np.ndarray:
        """Return what a piece's bits stand for, at a root mean square of 1."""
        expand = self._kernels.signs_of if self._kernels else signs_of
        return pass_.rotations.apply(i, expand(pass_.bits[i], self._lengths[i]), backwards=True)

    def _add_up(
        self,
        passes: Sequence[_Pass],
        outputs: Sequence[np.ndarray],
        i: int,
        last_pattern: np.ndarray | None = None,
    ) -> None:
        for each in passes:
            if i in each.bits:
                pattern = last_pattern if each is passes[-1] else None
                pattern = self._pattern(each, i) if pattern is None else pattern
                pattern *= _size(each.scales[i])
                np.add(outputs[i], pattern, out=outputs[i])

    def _shares(self, claims: bytes) -> dict[int, int]:
        """Return the bits of each piece that gets any."""
        shares = share_out(self.bits / self._passes, self._lengths, [_CLAIMS[c] for c in claims])
        return {i: share for i, share in enumerate(shares) if share}

    def _rotations(self, number: int) -> Rotations:
        return Rotations([self.key, number], self._lengths, has_blocks=self.has_blocks)
