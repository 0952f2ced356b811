"""A data set divided for one job: the clients' shares, the validation set and the test set."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fl_lightning.data import partitions
from fl_lightning.data.custom import read_own
from fl_lightning.data.examples import Dataset, Encoder, Examples
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.data.sources import read_dataset
from fl_lightning.errors import InputError
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.settings.data import USUAL_GAPS
from fl_lightning.settings.fields import shortened
from fl_lightning.tasks.detection import standardised, with_target_scale
from fl_lightning.tasks.spec import TaskSpec

_UNASKED = {"missing": USUAL_GAPS, "encoding": "cp1252"}
"""What `auto` comes to where it does not stop to ask."""


@dataclass(frozen=True)
class Federation:
    task: TaskSpec
    train: Examples
    """Ordered by client, so that a share is a view and not a copy."""
    bounds: tuple[int, ...]
    held_out: dict[str, Examples]
    """``test``, and ``validation`` if the job has any."""
    test_owners: np.ndarray | None = None
    """The client of each test example, or -1, if the clients have test sets of their own."""
    client_names: tuple[str, ...] = ()
    doubt: str = ""
    """Why the labels fit no task, if they do not."""
    file_notes: Mapping[str, str] = field(default_factory=dict)
    """For `--dry-run`: what became of each file or folder; `column_notes` likewise."""
    column_notes: Mapping[str, str] = field(default_factory=dict)
    validation_owners: np.ndarray | None = None
    """The client of each validation example, if those were held out of the clients' own."""
    test_is_drawn: bool = False
    """Whether the seed chose the test examples."""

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

    def validation_share(self, client: int) -> Examples | None:
        """Return the validation examples that are the client's own, or else an even share."""
        if not (examples := self.held_out.get("validation")):
            return None
        if self.validation_owners is not None and client in self.validation_owners:
            return examples[self.validation_owners == client]
        return examples[client % len(examples) :: len(self.bounds) - 1]

    def class_counts(self, client: int) -> Tensor:
        return torch.bincount(self.share(client).labels, minlength=len(self.task.classes))


def load_federation(
    config: Config,
    *,
    may_lack_train: bool = False,
    keeps_labels: bool = False,
    recorded: dict[str, Any] | None = None,
    earlier: TaskSpec | None = None,
) -> Federation:
    """A server whose nodes have data of their own `may_lack_train`; its test set then stands in.

    A run that exists has `recorded` how it read its data, and is not asked about that again.
    A new one follows the `earlier` run that its model.weights come from.
    """
    stored = TaskSpec.from_dict(recorded) if recorded else None
    if stored:
        earlier = stored if config.model.weights else None
        settled = {key: v for key, v in _UNASKED.items() if getattr(config.data, key) == "auto"}
        config = config.model_copy(update={"data": config.data.model_copy(update=settled)})
    settings, spare = config.data, "train" if may_lack_train else None
    if settings.is_own:
        dataset = read_own(config, keeps_labels=keeps_labels)
    elif settings.is_table:
        from fl_lightning.data.tables import from_files

        dataset = from_files(config)
    else:
        fills_alpha = stored.fills_alpha if stored else True
        task, split = config.task.name, config.privacy.scaled_by
        dataset = read_dataset(settings, spare, task, fills_alpha=fills_alpha, scaled_by=split)
    return divide(config, dataset, stored, earlier)


def divide(
    config: Config,
    dataset: Dataset,
    stored: TaskSpec | None = None,
    earlier: TaskSpec | None = None,
) -> Federation:
    settings = config.data
    rows = _subset(config, "train_size", len(dataset.train))
    test_rows = np.sort(_subset(config, "test_size", len(dataset.test)))
    held_out = {"test": dataset.test[test_rows]}
    validation_owners = None
    if settings.validation == "auto":
        held_out |= {"validation": dataset.validation} if dataset.validation else {}
    elif settings.validation:
        if dataset.train_is_test:
            raise InputError("data.validation: the server has no training examples to hold out")
        count = max(1, round(settings.validation * len(rows)))
        validation_owners = None if dataset.owners is None else dataset.owners[rows[:count]]
        held_out["validation"], rows = dataset.train[rows[:count]], rows[count:]
    if settings.clients > len(rows):
        raise InputError(
            f"data.clients = {settings.clients}: more than the {len(rows)} training examples"
        )
    if not len(test_rows):
        raise InputError(f"data.name = {settings.name}: there are too few examples to test on")
    shares = _partition(config, dataset, rows)
    train = dataset.train[rows[np.concatenate(shares)]]
    sample = held_out.get(config.privacy.scaled_by, train)
    task, encode = _fitted(dataset, sample, stored)
    if earlier and (dataset.fit or not dataset.task):  # a user's Dataset is taken as it is
        task = _continued(task, earlier)
        encode = _encoder_for(task, dataset, sample)
    return Federation(
        task,
        encode(train),
        (0, *accumulate(map(len, shares))),
        {name: encode(examples) for name, examples in held_out.items()},
        None if dataset.test_owners is None else dataset.test_owners[test_rows],
        dataset.client_names,
        dataset.doubt,
        dataset.file_notes,
        dataset.column_notes,
        validation_owners,
        dataset.test_is_drawn,
    )


def _fitted(
    dataset: Dataset, train: Examples, recorded: TaskSpec | None
) -> tuple[TaskSpec, Encoder]:
    """Work out, from these examples alone, how all are to be scaled."""
    if dataset.fit:
        return dataset.fit(train, recorded if recorded and recorded.columns else None)
    if dataset.task:
        return dataset.task, lambda examples: examples
    images = cast(Tensor, train.inputs)
    _, height, width, _ = images.shape
    scale = pixel_statistics(pixel_sums(images))
    task = TaskSpec(height, width, dataset.classes, *scale, **dataset.labelling)
    if task.name != "regression":
        return task, lambda examples: examples
    task = with_target_scale(task, train.labels)
    return task, lambda examples: Examples(examples.inputs, standardised(examples.labels, task))


def _continued(task: TaskSpec, earlier: TaskSpec) -> TaskSpec:
    """Return a task with an earlier one's order and scales, wherever both have the same things."""
    kept = ["mean", "std"] if task.channels == earlier.channels else []
    if task.column_names == earlier.column_names != set():
        kept += ["columns", "shape"]
    own, known = set(task.classes), set(earlier.classes)
    if task.name == earlier.name and (own <= known if task.has_classes else own == known):
        kept += ["classes", "target_mean", "target_std"]
    return replace(task, **{key: getattr(earlier, key) for key in kept})


def _encoder_for(task: TaskSpec, dataset: Dataset, train: Examples) -> Encoder:
    """Return what gives a data set's examples another task's order and scales."""
    encode = dataset.fit(train, task)[1] if dataset.fit else None
    numbers = torch.tensor([task.classes.index(name) for name in dataset.classes])

    def encoded(examples: Examples) -> Examples:
        inputs, labels = examples.inputs, examples.labels
        if task.classes != dataset.classes:
            labels = numbers[labels] if task.has_classes else labels[:, numbers.argsort()]
        if encode:
            return encode(Examples(inputs, labels))
        return Examples(inputs, standardised(labels, task) if task.target_mean else labels)

    return encoded


def _partition(config: Config, dataset: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    settings = config.data
    if dataset.owners is not None:
        if settings.partition not in ("iid", "natural"):
            raise InputError(f"data.partition = {settings.partition}: the data is already split")
        if (given := len(dataset.client_names)) != settings.clients:
            names = shortened(", ".join(dataset.client_names), 200)
            raise InputError(
                f"data.clients = {settings.clients}: the data is split among {given} ({names}); "
                "give that number"
            )
        sizes = np.bincount(dataset.owners[rows], minlength=given)
        if not sizes.all():
            name = dataset.client_names[sizes.argmin()]
            raise InputError(f"data.name = {settings.name}: client {name} has no examples")
        return np.split(np.argsort(dataset.owners[rows], kind="stable"), sizes.cumsum()[:-1])
    if settings.partition == "natural":
        raise InputError("data.partition = natural: needs data.client_column")
    rng = Draw(config.seed, "partition").for_numpy()
    if settings.partition == "iid":
        return partitions.iid(rows, settings.clients, rng)
    labels = _strata(dataset, rows, settings.partition)
    if settings.partition == "dirichlet":
        return partitions.dirichlet(labels, settings.clients, settings.alpha, rng)
    return partitions.dirichlet_equal(labels, settings.clients, settings.alpha, rng)


def _strata(dataset: Dataset, rows: np.ndarray, partition: str) -> np.ndarray:
    """Return each example's class or, in regression, the decile of its target."""
    name = dataset.task.name if dataset.task else dataset.labelling.get("name", "classification")
    labels = dataset.train.labels.numpy()[rows]
    if name == "classification":
        return labels
    if name != "regression" or len(dataset.classes) > 1:
        raise InputError(
            f"data.partition = {partition}: needs one class or one number for each example; "
            "give iid, or data that comes split"
        )
    return np.searchsorted(np.quantile(labels, np.arange(1, 10) / 10), labels.reshape(-1))


def _subset(config: Config, key: str, available: int) -> np.ndarray:
    size = getattr(config.data, key)
    if size != "all" and size > available:
        raise InputError(f"data.{key} = {size}: the data set has only {available} such examples")
    order = Draw(config.seed, key).for_numpy().permutation(available)
    return order if size == "all" else order[:size]


def pixel_sums(images: Tensor) -> list[list[int]]:
    """Return each channel's count, sum and sum of squares."""
    counts = (
        torch.bincount(each.reshape(-1), minlength=256).tolist() for each in images.unbind(-1)
    )
    return [[sum(n * v**p for v, n in enumerate(own)) for p in range(3)] for own in counts]


def pixel_statistics(sums: Iterable[Sequence[int]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's mean and deviation, from exact sums so that any machine agrees."""
    means, deviations = [], []
    for total, first, second in sums:
        means.append(first / total / 255)
        deviations.append((second * total - first**2) ** 0.5 / total / 255 or 1.0)
    return tuple(means), tuple(deviations)
