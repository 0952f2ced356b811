"""The time that a run spends encoding and decoding."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Stopwatch:
    seconds: float = 0.0


_current: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def coding_time() -> Iterator[Stopwatch]:
    """Sum up all `coding` within this block, less that within an inner block of this kind."""
    token = _current.set(stopwatch := Stopwatch())
    try:
        yield stopwatch
    finally:
        _current.reset(token)


@contextmanager
def coding() -> Iterator[None]:
    """Mark a block or a function as coding. One within another counts once."""
    stopwatch, began = _current.get(), time.perf_counter()
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)
    if stopwatch:
        stopwatch.seconds += time.perf_counter() - began
