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
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.errors import InputError
from fl_lightning.plugins.calls import call_with, error_context
from fl_lightning.seeding import Draw, default_states
from fl_lightning.settings.config import Config

STACKED_BYTES = 2_000_000_000
"""Inputs of more than this are read from the Dataset for each batch, and not held."""
_TEST_SHARE = 5  # a Dataset that comes alone gives one example in this many for testing
_MOST_CLASSES = 1_000_000


def read_own(config: Config, node: int | None = None) -> Dataset:
    """For a `node` with data of its own, read only what it trains on."""
    settings, own = config.data, config.objects["data"]
    with error_context("data.name", settings.name), Draw(config.seed, "data").as_every_default():
        if callable(own) and not isinstance(own, torch_data.Dataset):
            own = call_with(own, root=settings.root, clients=settings.clients, seed=config.seed)
        if isinstance(own, list) and len(own) == settings.clients == 2:
            raise InputError("a list of two could be two clients; give (train, test) as a tuple")
        given_train, given_test = _splits(own)
        shares = _shares(given_train)
        if node is not None:
            shares, given_test = shares[node : node + 1] if len(shares) > 1 else shares, None
        sets = [_indexable(each) for each in shares or [given_train]]
        tests = [] if given_test is None else _shares(given_test) or [given_test]
        tests = [_indexable(each) for each in tests]
        names = _class_names([*sets, *tests])
        train, shape = _read(sets, names, "training")
        if tests:
            test, test_shape = _read(tests, names, "test")
            if test_shape != shape:
                raise InputError(f"training inputs have shape {shape}, test inputs {test_shape}")
        elif node is not None:
            test = train
        else:
            order = Draw(config.seed, "test split").for_numpy().permutation(len(train))
            count = max(1, len(train) // _TEST_SHARE)
            train, test = train[np.sort(order[count:])], train[np.sort(order[:count])]
        classes = _classes(names, int(max(train.labels.max(), test.labels.max())) + 1)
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


def _read(sets: list[Any], names: list[str], name: str) -> tuple[Examples, list[tuple[int, ...]]]:
    """Go through Datasets once. Return their examples, and the shapes of one's inputs."""
    dataset: Any = torch_data.ConcatDataset(sets)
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
    numbers = _renumbered(torch.tensor(labels), sets, names)
    is_seeded = _repeats(dataset)
    if stack is not None and is_seeded and default_states() == before:  # or transforms are random
        return Examples(stack, numbers), shapes
    fingerprint = digest.digest() if is_seeded else b""
    return Examples(LazyDataset(dataset, np.arange(len(dataset)), fingerprint), numbers), shapes


def _repeats(dataset: Any) -> bool:
    """Return False for a Dataset that draws from a generator of its own, which no seed reaches."""

    def sample() -> list[bytes]:
        with Draw(0, "sample").as_every_default():
            items = [as_tensors(dataset[row]) for row in range(min(len(dataset), 32))]
        return [tensor.numpy().tobytes() for tensor in _tensors_in(items)]

    return sample() == sample()


def _names_in(dataset: Any) -> list[str]:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", ())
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


def _classes(names: list[str], count: int) -> tuple[str, ...]:
    if count > _MOST_CLASSES:
        raise InputError(f"a label is {count - 1}; classes must be numbered from 0")
    return tuple(names[:count] if len(names) >= count else map(str, range(count)))
