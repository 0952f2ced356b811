"""The forms in which a user may hand data over: whole or split, with a test set or without."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted
from torch import Tensor
from torch.utils import data as torch_data

from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config

_TEST_KEYS = ("test", "validation", "valid", "val")


class Owners(NamedTuple):
    """The fields of a `Dataset` that say who holds what."""

    owners: np.ndarray | None = None
    test_owners: np.ndarray | None = None
    client_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parts:
    """Datasets or tables. A split has one, or one for each client. There may be none to test on."""

    train: list[Any]
    test: list[Any]
    is_split: bool = False
    names: tuple[str, ...] = ()
    has_client_tests: bool = False
    validation: list[Any] = field(default_factory=list)

    def owners(self, config: Config, train: Sequence[str], test: Sequence[str]) -> Owners:
        """`train` and `test` hold each example's entry in `data.client_column`, if there is one."""
        if config.data.partition == "natural" and len(train):
            names = natsorted(set(train))
            number = {name: client for client, name in enumerate(names)}
            own, tested = (np.array([number.get(n, -1) for n in x], int) for x in (train, test))
            return Owners(own, tested if (tested >= 0).any() else None, tuple(names))
        if not self.is_split:
            return Owners()
        own, tested = (
            np.repeat(np.arange(len(split)), [len(each) for each in split])
            for split in (self.train, self.test)
        )
        names = list(self.names or map(str, range(len(self.train))))
        return Owners(own, tested if self.has_client_tests else None, tuple(names))


def parts_of(own: Any, clients: int, node: int | None = None) -> Parts:
    """For a `node`, return only what it trains on."""
    if isinstance(own, list) and len(own) == clients == 2:
        raise InputError("a list of two could be two clients; give (train, test) as a tuple")
    train, test = map(_partitions, _splits(own))
    if isinstance(train, Mapping) and isinstance(test, Mapping) and train.keys() == test.keys():
        test = {name: test[name] for name in train}
    elif isinstance(test, Mapping):  # they belong to others than the clients
        test = _Unowned(list(test.values()))
    shares = _shares(train)
    if node is not None:
        return Parts(shares[node : node + 1] if len(shares) > 1 else shares or [train], [])
    tests = [] if test is None else _shares(test) or [test]
    is_paired = len(tests) == len(shares) > 1 and not isinstance(test, _Unowned)
    names = tuple(map(str, train)) if isinstance(train, Mapping) else ()
    return Parts(shares or [train], tests, bool(shares), names, is_paired)


class _Unowned(list[Any]):
    """Test sets whose names are not the clients'."""


def _splits(own: Any) -> tuple[Any, Any]:
    if hasattr(own, "load_split"):  # a FederatedDataset, which loads its splits on first use
        own.load_partition(0, "train")
        for key in _TEST_KEYS:
            try:
                return own.partitioners["train"], own.load_split(key)
            except ValueError:
                continue
        return own.partitioners["train"], None
    if isinstance(own, Mapping) and "train" in own:
        keys = [key for key in _TEST_KEYS if key in own]
        labelled = (key for key in keys if not _is_unlabelled(own[key]))
        if keys or len(own) == 1:
            return own["train"], own[next(labelled, keys[0])] if keys else None
    if isinstance(own, tuple | list) and len(own) == 2 and all(map(_holds_examples, own)):
        return own[0], own[1]
    if _holds_examples(own) and not isinstance(own, tuple | list | Mapping):
        return own, None
    raise InputError(
        "the data must be (train, test) or one Dataset, where train is a Dataset or a list of one "
        f"for each client; this is a {type(own).__name__}"
    )


def _is_unlabelled(split: Any) -> bool:
    """Benchmarks on the Hugging Face Hub hide their test labels as -1."""
    return "label" in getattr(split, "column_names", ()) and list(split[:20]["label"]) == [
        -1
    ] * min(20, len(split))


def _partitions(split: Any) -> Any:
    """Return the Datasets of a partitioner of flwr-datasets, and anything else as it is."""
    if not hasattr(split, "load_partition"):
        return split
    return [split.load_partition(client) for client in range(split.num_partitions)]


def _holds_examples(value: Any) -> bool:
    if isinstance(value, torch_data.DataLoader):
        raise InputError("give the DataLoader's .dataset: batches are made here, by the seed")
    if isinstance(value, Tensor | np.ndarray):
        raise InputError("wrap the inputs and their labels in a torch.utils.data.TensorDataset")
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    is_known = isinstance(value, torch_data.Dataset) or hasattr(value, "load_partition")
    return is_known or (is_sequence and not isinstance(value, str))


def _shares(train: Any) -> list[Any]:
    """Return each client's Dataset if the data comes split. A list may also hold examples."""
    parts = list(train.values()) if isinstance(train, Mapping) else train
    if not isinstance(parts, tuple | list) or not parts:
        return []
    first = parts[0]
    if isinstance(first, list):
        return list(parts) if all(isinstance(each, tuple | Mapping) for each in first) else []
    is_example = isinstance(first, tuple | Mapping | Tensor | np.ndarray)
    return [] if is_example or not _holds_examples(first) else list(parts)


def is_table(data: Any, config: Config) -> bool:
    """Return whether this is a DataFrame, or a Hugging Face dataset of plain columns."""
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return True
    if not ((datasets := sys.modules.get("datasets")) and isinstance(data, datasets.Dataset)):
        return False
    if data.format["type"] == "custom":  # a transform makes the examples
        return False
    plain = [isinstance(f, datasets.Value | datasets.ClassLabel) for f in data.features.values()]
    # A model of the user's own may take plain columns as arguments, by name.
    is_asked = config.data.text or config.data.target or not config.model.is_own
    return bool(config.data.text or (all(plain) and is_asked))
