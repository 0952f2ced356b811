"""A node's own data, scaled and numbered as the server's is."""

from dataclasses import replace
from typing import Any

import torch

from fl_lightning.data.custom import read_own
from fl_lightning.data.examples import Examples
from fl_lightning.data.images import FULL_WINDOW
from fl_lightning.data.sources import read_dataset
from fl_lightning.errors import InputError, ShareableError
from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import TaskSettings
from fl_lightning.tasks.detection import standardised
from fl_lightning.tasks.spec import NO_TASK, TaskSpec


def own_examples(config: Config, task: TaskSpec, number: int) -> Examples:
    """Return all training examples under a node's own root, numbered as the server's classes."""
    settings = config.data
    if task.name != NO_TASK:
        config = config.model_copy(update={"task": TaskSettings(name=task.name)})
    if settings.is_own:
        dataset = read_own(config, number, keeps_labels=task.keeps_labels)
    elif settings.is_table:
        from fl_lightning.data.tables import from_files

        dataset = from_files(config, holds_out=False)
    else:
        like: dict[str, Any] = {
            "window": task.window or (FULL_WINDOW if settings.name == "folder" else ())
        }
        like |= {"image_size": task.height} if task.height == task.width else {}
        dataset = read_dataset(settings.model_copy(update=like), "test", task.name)
    examples = dataset.train
    if dataset.fit:
        examples = dataset.fit(examples, task)[1](examples)
    else:
        if dataset.task:
            shape = dataset.task.shape
        else:
            height, width, channels = examples.inputs.shape[1:]  # type: ignore[union-attr]
            shape = (channels, height, width)
        if shape != task.input_shape:
            raise ShareableError(
                f"its examples have shape {shape}, the server's {task.input_shape}"
            )
        if task.target_mean:
            examples = replace(examples, labels=standardised(examples.labels, task))
    if task.name not in ("classification", "multilabel"):
        return examples
    numbers = {name: number for number, name in enumerate(task.classes)}
    if settings.is_own and not dataset.fit:  # a Dataset need not name its classes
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
