"""The forms in which a user may hand data over: whole or split, with a test set or without."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted
from torch import Tensor
from torch.utils import data as torch_data

from fl_lightning.data.items import lightning_base, overrides
from fl_lightning.data.lazy import Source
from fl_lightning.data.partitions import choose_splits
from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config
from fl_lightning.settings.data import DataSettings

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
    collates: Mapping[str, Any] = field(default_factory=dict)
    """The `collate_fn` of each split's loader, where that is not torch's default."""
    source: Source | None = None

    def of_client(self, client: int, clients: int) -> "Parts":
        """Return one client's own, if there is a part for each of the `clients`, or else all."""
        if not self.is_split or len(self.train) != clients:
            return self

        def own(split: list[Any]) -> list[Any]:
            return [split[client]] if len(split) == clients else split

        test = own(self.test) if self.has_client_tests else self.test
        return Parts(own(self.train), test, validation=own(self.validation))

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


def parts_of(own: Any, settings: DataSettings, node: int | None = None) -> Parts:
    """For a `node`, return only what it trains on."""
    if is_datamodule(own):
        return _from_datamodule(own, settings.takes_validation, is_training_only=node is not None)
    if isinstance(own, list) and len(own) == settings.clients == 2:
        raise InputError("a list of two could be two clients; give (train, test) as a tuple")
    splits = {name: _partitions(it) for name, it in _splits(own, settings.takes_validation).items()}
    train, test, validation = map(splits.get, ("train", "test", "validation"))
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
    validations = [] if validation is None else _shares(validation) or [validation]
    return Parts(shares or [train], tests, bool(shares), names, is_paired, validations)


def is_datamodule(value: object) -> bool:
    return lightning_base(value, "LightningDataModule") is not None


def _from_datamodule(datamodule: Any, validates: bool, *, is_training_only: bool) -> Parts:
    """Go through its hooks in the order of a Trainer's `fit` and then `test`."""
    datamodule.prepare_data()
    datamodule.setup("fit")
    loaders = {"train": datamodule.train_dataloader()}
    offered = {n for n in ("val", "test") if overrides(datamodule, f"{n}_dataloader")}
    chosen = choose_splits(() if is_training_only else offered, validates)
    for split, name in sorted(chosen.items(), key=lambda item: item[1] == "test"):
        if name == "test":
            datamodule.setup("test")
        loaders[split] = getattr(datamodule, f"{name}_dataloader")()
    sets = {split: [_dataset_of(loader, split)] for split, loader in loaders.items()}
    return Parts(
        sets["train"],
        sets.get("test", []),
        validation=sets.get("validation", []),
        collates={
            split: loader.collate_fn
            for split, loader in loaders.items()
            if loader.collate_fn is not torch_data.default_collate
        },
        source=Source(datamodule, loaders["train"].batch_size, loaders["train"].drop_last),
    )


def _dataset_of(loader: Any, split: str) -> Any:
    if not isinstance(loader, torch_data.DataLoader):
        raise InputError(
            f"its {split} loader must be one DataLoader, not a {type(loader).__name__}"
        )
    dataset, sampler = loader.dataset, loader.sampler
    if loader.batch_size is None:
        raise InputError(f"its {split} loader needs a batch_size: batches are made here")
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return torch_data.Subset(dataset, list(map(int, sampler.indices)))
    is_whole = type(sampler) is torch_data.SequentialSampler or (
        type(sampler) is torch_data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(dataset)  # type: ignore[arg-type]
    )
    if not (is_whole or isinstance(dataset, torch_data.IterableDataset)):
        raise InputError(
            f"its {split} loader has a {type(sampler).__name__}, but each client passes once over "
            "its own examples; weight the loss, or give a Subset"
        )
    return dataset


class _Unowned(list[Any]):
    """Test sets whose names are not the clients'."""


def _splits(own: Any, validates: bool) -> dict[str, Any]:
    """Return ``train``, and ``test`` and ``validation`` where there are any."""
    if hasattr(own, "load_split"):  # a FederatedDataset, which loads its splits on first use
        own.load_partition(0, "train")
        splits = {"train": own.partitioners["train"]}
        for key in _TEST_KEYS:
            with suppress(ValueError):
                splits[key] = own.load_split(key)
        own = splits
    if isinstance(own, Mapping) and "train" in own:
        keys = [key for key in _TEST_KEYS if key in own]
        chosen = choose_splits(keys, validates, lambda key: not _is_unlabelled(own[key]))
        if keys or len(own) == 1:
            return {"train": own["train"]} | {split: own[key] for split, key in chosen.items()}
    if isinstance(own, tuple | list) and len(own) == 2 and all(map(_holds_examples, own)):
        return {"train": own[0], "test": own[1]}
    if _holds_examples(own) and not isinstance(own, tuple | list | Mapping):
        return {"train": own}
    raise InputError(
        "the data must be (train, test), one Dataset or a LightningDataModule, where train is a "
        f"Dataset or a list of one for each client; this is a {type(own).__name__}"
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
