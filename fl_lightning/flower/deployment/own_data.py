"""A node's own data, scaled and numbered as the server's is."""

from dataclasses import replace
from typing import Any

import torch

from fl_lightning.data.custom import read_own
from fl_lightning.data.examples import Dataset, Encoder, Examples
from fl_lightning.data.images import FULL_WINDOW
from fl_lightning.data.sources import read_dataset
from fl_lightning.errors import InputError, ShareableError
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import TaskSettings
from fl_lightning.tasks.detection import standardised
from fl_lightning.tasks.spec import NO_TASK, TaskSpec

Splits = tuple[Examples, Examples | None]
"""A node's training examples, and those for a LightningModule's `validation_step`."""


def own_splits(config: Config, task: TaskSpec, number: int, *, validates: bool = False) -> Splits:
    """Return the examples under a node's own root. Only a model that `validates` holds any out."""
    share = config.data.validation if validates else 0
    dataset = _read(config, task, number, with_tests=share == "auto")
    train, validation = dataset.train, dataset.validation if share == "auto" else None
    if share and share != "auto":
        rows = Draw(config.seed, "validation", client=number).for_numpy().permutation(len(train))
        count = min(max(1, round(share * len(rows))), len(rows) - 1)
        train, validation = train[rows[count:]], train[rows[:count]]
    encode = _encoder(dataset, task)

    def as_the_servers(examples: Examples) -> Examples:
        return _renumbered(encode(examples), dataset, task, is_own=config.data.is_own)

    return as_the_servers(train), as_the_servers(validation) if validation else None


def _read(config: Config, task: TaskSpec, number: int, *, with_tests: bool) -> Dataset:
    settings = config.data
    if task.name != NO_TASK:
        config = config.model_copy(update={"task": TaskSettings(name=task.name)})
    if settings.is_own:
        return read_own(config, number, keeps_labels=task.keeps_labels, with_tests=with_tests)
    if settings.is_table:
        from fl_lightning.data.tables import from_files

        return from_files(config, holds_out=False, with_tests=with_tests)
    like: dict[str, Any] = {
        "window": task.window or (FULL_WINDOW if settings.name == "folder" else ())
    }
    like |= {"image_size": task.height} if task.height == task.width else {}
    spare = "optional" if with_tests else "test"
    return read_dataset(settings.model_copy(update=like), spare, task.name)


def _encoder(dataset: Dataset, task: TaskSpec) -> Encoder:
    if dataset.fit:
        return dataset.fit(dataset.train, task)[1]
    if dataset.task:
        shape = dataset.task.shape
    else:
        height, width, channels = dataset.train.inputs.shape[1:]  # type: ignore[union-attr]
        shape = (channels, height, width)
    if shape != task.input_shape:
        raise ShareableError(f"its examples have shape {shape}, the server's {task.input_shape}")
    if task.target_mean:
        return lambda examples: replace(examples, labels=standardised(examples.labels, task))
    return lambda examples: examples


def _renumbered(examples: Examples, dataset: Dataset, task: TaskSpec, *, is_own: bool) -> Examples:
    if task.name not in ("classification", "multilabel"):
        return examples
    numbers = {name: number for number, name in enumerate(task.classes)}
    if is_own and not dataset.fit:  # a Dataset need not name its classes
        numbers = {str(number): number for number in numbers.values()} | numbers
    if unknown := [name for name in dataset.classes if name not in numbers]:
        raise InputError(f"it has classes that the server's data lacks: {unknown[:5]}")
    table = torch.tensor([numbers[name] for name in dataset.classes])
    if task.has_classes:
        return replace(examples, labels=table[examples.labels])
    if dataset.classes == task.classes:
        return examples
    labels = examples.labels.new_zeros(len(examples), task.outputs)
    return replace(examples, labels=labels.index_copy_(1, table, examples.labels))
