"""Tables: CSV files, DataFrames and Hugging Face datasets of plain columns."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fl_lightning.data.cells import as_labels, as_numbers
from fl_lightning.data.csv_files import read_csv
from fl_lightning.data.examples import Dataset, Encoder, Examples
from fl_lightning.data.features import Columns, encode_rows, fit_columns, width_of
from fl_lightning.data.forms import Parts
from fl_lightning.data.items import LABEL_KEYS
from fl_lightning.data.targets import read_targets
from fl_lightning.data.text import load_tokenizer, tokenized
from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import match_name, shortened
from fl_lightning.tasks.detection import standardised, with_target_scale
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

_TEST_FILES = ("test.csv", "val.csv", "valid.csv", "validation.csv")
_TEXT_COLUMNS = ("text", "sentence")


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"data.root: cannot read {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{source}{error}") from None


def from_files(config: Config, *, holds_out: bool = True) -> Dataset:
    """Without `holds_out`, all rows are for training, as on a node with a file of its own."""
    settings, frames = config.data, []
    with _naming(f"data.root = {settings.root}: "):
        paths = _files(settings.root)[: 1 + holds_out]
    named = [name for name in (*settings.target, *settings.text, settings.client_column) if name]
    wanted = settings.target or settings.text or (*LABEL_KEYS, *_TEXT_COLUMNS)
    verbatim = [name for name in named if name not in settings.target]
    for path in paths:
        with _naming(f"data.root: {path}: "):
            frames.append(read_csv(path, wanted, verbatim))
    parts = Parts(frames[:1], frames[1:])
    return from_frames(parts, config, holds_out=holds_out, source=f"data.root = {settings.root}: ")


def _files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    files = {path.name.lower(): path for path in sorted(root.iterdir())}
    if "train.csv" not in files:
        raise ValueError(
            "it has no train.csv; give one file, or a folder with train.csv and test.csv"
        )
    return [files[name] for name in ("train.csv", *_TEST_FILES) if name in files][:2]


@dataclass(frozen=True)
class _Roles:
    """The columns that are no plain inputs, in the table's own spelling."""

    targets: list[str]
    texts: list[str]
    client: list[str]


def _roles(frame: pd.DataFrame, config: Config) -> _Roles:
    settings, columns = config.data, list(frame.columns)

    def found(key: str, names: Sequence[str], usual: Sequence[str] = ()) -> list[str]:
        if not names:
            return [name for each in usual if (name := match_name(each, columns))][:1]
        own = [name if name in columns else match_name(name, columns) or "" for name in names]
        if not all(own):
            listing = shortened(", ".join(columns), 200)
            raise ValueError(f"it has no column {names[own.index('')]} (data.{key}), but {listing}")
        return own

    takes_text = config.model.name == "huggingface"
    texts = found("text", settings.text, _TEXT_COLUMNS if takes_text else ())
    if takes_text and not texts:
        raise ValueError("model.name = huggingface needs data.text, the column of text")
    is_language = config.task.name == "language-model"
    targets = [] if is_language else found("target", settings.target, LABEL_KEYS)
    if not (targets or takes_text):
        raise ValueError(
            "a language model on a table needs model.name = huggingface"
            if is_language
            else f"give data.target, the column to predict: {shortened(', '.join(columns), 200)}"
        )
    client = found("client_column", [settings.client_column] if settings.client_column else [])
    return _Roles(targets, texts, client)


def from_frames(parts: Parts, config: Config, *, holds_out: bool, source: str = "") -> Dataset:
    with _naming(source):
        train, test = ([_as_frame(each) for each in split] for split in (parts.train, parts.test))
        roles = _roles(train[0], config)
        columns, marks = list(train[0].columns), {f.attrs.get("decimal", ".") for f in train + test}
        train, test = ([_usable(f, columns, roles, config) for f in fs] for fs in (train, test))
        count = sum(map(len, train))
        if not count or (test and not sum(map(len, test))):
            raise ValueError(f"its {'test' if count else 'training'} table has no usable row")
        table = pd.concat(train + test) if len(train + test) > 1 else train[0]
        has_clients = [name for name in roles.client if name in table]
        clients = as_labels(table[has_clients[0]]).fillna("").tolist() if has_clients else []
        owners = replace(parts, train=train, test=test).owners(
            config, clients[:count], clients[count:]
        )
        mark = max(marks) if len(marks - {""}) == 1 else ""
        task, labels = _labels(table, roles, config, mark)
        inputs = _inputs(table, roles, config, mark)
    if task.has_classes and task.outputs < 2 and holds_out:
        raise InputError(f"{source}a classifier needs two classes or more, but has {task.classes}")
    rows = Examples.from_numpy(np.arange(len(table)), labels)
    fit = partial(_fit, inputs, roles.texts, task, config, source)
    dataset = Dataset(rows[:count], rows[count:], task.classes, task, *owners, fit=fit)
    if test or not holds_out:
        return dataset
    return dataset.with_test_set(config.seed)


def _as_frame(data: Any) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        features, data = data.features, data.with_format("pandas")[:]
        for name, feature in features.items():
            if classes := getattr(feature, "names", None):
                data[name] = pd.Categorical.from_codes(data[name].fillna(-1).astype(int), classes)
    frame: pd.DataFrame = data.rename(columns=str)
    if frame.columns.has_duplicates:
        raise ValueError(
            f"it has two columns called {frame.columns[frame.columns.duplicated()][0]}"
        )
    return frame


def _usable(frame: pd.DataFrame, columns: list[str], roles: _Roles, config: Config) -> pd.DataFrame:
    """Return the columns of the first table, and the rows that have all that training needs."""
    own = {name: name if name in frame else match_name(name, frame.columns) for name in columns}
    if lacking := [name for name in columns if not own[name] and name not in roles.client]:
        raise ValueError(f"only its training table has the column {lacking[0]}")
    frame = frame[[it for it in own.values() if it]].set_axis([n for n in own if own[n]], axis=1)
    is_list = config.task.name == "multilabel" and len(roles.targets) == 1
    needed = [] if is_list else list(roles.targets)
    needed += [
        name for name in roles.client if name in frame and config.data.partition == "natural"
    ]
    gaps = {name: as_labels(frame[name]).isna().to_numpy() for name in needed}
    for name in roles.texts if config.model.name == "huggingface" else ():
        gaps[name] = (frame[name].fillna("").astype(str).str.strip() == "").to_numpy()
    for name, is_gap in gaps.items():
        if is_gap.any():
            first = frame.index[is_gap.argmax()]
            log.warning(
                "%d rows have no %s, and are left out; the first is row %s",
                is_gap.sum(),
                name,
                first,
            )
    return frame[~np.any(list(gaps.values()), 0)] if any(g.any() for g in gaps.values()) else frame


def _labels(
    table: pd.DataFrame, roles: _Roles, config: Config, mark: str
) -> tuple[TaskSpec, np.ndarray]:
    task = TaskSpec.of_tensors(None, ())
    if not roles.targets:
        if config.task.name not in ("auto", "language-model"):
            raise ValueError(
                f"task.name = {config.task.name} needs data.target, the column to predict"
            )
        vocabulary = len(load_tokenizer(config.model.checkpoint))
        task = replace(task, name="language-model", vocabulary=vocabulary, shifts_labels=True)
        return task, np.zeros(len(table), np.int64)
    name, labels, classes = read_targets(table[roles.targets], config.task.name, mark)
    return replace(task, name=name, classes=tuple(classes), label_shape=labels.shape[1:]), labels


def _inputs(table: pd.DataFrame, roles: _Roles, config: Config, mark: str) -> Columns:
    texts = {name: table[name].fillna("").astype(str).to_numpy(object) for name in roles.texts}
    if config.model.name == "huggingface":
        return texts
    columns = {}
    for name in table.columns:
        if name in texts:
            columns[name] = texts[name]
        elif name not in (*roles.targets, *roles.client):
            numbers = as_numbers(table[name], mark)
            columns[name] = as_labels(table[name]).to_numpy(object) if numbers is None else numbers
    return columns


def _fit(
    columns: Columns,
    texts: list[str],
    task: TaskSpec,
    config: Config,
    source: str,
    train: Examples,
    given: TaskSpec | None = None,
) -> tuple[TaskSpec, Encoder]:
    """A node with a table of its own is `given` the server's encoding."""
    takes_text = config.model.name == "huggingface"
    if given:
        task = given
    elif not takes_text:
        with _naming(source):
            encodings = fit_columns(columns, texts, cast(Tensor, train.inputs).numpy())
        task = replace(task, shape=(width_of(encodings),), columns=encodings)
    if task.name == "regression" and not given:
        task = with_target_scale(task, train.labels)

    def encode(examples: Examples) -> Examples:
        rows, labels = cast(Tensor, examples.inputs).numpy(), examples.labels
        labels = standardised(labels, task) if task.target_mean else labels
        if takes_text:
            chosen = [columns[name][rows].tolist() for name in texts]
            return Examples(tokenized(chosen, config, has_labels=not task.vocabulary), labels)
        with _naming(source):
            return Examples(torch.from_numpy(encode_rows(columns, task.columns, rows)), labels)

    return task, encode
