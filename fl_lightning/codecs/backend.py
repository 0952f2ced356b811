"""The few operations that NumPy and torch spell differently.

A codec is written once against a `Backend`. The mod gives it NumPy arrays, and so needs no torch. A
run gives it tensors, which then stay on their device until they are packed.
"""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""
Arrays = dict[str, Array]


class Backend:
    """NumPy. `TorchBackend` overrides each method."""

    @property
    def xp(self) -> Any:
        """The module, for the functions that both libraries name alike."""
        return np

    @property
    def is_host(self) -> bool:
        return True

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


@dataclass(frozen=True)
class TorchBackend(Backend):
    """Torch, on one device. It is imported on first use."""

    device: Any

    @property
    def xp(self) -> Any:
        return importlib.import_module("torch")

    @property
    def is_host(self) -> bool:
        return str(self.device) == "cpu"

    @property
    def host(self) -> Backend:
        return TORCH

    def array(self, values: Array) -> Array:
        if not is_tensor(values):
            values = self.xp.from_numpy(np.require(values, requirements=["C", "W"]))
        return values.detach().to(self.device).contiguous()

    def empty(self, count: int, dtype: str) -> Array:
        return self.xp.empty(count, dtype=getattr(self.xp, dtype), device=self.device)

    def astype(self, values: Array, dtype: str) -> Array:
        return values.to(getattr(self.xp, dtype))

    def generator(self, key: int) -> Any:
        return self.xp.Generator(self.device).manual_seed(key)

    def seed(self, generator: Any) -> int:
        return int(self.xp.randint(2**62, (), generator=generator))

    def uniform(self, shape: Sequence[int], generator: Any) -> Array:
        return self.xp.rand(tuple(shape), generator=generator, device=self.device)

    def extremes(self, values: Array) -> tuple[float, float]:
        low, high = self.xp.stack(self.xp.aminmax(values)).tolist()
        return low, high

    def largest(self, values: Array, count: int) -> Array:
        if self.is_host and (positions := clearly_largest(to_numpy(values), count)) is not None:
            return self.array(positions)
        return values.topk(count, sorted=False).indices.sort().values

    def row_norms(self, rows: Array) -> Array:
        return self.xp.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=self.xp.float64).float()


NUMPY = Backend()
TORCH = TorchBackend("cpu")


def clearly_largest(values: np.ndarray, count: int) -> np.ndarray | None:
    """Do `Backend.largest` without sorting positions, or return None if a tie leaves a choice."""
    positions = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return positions if len(positions) == count else None


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def backend_of(values: Array) -> Backend:
    return TorchBackend(values.device) if is_tensor(values) else NUMPY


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


def inner(first: Array, second: Array) -> float:
    """Return the sum of the products, in an order that does not depend on the number of threads."""
    a, b = (to_numpy(values).reshape(-1) for values in (first, second))
    blocks = range(0, len(a), 2**16)  # float32 adds up so many well, and twice as fast as float64
    return sum(float(np.einsum("i,i", a[i : i + 2**16], b[i : i + 2**16])) for i in blocks)


def energy(values: Array) -> float:
    """Return the sum of the squares."""
    if values.itemsize > 2 and 1e-25 < (quick := inner(values, values)) < 1e35:
        return quick
    flat = to_numpy(values).reshape(-1)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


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
