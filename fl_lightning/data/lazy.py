"""Examples that stay in a user's Dataset until a batch needs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fl_lightning.data.items import Batch, as_example, label_key
from fl_lightning.seeding import Draw


class Source(NamedTuple):
    """The LightningDataModule that a Dataset came from, and how its training loader batches."""

    datamodule: Any
    batch_size: int
    drop_last: bool


@dataclass(frozen=True)
class LazyDataset:
    """Stands in for a tensor of inputs, where they are random, too many, or not one tensor each."""

    dataset: Any
    rows: np.ndarray
    digest: bytes
    """Of the whole Dataset."""
    nbytes: int = 0
    label_key: str = ""
    collate: Callable[[list[Any]], Batch] | None = None
    keeps_labels: bool = False
    """Whether a batch has the Dataset's own labels. A mask must share its image's random crop."""
    source: Source | None = None

    def __getitem__(self, rows: slice | np.ndarray | Tensor) -> "LazyDataset":
        return replace(
            self, rows=self.rows[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        )

    def to(self, device: torch.device) -> "LazyDataset":
        return self

    def read(self, labels: Tensor, draw: Draw) -> Batch:
        """Return a batch in the Dataset's own form, on the labels' device."""
        with draw.as_every_default():
            items = [self.dataset[row] for row in self.rows.tolist()]
            batch = collated(items, self.collate, self.label_key)
        if not self.keeps_labels:
            batch[label_key(batch, self.label_key)] = labels
        return _moved(batch, labels.device)


def datamodule_in(inputs: Tensor | LazyDataset) -> Any:
    return inputs.source.datamodule if isinstance(inputs, LazyDataset) and inputs.source else None


def examples_an_epoch(inputs: Tensor | LazyDataset, batch_size: int) -> int:
    """Return how many of a client's examples an epoch takes. A loader may drop a short batch."""
    if not isinstance(inputs, LazyDataset):
        return len(inputs)
    count, drops = len(inputs.rows), inputs.source and inputs.source.drop_last
    return count - count % batch_size if drops and count > batch_size else count


def collated(items: list[Any], collate: Callable[[list[Any]], Batch] | None, named: str) -> Batch:
    return collate(items) if collate else default_collate([as_example(it, named) for it in items])


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(each, device) for each in value]
    return value.to(device) if hasattr(value, "to") else value
