"""The few operations that NumPy and torch spell differently.

A codec is written once against a `Backend`. The mod gives it NumPy arrays, and so needs no torch. A
run gives it tensors, which then stay on their device until they are packed.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""
Arrays = dict[str, Array]


class Backend:
    """NumPy. `TorchBackend` overrides each method."""

    xp: Any = np
    """The module, for the functions that both libraries name alike."""
    is_host = True

    @property
    def host(self) -> "Backend":
        """The same library on the CPU."""
        return self

    def array(self, values: Array) -> Array:
        """Return the values in this backend, in row-major order, copying only if that needs it."""
        return np.asarray(to_numpy(values), order="C")

    def empty(self, count: int, dtype: str) -> Array:
        return np.empty(count, dtype)

    def astype(self, values: Array, dtype: str) -> Array:
        return values.astype(dtype, copy=False)

    def generator(self, key: int) -> Any:
        return np.random.default_rng(key)

    def seed(self, generator: Any) -> int:
        """Draw the seed of a faster generator."""
        return int(generator.integers(2**62))

    def uniform(self, shape: Sequence[int], generator: Any) -> Array:
        return generator.random(shape, np.float32)

    def extremes(self, values: Array) -> tuple[float, float]:
        return float(values.min()), float(values.max())

    def largest(self, values: Array, count: int) -> Array:
        """Return the positions of a vector's largest values, in rising order of position."""
        if (positions := clearly_largest(values, count)) is not None:
            return positions
        return np.sort(np.argpartition(values, -count)[-count:])

    def row_norms(self, rows: Array) -> Array:
        """Return each row's L2 norm as a float32 column. The sum is in float64."""
        return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)).astype("f4")[:, None]


NUMPY = Backend()


def clearly_largest(values: np.ndarray, count: int) -> np.ndarray | None:
    """Do `Backend.largest` without sorting positions, or return None if a tie leaves a choice."""
    positions = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return positions if len(positions) == count else None


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def backend_of(values: Array) -> Backend:
    if not is_tensor(values):
        return NUMPY
    from fl_lightning.codecs.torch_backend import TorchBackend

    return TorchBackend(values.device)


def to_numpy(values: Array) -> np.ndarray:
    """Return the values on the host. Those that are already there are not copied."""
    return values.detach().cpu().numpy() if is_tensor(values) else np.asarray(values)


def is_floating(values: Array) -> bool:
    return bool(values.is_floating_point() if is_tensor(values) else values.dtype.kind == "f")


def zeros_like(arrays: Arrays) -> Arrays:
    """The result is on the host."""
    return {n: backend_of(x).xp.zeros(tuple(x.shape), dtype=x.dtype) for n, x in arrays.items()}


def difference(after: Array, before: Array) -> Array:
    """Return a change. That of any floats is float32, which is what codecs take."""
    if is_tensor(after):
        return after - before
    with np.errstate(over="ignore"):  # callers refuse a change that is not finite
        exact = np.subtract(after, before, dtype=np.result_type(after, before, np.float32))
        return np.asarray(exact, np.float32)


def plus_into(fresh: Array, other: Array | None) -> Array:
    """Add to an array that nobody else holds. For a large model, that halves the sum's time."""
    if other is not None:
        fresh += other
    return fresh


def moved(base: Array, change: Array) -> Array:
    """Return base + change, in the type of `base`."""
    total = base + change
    if is_tensor(base) or total.dtype == base.dtype:
        return total
    limits = np.finfo(base.dtype)
    return total.clip(limits.min, limits.max).astype(base.dtype)
