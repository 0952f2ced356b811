"""A data set divided for one job: the clients' shares, the validation set and the test set."""

import hashlib
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fl_lightning.data import partitions
from fl_lightning.data.custom import read_own
from fl_lightning.data.examples import Dataset, Examples, Task
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.data.sources import read_dataset
from fl_lightning.errors import InputError
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config


@dataclass(frozen=True)
class Federation:
    task: Task
    train: Examples
    """Ordered by client, so that a share is a view and not a copy."""
    bounds: tuple[int, ...]
    held_out: dict[str, Examples]
    """``test``, and ``validation`` if the job has any."""

    @property
    def sizes(self) -> list[int]:
        return np.diff(self.bounds).tolist()

    @property
    def nbytes(self) -> int:
        return sum(examples.inputs.nbytes for examples in (self.train, *self.held_out.values()))

    def fingerprint(self) -> str:
        """Return a hash of every example and of who holds it."""
        digest = hashlib.sha256(repr(self.bounds).encode())
        for examples in (self.train, *self.held_out.values()):
            if isinstance(inputs := examples.inputs, LazyDataset):
                digest.update(inputs.digest + inputs.rows.tobytes())
            else:
                digest.update(repr(tuple(inputs.shape)).encode())
                digest.update(inputs.contiguous().numpy().data)
            digest.update(examples.labels.numpy().data)
        return digest.hexdigest()

    def share(self, client: int) -> Examples:
        return self.train[self.bounds[client] : self.bounds[client + 1]]

    def class_counts(self, client: int) -> Tensor:
        return torch.bincount(self.share(client).labels, minlength=len(self.task.classes))


def load_federation(config: Config, *, may_lack_train: bool = False) -> Federation:
    """A server whose nodes have data of their own `may_lack_train`; its test set then stands in."""
    settings, spare = config.data, "train" if may_lack_train else None
    dataset = read_own(config) if settings.is_own else read_dataset(settings, spare)
    rows = _subset(config, "train_size", len(dataset.train))
    test_rows = _subset(config, "test_size", len(dataset.test))
    held_out = {"test": dataset.test[np.sort(test_rows)]}
    if settings.validation:
        if dataset.train_is_test:
            raise InputError("data.validation: the server has no training examples to hold out")
        count = max(1, round(settings.validation * len(rows)))
        held_out["validation"], rows = dataset.train[rows[:count]], rows[count:]
    if settings.clients > len(rows):
        raise InputError(
            f"data.clients = {settings.clients}: more than the {len(rows)} training examples"
        )
    shares = _partition(config, dataset, rows)
    train = dataset.train[rows[np.concatenate(shares)]]
    task = dataset.task or _image_task(cast(Tensor, train.inputs), dataset.classes)
    return Federation(task, train, (0, *accumulate(map(len, shares))), held_out)


def _partition(config: Config, dataset: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    settings = config.data
    if dataset.sizes:
        if settings.partition != "iid":
            raise InputError(f"data.partition = {settings.partition}: the data is already split")
        if (given := len(dataset.sizes)) != settings.clients:
            raise InputError(f"data.clients = {settings.clients}: the data is split among {given}")
        owners = np.repeat(np.arange(given), dataset.sizes)[rows]
        shares = [np.flatnonzero(owners == client) for client in range(given)]
        if empty := [client for client, share in enumerate(shares) if not len(share)]:
            raise InputError(f"data.name = {settings.name}: client {empty[0]} has no examples")
        return shares
    labels, rng = dataset.train.labels.numpy()[rows], Draw(config.seed, "partition").for_numpy()
    if settings.partition == "iid":
        return partitions.iid(labels, settings.clients, rng)
    if settings.partition == "dirichlet":
        return partitions.dirichlet(labels, settings.clients, settings.alpha, rng)
    return partitions.dirichlet_equal(labels, settings.clients, settings.alpha, rng)


def _image_task(images: Tensor, classes: tuple[str, ...]) -> Task:
    _, height, width, _ = images.shape
    return Task(height, width, classes, *_pixel_statistics(images))


def _subset(config: Config, key: str, available: int) -> np.ndarray:
    size = getattr(config.data, key)
    if size != "all" and size > available:
        raise InputError(f"data.{key} = {size}: the data set has only {available} such examples")
    order = Draw(config.seed, key).for_numpy().permutation(available)
    return order if size == "all" else order[:size]


def _pixel_statistics(images: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and deviation, from exact counts so that any machine agrees."""
    means, deviations = [], []
    for channel in images.unbind(-1):
        counts = torch.bincount(channel.reshape(-1), minlength=256).tolist()
        total, first, second = (sum(n * v**p for v, n in enumerate(counts)) for p in range(3))
        means.append(first / total / 255)
        deviations.append((second * total - first**2) ** 0.5 / total / 255 or 1.0)
    return tuple(means), tuple(deviations)
