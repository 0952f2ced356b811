"""Decoded examples, held once."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fl_lightning.data.lazy import LazyDataset
from fl_lightning.data.partitions import held_out_rows
from fl_lightning.tasks.spec import TaskSpec


@dataclass(frozen=True)
class Examples:
    """Inputs and their labels, which for classes are numbers of int64.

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


Encoder = Callable[[Examples], Examples]


@dataclass(frozen=True)
class Dataset:
    train: Examples
    test: Examples
    classes: tuple[str, ...]
    task: TaskSpec | None = None
    """Of data that is used as it is. That of our images depends on the training examples."""
    owners: np.ndarray | None = None
    """The client of each training example, if the data came split."""
    test_owners: np.ndarray | None = None
    """The same of each test example, if it is known for any. It is -1 for nobody's."""
    client_names: tuple[str, ...] = ()
    validation: Examples | None = None
    """The data's own validation split."""
    train_is_test: bool = False
    """Whether only one of the two was read, and stands in for the other."""
    test_is_drawn: bool = False
    """Whether the seed chose the test examples."""
    fit: Callable[..., tuple[TaskSpec, Encoder]] | None = None
    """Of a table, whose `inputs` are only row numbers: fits an encoder to the training rows."""
    columns: Callable[[], dict[str, Any]] | None = None
    """Of a table: reads the values of each input column, for all rows."""
    labelling: Mapping[str, Any] = field(default_factory=dict)
    """Of our images: the fields of their `TaskSpec` that the pixels do not decide."""
    doubt: str = ""
    """Why the labels fit no task, if they do not."""
    file_notes: Mapping[str, str] = field(default_factory=dict)
    """For `--dry-run`: what became of each file or folder; `column_notes` likewise."""
    column_notes: Mapping[str, str] = field(default_factory=dict)

    def with_test_set(self, seed: int) -> Self:
        """Return this with a fifth of its training examples as the test set."""
        kept, held = held_out_rows(len(self.train), self.owners, seed)
        split = replace(self, train=self.train[kept], test=self.train[held], test_is_drawn=True)
        if self.owners is None:
            return split
        return replace(split, owners=self.owners[kept], test_owners=self.owners[held])
