"""Shuffling, augmenting and normalising, a whole batch at a time and on the examples' device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.data.examples import Examples
from fl_lightning.data.items import Batch
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.tasks.spec import TaskSpec

_NOT_MIRRORED = {"digits", "mnist", "svhn"}


def row_major(images: Tensor) -> Tensor:
    """Not `contiguous`, which leaves an image of one channel looking channels-last."""
    return images.clone(memory_format=torch.contiguous_format)


class Normalise:
    """Turns stored pixels (0 to 255, channels last) into a model's input. A user's data is one.

    Our models take channels-last memory format. A user's may call `view`, which that would break.
    """

    def __init__(self, task: TaskSpec, device: torch.device, *, row_major: bool = False) -> None:
        self._is_ready, self._row_major = task.shape is not None, row_major
        mean, std = (torch.tensor(values, device=device) for values in (task.mean, task.std))
        # Repeated along a row, because broadcasting over three channels does not vectorise.
        self._scale = (1 / (255 * std)).repeat(task.width, 1)
        self._shift = (-mean / std).repeat(task.width, 1)

    def __call__(self, stored: Tensor) -> Tensor:
        if self._is_ready:
            return stored.clone()  # a model may work in place
        images = torch.addcmul(self._shift, stored.float(), self._scale).permute(0, 3, 1, 2)
        return row_major(images) if self._row_major else images

    def by_pixel(self, gradient: Tensor) -> Tensor:
        """Turn a gradient by a model's input into one by pixels from 0 to 1."""
        return gradient if self._is_ready else gradient.permute(0, 2, 3, 1) * (255 * self._scale)


def as_batch(examples: Examples, normalise: Normalise, draw: Draw) -> Batch:
    """`draw` is for the random transforms of a user's Dataset."""
    if isinstance(examples.inputs, LazyDataset):
        return examples.inputs.read(examples.labels, draw)
    return normalise(examples.inputs), examples.labels


@dataclass(frozen=True)
class InOrder:
    """The batches of one pass without shuffling."""

    examples: Examples
    normalise: Normalise
    size: int
    draw: Draw

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self.examples), self.size):
            rows = self.examples[start : start + self.size]
            yield as_batch(rows, self.normalise, replace(self.draw, step=start))


def _margin(images: Tensor) -> int:
    return max(1, min(images.shape[1:3]) // 8)


def draw_shifts(draws: Sequence[Draw], count: int, like: Tensor, mirror: bool) -> Tensor:
    """Draw on the host how `augment` moves each image: its top, its left, and whether to mirror.

    Each of the `draws` is for a batch of `count` images, and they follow one another.
    """
    corners = torch.empty(len(draws), 2, count, dtype=torch.int64)
    coins, generator = torch.empty(len(draws), 1, count), torch.Generator()
    places = 2 * _margin(like) + 1
    for draw, own_corners, own_coins in zip(draws, corners, coins, strict=True):
        own_corners.random_(places, generator=generator.manual_seed(draw.key))
        own_coins.uniform_(generator=generator)
    return torch.cat([corners, coins < (0.5 if mirror else 0)], 1).transpose(0, 1).flatten(1)


def augment(images: Tensor, shifts: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its side, filling with black, and mirror some."""
    count, height, width, _ = images.shape
    device, margin, (top, left, mirrored) = images.device, _margin(images), shifts[..., None]
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(mirrored > 0, columns.flip(1), columns)
    padded = F.pad(images, (0, 0, margin, margin, margin, margin))
    which = torch.arange(count, device=device)
    return padded[which[:, None, None], rows[:, :, None], columns[:, None, :]]


@dataclass(frozen=True)
class Shard:
    """One client's examples, and all that is needed to batch them."""

    config: Config
    task: TaskSpec
    client: int
    examples: Examples
    normalise: Normalise
    validation: Examples | None = None
    """Its part of the job's validation split, for a LightningModule's `validation_step`."""
    secret: int | None = None
    """Takes the place of the job's seed, where nobody else may foresee this client's draws."""

    @property
    def seed(self) -> int:
        return self.config.seed if self.secret is None else self.secret

    def __len__(self) -> int:
        return len(self.examples)

    def draw(self, purpose: str, round_: int = 0, step: int = 0) -> Draw:
        return Draw(self.seed, purpose, round_, step, self.client)


class Batches:
    """A client's batches for a round: passes over `count` of its examples, each in a new order.

    Any step can be asked for again and gives the same batch.
    """

    def __init__(self, shard: Shard, round_: int, count: int | None = None) -> None:
        self._shard, self._round = shard, round_
        self._count = len(shard) if count is None else count
        self.steps_an_epoch = math.ceil(self._count / shard.config.train.batch_size)
        self.sizes = shard.config.train.batch_sizes(self._count)
        self._order: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        return (self[step] for step in range(len(self)))

    def steps_of(self, epoch: int) -> range:
        return range(len(self))[epoch * self.steps_an_epoch :][: self.steps_an_epoch]

    def rows(self, step: int) -> np.ndarray:
        """Return which of the client's examples a step takes."""
        shard, size = self._shard, self._shard.config.train.batch_size
        epoch, position = divmod(step, self.steps_an_epoch)
        if self._order is None or self._order[0] != epoch:
            order = shard.draw("order", self._round, epoch).for_numpy().permutation(len(shard))
            self._order = epoch, order[: self._count]
        return self._order[1][position * size : (position + 1) * size]

    @staticmethod
    def shifts(alike: Sequence["Batches"], step: int) -> Tensor:
        """Return a step's draws for `augment`, for clients whose batches are of one size."""
        shard, count = alike[0]._shard, alike[0].sizes[step]
        draws = [each._shard.draw("augment", each._round, step) for each in alike]
        mirror = shard.config.data.name not in _NOT_MIRRORED
        return draw_shifts(draws, count, cast(Tensor, shard.examples.inputs), mirror)

    def __getitem__(self, step: int) -> Batch:
        shard = self._shard
        images, labels = shard.examples.inputs, shard.examples.labels
        rows = torch.from_numpy(self.rows(step)).to(labels.device, non_blocking=True)
        if isinstance(images, LazyDataset):
            return images[rows].read(labels[rows], shard.draw("augment", self._round, step))
        images = images.index_select(0, rows)
        if shard.config.data.augment:
            shifts = self.shifts([self], step)
            images = augment(images, shifts.to(images.device, non_blocking=True))
        return shard.normalise(images), labels[rows]
