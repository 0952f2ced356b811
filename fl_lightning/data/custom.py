"""A user's own torch Datasets."""

import hashlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from fl_lightning.data.examples import Dataset, Examples
from fl_lightning.data.forms import Parts, is_datamodule, is_table, parts_of
from fl_lightning.data.items import as_example, inputs_of, labels_of, tensors_in
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.errors import InputError
from fl_lightning.plugins.loading import call_with, error_context
from fl_lightning.seeding import Draw, default_states
from fl_lightning.settings.config import Config
from fl_lightning.tasks.detection import AmbiguousTaskError, LabelSurvey
from fl_lightning.tasks.spec import NO_TASK, TaskSpec

STACKED_BYTES = 2_000_000_000
"""Examples of more than this are read from the Dataset for each batch, and not held."""


def read_own(
    config: Config, node: int | None = None, *, keeps_labels: bool = False, with_tests: bool = False
) -> Dataset:
    """For a `node` with data of its own, read only what it trains on, unless `with_tests`.

    Batches have class numbers of int64, unless the model `keeps_labels` in the Dataset's form.
    """
    with error_context("data.name", config.data.name), Draw(config.seed, "data").as_every_default():
        parts = parts_of(_given(config), config.data, None if with_tests else node)
        if with_tests and node is not None:
            parts = parts.of_client(node, config.data.clients)
        if is_table(parts.train[0], config):
            from fl_lightning.data.tables import from_frames

            return from_frames(parts, config, holds_out=node is None)
        return _from_datasets(parts, config, holds_out=node is None, keeps_labels=keeps_labels)


def datamodule_of(config: Config) -> Any:
    """Return a job's LightningDataModule after its setup, or None for other data."""
    with Draw(config.seed, "data").as_every_default():
        if not (config.data.is_own and is_datamodule(own := _given(config))):
            return None
        parts_of(own, config.data, node=0)
    return own


def _given(config: Config) -> Any:
    settings, own = config.data, config.objects["data"]
    if callable(own) and not isinstance(own, torch_data.Dataset):
        return call_with(own, root=settings.root, clients=settings.clients, seed=config.seed)
    return own


def _from_datasets(parts: Parts, config: Config, *, holds_out: bool, keeps_labels: bool) -> Dataset:
    given = {"train": parts.train, "test": parts.test, "validation": parts.validation}
    sets = {split: list(map(_indexable, own)) for split, own in given.items() if own}
    names, named = _class_names([*chain(*sets.values())]), next(iter(config.data.target), "")
    survey, column = LabelSurvey(), config.data.client_column
    found = {split: _read(own, split, parts, survey, named, column) for split, own in sets.items()}
    train = found["train"]
    for split, other in found.items():
        if other.shapes != train.shapes and not train.lazy.collate:
            raise InputError(
                f"training inputs have shape {train.shapes}, {split} inputs {other.shapes}"
            )
    try:
        name, doubt = survey.task_name(config.task.name), ""
    except AmbiguousTaskError as error:
        name, doubt = NO_TASK, str(error)
    splits = {split: each.examples(name, names, keeps_labels) for split, each in found.items()}
    if name == "classification" and not survey.shape:  # they may have been numbered anew
        survey.highest = max(int(each.labels.max()) for each in splits.values())
    task = replace(
        TaskSpec.of_tensors(train.lone_input, ()), label_key=named, keeps_labels=keeps_labels
    )
    task = survey.described(task, name, names)
    test, tested = (splits["test"], found["test"].clients) if parts.test else (splits["train"], [])
    dataset = Dataset(splits["train"], test, task.classes, task, doubt=doubt)
    owners = parts.owners(config, train.clients, tested)
    dataset = replace(dataset, validation=splits.get("validation"), **owners._asdict())
    if parts.test or not holds_out:
        return dataset
    return dataset.with_test_set(config.seed)


def _indexable(dataset: Any) -> Any:
    return list(iter(dataset)) if isinstance(dataset, torch_data.IterableDataset) else dataset


@dataclass
class _Split:
    """What one pass over some Datasets has found."""

    sets: list[Any]
    lazy: LazyDataset
    shapes: list[tuple[int, ...]]
    """Of the first example's inputs."""
    lone_input: Tensor | None
    inputs: Tensor | None
    """All of them, if they can be held."""
    labels: list[Tensor]
    """Those that are one number, one row, or small enough to be held with the inputs."""
    label_digest: bytes
    clients: list[str]

    def examples(self, task: str, names: list[str], keeps_labels: bool) -> Examples:
        count = len(self.lazy.rows)
        if task == "classification":
            is_one_hot = self.labels[0].numel() > 1
            numbers = [int(y.float().argmax() if is_one_hot else y) for y in self.labels]
            labels = _renumbered(torch.tensor(numbers), self.sets, names)
            if keeps_labels or is_one_hot or self.lazy.collate:
                return Examples(replace(self.lazy, keeps_labels=True), labels)
            return Examples(self.lazy if self.inputs is None else self.inputs, labels)
        is_whole = len(self.labels) == count and len({y.shape for y in self.labels}) == 1
        if self.inputs is not None and is_whole:
            return Examples(self.inputs, torch.stack(self.labels))
        digest = self.lazy.digest and self.lazy.digest + self.label_digest
        lazy = replace(self.lazy, keeps_labels=True, digest=digest)
        is_number = is_whole and self.labels[0].numel() == 1
        return Examples(lazy, torch.stack(self.labels) if is_number else torch.zeros(count))


def _read(
    sets: list[Any], split: str, parts: Parts, survey: LabelSurvey, named: str, column: str
) -> _Split:
    name = "training" if split == "train" else split
    dataset: Any = torch_data.ConcatDataset(sets)
    if not len(dataset):
        raise InputError(f"the {name} set is empty")
    collate = (
        parts.collates.get(split)
        if parts.source
        else getattr(_whole_set(sets[0]), "collate_fn", None)
    )
    digest, label_digest, before = hashlib.sha256(), hashlib.sha256(), default_states()
    labels, clients = [], []
    stack: Tensor | None = None
    for row in range(len(dataset)):
        raw = dataset[row]
        item = collate([raw]) if collate else as_example(raw, named)
        tensors = list(tensors_in(inputs_of(item, named)))
        label = _label(item, named, is_batch=bool(collate))
        if row == 0:
            _require_keys(raw, named, column)
            shapes, lone = [tuple(tensor.shape) for tensor in tensors], _one_input(item, named)
            label_shape = _shape_of(label)
            is_pair = not (collate or isinstance(item, dict) or parts.source)
            if is_pair and lone is not None and label is not None:
                fits = (lone.nbytes + label.nbytes * (label.numel() > 1)) * len(
                    dataset
                ) <= STACKED_BYTES
                stack = lone.new_empty((len(dataset), *shapes[0])) if fits else None
        if not collate:
            found = [tuple(tensor.shape) for tensor in tensors]
            _require_alike(f"{name} example {row} has inputs", found, shapes)
            _require_alike(f"{name} example {row} has a label", _shape_of(label), label_shape)
        for tensor in tensors:
            digest.update(tensor.numpy().tobytes())
        if stack is not None:
            stack[row] = tensors[0]
        if label is not None:
            tokens = next((t for t in tensors if not t.is_floating_point()), None)
            survey.add(label[None], tokens if collate or tokens is None else tokens[None])
            label_digest.update(label.numpy().tobytes())
            is_small = label.numel() == 1 or (label.dim() == 1 and survey.is_one_hot)
            labels += [label] if stack is not None or is_small else []
        clients += [str(np.asarray(raw[column]).item())] if column else []
    is_seeded = _repeats(dataset, collate, named)
    is_fixed = is_seeded and default_states() == before  # or its transforms are random
    lazy = LazyDataset(dataset, np.arange(len(dataset)), digest.digest() if is_seeded else b"")
    lazy = replace(lazy, label_key=named, collate=collate, source=parts.source)
    lone, stack = None if collate else lone, stack if is_fixed else None
    return _Split(sets, lazy, shapes, lone, stack, labels, label_digest.digest(), clients)


def _require_keys(example: Any, *keys: str) -> None:
    for key in filter(None, keys):
        if not hasattr(example, "keys"):
            raise InputError(f"to have a column {key}, an example must be a dict")
        if key not in example:
            raise InputError(f"an example has no key {key}, but {', '.join(map(str, example))}")


def _label(item: Any, named: str, *, is_batch: bool) -> Tensor | None:
    """Return an example's label, unless it is text or some other object that no task can use."""
    label = labels_of(item, named)
    if isinstance(label, int | float | np.number | np.bool_):
        return as_example(np.asarray(label))
    if not isinstance(label, Tensor) or label.is_complex():
        return None
    return label[0] if is_batch and label.dim() else label


def _shape_of(label: Tensor | None) -> tuple[int, ...] | None:
    return None if label is None else () if label.numel() == 1 else tuple(label.shape)


def _require_alike(subject: str, shape: object, first: object) -> None:
    if shape != first:
        raise InputError(
            f"{subject} of shape {shape}, but the first has {first}; resize or pad them in the "
            "Dataset, or give it a collate_fn"
        )


def _one_input(item: Any, named: str) -> Tensor | None:
    positional, _ = inputs_of(item, named)
    return positional[0] if len(positional) == 1 and isinstance(positional[0], Tensor) else None


def _repeats(dataset: Any, collate: Any, named: str) -> bool:
    """Return False for a Dataset that draws from a generator of its own, which no seed reaches."""

    def sample() -> list[bytes]:
        with Draw(0, "sample").as_every_default():
            items = [dataset[row] for row in range(min(len(dataset), 32))]
            batch = collate(items) if collate else [as_example(item, named) for item in items]
        return [tensor.numpy().tobytes() for tensor in tensors_in(batch)]

    return sample() == sample()


def _whole_set(dataset: Any) -> Any:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    return dataset


def _names_in(dataset: Any) -> list[str]:
    names = getattr(_whole_set(dataset), "classes", ())
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _class_names(sets: list[Any]) -> list[str]:
    """Return the classes, if all the Datasets name theirs."""
    named = [_names_in(each) for each in sets]
    if not all(named):
        return []
    return named[0] if named.count(named[0]) == len(named) else sorted(set().union(*named))


def _renumbered(labels: Tensor, sets: list[Any], names: list[str]) -> Tensor:
    """An ImageFolder numbers only the classes that it has."""
    parts = list(labels.split([len(each) for each in sets]))
    for index, own in enumerate(map(_names_in, sets)):
        if names and own != names:
            parts[index] = torch.tensor([names.index(name) for name in own])[parts[index]]
    return torch.cat(parts)
