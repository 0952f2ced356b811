"""Decoded examples, held once as uint8."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    """Images (count × height × width × channels, uint8) and their class numbers (int64)."""

    images: Tensor
    labels: Tensor

    @classmethod
    def from_numpy(cls, images: np.ndarray, labels: np.ndarray) -> Self:
        """Share the arrays' memory. It may be read-only: nothing writes to examples."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return cls(torch.from_numpy(images), torch.from_numpy(labels))

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray maps NumPy arrays into every worker from shared memory; tensors it would copy.
        return Examples.from_numpy, (self.images.numpy(), self.labels.numpy())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray | Tensor) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    train: Examples
    test: Examples
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    """What a model and its input pipeline need to know about the data."""

    height: int
    width: int
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    """Of the training pixels, for each channel, on a scale of 0 to 1; `std` likewise."""
    std: tuple[float, ...]

    @property
    def channels(self) -> int:
        return len(self.mean)
