"""Decoded examples, held once."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fl_lightning.data.lazy import LazyDataset


@dataclass(frozen=True)
class Examples:
    """Inputs and their class numbers (int64).

    Our own sources give images: count × height × width × channels, as uint8.
    """

    inputs: Tensor | LazyDataset
    labels: Tensor

    @classmethod
    def from_numpy(cls, inputs: np.ndarray, labels: np.ndarray) -> Self:
        """Share the arrays' memory. It may be read-only: nothing writes to examples."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return cls(torch.from_numpy(inputs), torch.from_numpy(labels))

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.inputs, LazyDataset):
            return Examples, (self.inputs, self.labels)
        # Ray maps NumPy arrays into every worker from shared memory; tensors it would copy.
        return Examples.from_numpy, (self.inputs.numpy(), self.labels.numpy())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray | Tensor) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.inputs.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    train: Examples
    test: Examples
    classes: tuple[str, ...]
    task: "Task | None" = None
    """Of a user's data, which is used as it is."""
    sizes: tuple[int, ...] = ()
    """Of each client's part of the training set, in order, if the data came split."""
    train_is_test: bool = False
    """Whether only one of the two was read, and stands in for the other."""


@dataclass(frozen=True)
class Task:
    """What a model and its input pipeline need to know about the data."""

    height: int
    width: int
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    """Of the training pixels, for each channel, on a scale of 0 to 1; `std` likewise."""
    std: tuple[float, ...]
    shape: tuple[int, ...] | None = None
    """Of one input of a user's Dataset; empty if that is not one tensor. None for our images."""
    dtype: str = "float32"

    @classmethod
    def of_tensors(cls, first: Tensor | None, classes: tuple[str, ...]) -> Self:
        """Describe a user's data by its first input. Only an image has a height and a width."""
        if first is None:
            return cls(0, 0, classes, (), (), ())
        shape, dtype = tuple(first.shape), str(first.dtype).removeprefix("torch.")
        channels, height, width = shape if len(shape) == 3 and dtype == "float32" else (0, 0, 0)
        return cls(height, width, classes, (0.0,) * channels, (1.0,) * channels, shape, dtype)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]

    def to_dict(self) -> dict[str, Any]:
        left_out = ("shape", "dtype") if self.shape is None else ()
        return {key: value for key, value in asdict(self).items() if key not in left_out}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one example, as the model gets it."""
        return (self.channels, self.height, self.width) if self.shape is None else self.shape

    def probe(self) -> Tensor:
        """Return a batch of two blank inputs, to find shapes with."""
        return torch.zeros(2, *self.input_shape, dtype=getattr(torch, self.dtype))

    @property
    def channels(self) -> int:
        return len(self.mean)
