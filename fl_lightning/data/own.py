"""A user's own torch Datasets."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from fl_lightning.data.examples import Dataset, Examples, Task
from fl_lightning.data.items import as_tensors, inputs_of, label_of
from fl_lightning.data.unread import Unread
from fl_lightning.errors import InputError
from fl_lightning.seeding import Draw, default_states
from fl_lightning.settings.config import Config
from fl_lightning.settings.own import blaming, call_with

STACKED_BYTES = 2_000_000_000
"""Inputs of more than this are read from the Dataset for each batch, and not held."""
_TEST_SHARE = 5  # a Dataset that comes alone gives one example in this many for testing
_MOST_CLASSES = 1_000_000


def read_own(config: Config, *, train_only: bool = False) -> Dataset:
    settings, own = config.data, config.objects["data"]
    with blaming("data.name", settings.name), Draw(config.seed, "data").as_every_default():
        if callable(own) and not isinstance(own, torch_data.Dataset):
            own = call_with(own, root=settings.root, clients=settings.clients, seed=config.seed)
        given_train, given_test = _splits(own)
        shares = _shares(given_train)
        sets = [_indexable(each) for each in shares or [given_train]]
        train, shape = _read(torch_data.ConcatDataset(sets), "training")
        if train_only:
            test = train
        elif given_test is None:
            order = Draw(config.seed, "test split").for_numpy().permutation(len(train))
            count = max(1, len(train) // _TEST_SHARE)
            train, test = train[np.sort(order[count:])], train[np.sort(order[:count])]
        else:
            tests = [_indexable(each) for each in _shares(given_test) or [given_test]]
            test, test_shape = _read(torch_data.ConcatDataset(tests), "test")
            if test_shape != shape:
                raise InputError(f"training inputs have shape {shape}, test inputs {test_shape}")
        classes = _classes(sets[0], int(max(train.labels.max(), test.labels.max())) + 1)
        task = Task.of_tensors(_one_input(as_tensors(_first(sets))), classes)
        return Dataset(train, test, classes, task, tuple(map(len, sets)) if shares else ())


def _splits(own: Any) -> tuple[Any, Any]:
    if isinstance(own, Mapping) and {"train", "test"} <= own.keys():
        return own["train"], own["test"]
    if isinstance(own, tuple | list) and len(own) == 2 and all(map(_holds_examples, own)):
        return own[0], own[1]
    if _holds_examples(own) and not isinstance(own, tuple | list | Mapping):
        return own, None
    raise InputError(
        "the data must be (train, test) or one Dataset, where train is a Dataset or a list of one "
        f"for each client; this is a {type(own).__name__}"
    )


def _holds_examples(value: Any) -> bool:
    if isinstance(value, torch_data.DataLoader):
        raise InputError("give the DataLoader's .dataset: batches are made here, by the seed")
    if isinstance(value, Tensor | np.ndarray):
        raise InputError("wrap the inputs and their labels in a torch.utils.data.TensorDataset")
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return isinstance(value, torch_data.Dataset) or (is_sequence and not isinstance(value, str))


def _shares(train: Any) -> list[Any]:
    """Return each client's Dataset if the data comes split. A list may also hold examples."""
    parts = list(train.values()) if isinstance(train, Mapping) else train
    if not isinstance(parts, tuple | list) or not parts:
        return []
    first = parts[0]
    if isinstance(first, list):
        return list(parts) if all(isinstance(each, tuple | Mapping) for each in first) else []
    return [] if isinstance(first, tuple | Mapping) or not _holds_examples(first) else list(parts)


def _indexable(dataset: Any) -> Any:
    return list(iter(dataset)) if isinstance(dataset, torch_data.IterableDataset) else dataset


def _first(sets: list[Any]) -> Any:
    return next(each for each in sets if len(each))[0]


def _one_input(item: Any) -> Tensor | None:
    positional, _ = inputs_of(item)
    return positional[0] if len(positional) == 1 and isinstance(positional[0], Tensor) else None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)


def _read(dataset: Any, name: str) -> tuple[Examples, list[tuple[int, ...]]]:
    """Go through a Dataset once. Return its examples, and the shapes of one's inputs."""
    if not len(dataset):
        raise InputError(f"the {name} set is empty")
    digest, labels, before = hashlib.sha256(), [], default_states()
    stack: Tensor | None = None
    for row in range(len(dataset)):
        item = as_tensors(dataset[row])
        labels.append(label_of(item))
        tensors = list(_tensors_in(inputs_of(item)))
        if row == 0:
            shapes, lone = [tuple(tensor.shape) for tensor in tensors], _one_input(item)
            is_pair = lone is not None and not isinstance(item, Mapping)
            if is_pair and tensors[0].nbytes * len(dataset) <= STACKED_BYTES:
                stack = tensors[0].new_empty((len(dataset), *shapes[0]))
        if (found := [tuple(tensor.shape) for tensor in tensors]) != shapes:
            raise InputError(
                f"{name} example {row} has inputs of shape {found}, but the first has {shapes}; "
                "resize or pad them in the Dataset"
            )
        for tensor in tensors:
            digest.update(tensor.numpy().tobytes())
        if stack is not None:
            stack[row] = tensors[0]
    numbers = torch.tensor(labels)
    if stack is not None and default_states() == before:  # or its transforms are random
        return Examples(stack, numbers), shapes
    return Examples(Unread(dataset, np.arange(len(dataset)), digest.digest()), numbers), shapes


def _classes(dataset: Any, count: int) -> tuple[str, ...]:
    if count > _MOST_CLASSES:
        raise InputError(f"a label is {count - 1}; classes must be numbered from 0")
    named = getattr(dataset, "classes", ())
    is_usable = isinstance(named, list | tuple) and len(named) == count
    return tuple(map(str, named if is_usable else range(count)))
