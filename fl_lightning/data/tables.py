"""Tables as a `Dataset`: files, DataFrames and Hugging Face datasets of plain columns."""

import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fl_lightning.data import columns
from fl_lightning.data.chats import as_chat
from fl_lightning.data.examples import Dataset, Encoder, Examples
from fl_lightning.data.forms import Parts
from fl_lightning.data.items import LABEL_KEYS
from fl_lightning.data.partitions import check_classes, choose_splits
from fl_lightning.data.table_files import read_table, require_one_table, split_files
from fl_lightning.data.targets import read_targets
from fl_lightning.data.text import fit_texts, language_task, packed
from fl_lightning.errors import InputError
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import match_name, shortened
from fl_lightning.tasks.detection import standardised, with_target_scale
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

_TEXT_COLUMNS = ("text", "sentence")
ID = re.compile(r"(.*[ _])?(id|uuid)|index|idx|unnamed: 0|.*(?-i:[a-z](Id|ID))", re.IGNORECASE)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source}{getattr(error, 'strerror', None) or error}") from None


def from_files(config: Config, *, holds_out: bool = True, with_tests: bool = False) -> Dataset:
    """Without `holds_out`, all rows are for training, as on a node with a file of its own.

    `with_tests`, as at a site, it still reads the test and validation files that there are, and
    may lack a column of `data.ignore`.
    """
    settings, source = config.data, f"data.root = {config.data.root}: "
    texts = [name for name in (*settings.text, settings.messages) if name]
    words = [*(texts or _TEXT_COLUMNS * _takes_text(config)), settings.client_column]
    responses = settings.target * (config.task.name == "language-model")
    verbatim = [*words, *settings.categorical, *responses]
    spelled = [*words, *(settings.target or LABEL_KEYS)]

    def read(paths: list[Path], wanted: Sequence[str]) -> pd.DataFrame:
        with _naming(source):
            require_one_table(paths)
        shards = []
        for path in paths:
            with _naming(f"data.root: {path}: "):
                table = read_table(
                    path, settings.name, wanted, verbatim, settings.encoding, spelled
                )
                shards.append(_as_frame(table))
        if settings.name == "text" and _takes_text(config):
            with _naming(f"data.root: {paths[0]}: "):
                return pd.DataFrame({"text": packed([each.text.item() for each in shards], config)})
        return pd.concat(shards) if len(shards) > 1 else shards[0]

    with _naming(source):
        root = settings.root
        files = split_files(root, settings.name) if root.is_dir() else {"train": [root]}
        if "train" not in files:
            raise ValueError(
                f"it has no {settings.name} file called train; give one file, or a folder with "
                "train and test"
            )
        train = read(files["train"], settings.target or texts or (*LABEL_KEYS, *_TEXT_COLUMNS))
        if with_tests:
            ignored = tuple(name for name in settings.ignore if match_name(name, train.columns))
            settings = settings.model_copy(update={"ignore": ignored})
            config = config.model_copy(update={"data": settings})
        frames, targets = {"train": train}, _roles(train, config).targets

    def is_labelled(name: str) -> bool:
        frames[name] = read(files[name], list(train.columns))
        if unlabelled := _lacks_targets(frames[name], train, targets):
            log.warning("%s has no %s, so it is not used", files[name][0], targets[0])
        return not unlabelled

    offered = files if holds_out or with_tests else ()
    chosen = choose_splits(offered, settings.takes_validation, is_labelled)
    test, validation = ([frames[chosen[s]]] if s in chosen else [] for s in ("test", "validation"))
    parts = Parts([train], test, validation=validation)
    dataset = from_frames(parts, config, holds_out=holds_out, source=source)
    uses = {"train": "train" if test else "train, less a fifth for test"}
    uses |= {name: split for split, name in chosen.items()}
    for name in sorted(files.keys() - uses.keys()):
        if name.startswith("train"):
            log.warning("%s is not used: only %s is trained on", files[name][0], files["train"][0])
    notes = {
        ", ".join(path.name for path in paths): f"{len(frames[name]):,} rows: {uses[name]}"
        if name in uses
        else "not used"
        for name, paths in files.items()
    }
    return replace(dataset, file_notes=notes)


def _lacks_targets(frame: pd.DataFrame, train: pd.DataFrame, targets: list[str]) -> bool:
    """A contest's test table has no targets, empty ones, or -1 for each."""
    if own := [name for target in targets if (name := match_name(target, frame.columns))]:
        return bool(
            (frame[own].isna() | frame[own].astype(str).isin(["-1", "-1.0"])).all(axis=None)
        )
    # A column of another name may be the target.
    return bool(targets) and all(match_name(n, train.columns) or ID.fullmatch(n) for n in frame)


def _takes_text(config: Config) -> bool:
    return config.model.name == "huggingface"


@dataclass(frozen=True)
class _Roles:
    """The columns that the settings name, in the table's own spelling."""

    targets: list[str]
    texts: list[str]
    """For a language model: a text, a prompt and its response, or the column of chats."""
    client: list[str]
    categorical: list[str]
    ignored: list[str]


def _roles(frame: pd.DataFrame, config: Config) -> _Roles:
    settings, names = config.data, list(frame.columns)
    listing = shortened(", ".join(names), 200)

    def found(key: str, usual: Sequence[str] = ()) -> list[str]:
        if not (asked := getattr(settings, key)):
            return [name for each in usual if (name := match_name(each, names))][:1]
        asked = [asked] if isinstance(asked, str) else asked
        own = [name if name in names else match_name(name, names) or "" for name in asked]
        if not all(own):
            raise ValueError(f"it has no column {asked[own.index('')]} (data.{key}), but {listing}")
        return own

    texts = found("messages") or found("text", _TEXT_COLUMNS * _takes_text(config))
    if _takes_text(config) and not texts:
        raise ValueError(f"model.name = huggingface needs data.text or data.messages: {listing}")
    if config.task.name == "language-model" or settings.messages:
        targets, texts = [], texts + found("target")
        if not _takes_text(config):
            raise ValueError("a language model on a table needs model.name = huggingface")
    elif not (targets := found("target", LABEL_KEYS)) and not _takes_text(config):
        raise ValueError(f"give data.target, the column to predict: {listing}")
    if not targets and config.task.name not in ("auto", "language-model"):
        raise ValueError(f"task.name = {config.task.name} needs data.target, the column to predict")
    return _Roles(targets, texts, found("client_column"), found("categorical"), found("ignore"))


def from_frames(parts: Parts, config: Config, *, holds_out: bool, source: str = "") -> Dataset:
    given = {"training": parts.train, "test": parts.test, "validation": parts.validation}
    with _naming(source):
        frames = {split: [_as_frame(each) for each in tables] for split, tables in given.items()}
        first = frames["training"][0]
        roles = _roles(first, config)
        marks = {frame.attrs.get("decimal", ".") for own in frames.values() for frame in own}
        mark = max(marks) if len(marks - {""}) == 1 else ""
        uses = _uses(first, roles, config)
        for split, own in frames.items():
            frames[split] = [_usable(frame, uses, roles, config, mark) for frame in own]
            if own and not sum(map(len, frames[split])):
                raise ValueError(f"its {split} table has no usable row")
        test_start, test_end, end = np.cumsum([sum(map(len, own)) for own in frames.values()])
        table = pd.concat([frame for own in frames.values() for frame in own])
        named = [columns.as_labels(table[name]) for name in roles.client if name in table]
        clients = named[0].add_categories("").fillna("").tolist() if named else []
        owners = replace(parts, train=frames["training"], test=frames["test"]).owners(
            config, clients[:test_start], clients[test_start:test_end]
        )
        task, labels = _labels(table, roles, config, mark)
        if task.has_classes and task.outputs < 2 and holds_out:
            raise ValueError(f"a classifier needs two classes or more, but has {task.classes}")
        if task.has_classes:  # a long tail has a few classes that only one split shows
            check_classes(task.classes, labels[:test_start], labels[test_start:], tolerated=0.05)
    rows = Examples.from_numpy(np.arange(end), labels)
    names = [name for name, use in uses.items() if use == _INPUT]
    inputs = _Inputs(table, names, roles, task, config, mark, source)
    dataset = Dataset(
        rows[:test_start],
        rows[test_start:test_end],
        task.classes,
        task,
        *owners,
        validation=rows[test_end:] if parts.validation else None,
        fit=inputs.fit,
        columns=inputs.read_all,
        column_notes=uses,
    )
    return dataset if parts.test or not holds_out else dataset.with_test_set(config.seed)


def _as_frame(data: Any) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        features, data = data.features, data.with_format("pandas")[:]
        for name, feature in features.items():
            if classes := getattr(feature, "names", None):
                data[name] = pd.Categorical.from_codes(data[name].fillna(-1).astype(int), classes)
    frame: pd.DataFrame = data.rename(columns=str)
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"it has two columns called {repeated[0]}")
    return frame


_INPUT = "empty, so no input"
"""The note on an input column, which its encoding replaces if it gets one."""


def _uses(frame: pd.DataFrame, roles: _Roles, config: Config) -> dict[str, str]:
    """Say what each column is for. An id is known by its name and its values together."""
    uses = dict.fromkeys(frame.columns, "not used" if _takes_text(config) else _INPUT)
    for name in filter(ID.fullmatch, uses.keys() - {*roles.categorical}):
        values = frame[name].dropna()
        if values.is_unique and not (values.dtype.kind == "f" and (values % 1).any()):
            uses[name] = columns.AN_ID
    uses |= dict.fromkeys(roles.texts, "tokens" if _takes_text(config) else _INPUT)
    uses |= dict.fromkeys(roles.ignored, "ignored") | dict.fromkeys(roles.client, "the client")
    return uses | dict.fromkeys(roles.targets, "a target")


def _usable(
    frame: pd.DataFrame, uses: dict[str, str], roles: _Roles, config: Config, mark: str
) -> pd.DataFrame:
    """Return the columns under the first table's names, and the rows that have what is needed."""
    own = {name: name if name in frame else match_name(name, frame.columns) for name in uses}
    needed = [name for name, use in uses.items() if use in (_INPUT, "tokens", "a target")]
    if lacking := [name for name in needed if not own[name]]:
        raise ValueError(f"only its first training table has the column {lacking[0]}")
    frame = frame[[it for it in own.values() if it]].set_axis([n for n in own if own[n]], axis=1)
    labels = [] if config.task.name == "multilabel" and len(roles.targets) == 1 else roles.targets
    clients = [n for n in roles.client if n in frame and config.data.partition == "natural"]
    gaps = {n: columns.label_gaps(frame[n], mark, config.data.missing) for n in labels + clients}
    # Of an instruction, its input and a response, the input may be empty.
    texts = roles.texts[::2] if len(roles.texts) == 3 else roles.texts
    for name in texts if _takes_text(config) else ():
        is_blank = [isinstance(cell, str) and not cell.strip() for cell in frame[name]]
        gaps[name] = frame[name].isna().to_numpy() | np.array(is_blank, bool)
    is_dropped = np.zeros(len(frame), bool)
    for name, is_gap in gaps.items():
        if len(rows := frame.index[is_gap]):
            message = "%d rows have no %s, and are left out; the first is row %s"
            log.warning(message, len(rows), name, rows[0])
        is_dropped |= is_gap
    return frame[~is_dropped]


def _labels(
    table: pd.DataFrame, roles: _Roles, config: Config, mark: str
) -> tuple[TaskSpec, np.ndarray]:
    task, asked = TaskSpec.of_tensors(None, ()), config.task.name
    if not roles.targets:
        return language_task(config), np.zeros(len(table), np.int64)
    if asked == "auto" and roles.targets[0] in roles.categorical and len(roles.targets) == 1:
        asked = "classification"
    name, labels, classes = read_targets(table[roles.targets], asked, mark, config.data.missing)
    return replace(task, name=name, classes=tuple(classes), label_shape=labels.shape[1:]), labels


@dataclass(frozen=True)
class _Inputs:
    """Turns examples that hold row numbers into a model's inputs."""

    table: pd.DataFrame
    names: list[str]
    roles: _Roles
    task: TaskSpec
    config: Config
    mark: str
    source: str

    def fit(self, train: Examples, given: TaskSpec | None = None) -> tuple[TaskSpec, Encoder]:
        """Scale by these examples, unless the encoding is `given` by a server or a stored run."""
        task = given or self.task
        with _naming(self.source):
            if _takes_text(self.config):
                texts = [self._texts(self.table[name]) for name in self.roles.texts]
                return fit_texts(texts, self.task, self.config, train, given)
            if given:
                values = {each["name"]: self._read(each["name"], each) for each in given.columns}
            else:
                values, encodings = self._fitted(cast(Tensor, train.inputs).numpy())
                width = sum(map(columns.width_of, encodings))
                task = replace(task, shape=(width,), columns=encodings)
        if task.name == "regression" and not given:
            task = with_target_scale(task, train.labels)

        def encode(examples: Examples) -> Examples:
            rows, labels = cast(Tensor, examples.inputs).numpy(), examples.labels
            labels = standardised(labels, task) if task.target_mean else labels
            return Examples(
                torch.from_numpy(columns.encode_rows(values, task.columns, rows)), labels
            )

        return task, encode

    def _read(self, name: str, known: columns.Encoding | None) -> columns.Values:
        if not (own := name if name in self.table else match_name(name, self.table.columns)):
            raise ValueError(f"it has no column {name}")
        return columns.read_column(self.table[own], self.mark, self.config.data.missing, known)

    def _read_as_named(self, name: str) -> columns.Values:
        if name in self.roles.texts:
            return self._read(name, {"words": columns.HASHED_WORDS})
        return self._read(name, {"categories": []} if name in self.roles.categorical else None)

    def read_all(self) -> dict[str, columns.Values]:
        with _naming(self.source):
            return {name: self._read_as_named(name) for name in self.names}

    def _fitted(self, rows: np.ndarray) -> tuple[dict[str, Any], tuple[columns.Encoding, ...]]:
        """Read every input column, so that one error can name all that are in doubt."""
        values, encodings, doubts = {}, {}, []
        for name in self.names:
            is_named = name in self.roles.categorical
            try:
                values[name] = self._read_as_named(name)
                if name in self.roles.texts:
                    encodings[name] = {"name": name, "words": columns.HASHED_WORDS}
                elif encoding := columns.fit_encoding(
                    name, values[name][rows], keeps_rare=is_named
                ):
                    encodings[name] = encoding
            except ValueError as error:
                doubts.append(str(error))
        if doubts:
            more = f". {len(doubts) - 5} more columns are in doubt" if len(doubts) > 5 else ""
            raise ValueError(". Also, ".join(doubts[:5]) + more)
        if not encodings:
            raise ValueError("it has no column to learn from")
        known = {*encodings, *self.roles.targets, *self.roles.client, *self.roles.ignored}
        if left_out := [name for name in self.table if name not in known]:
            log.warning("left out as an id or as empty: %s", ", ".join(left_out))
        return values, tuple(encodings.values())

    def _texts(self, column: pd.Series) -> list[Any]:
        """Return a column's texts as they are, or its chats as lists of dicts."""
        if self.config.data.name == "text":  # blocks of tokens
            return list(column)
        read, cells = as_chat if self.config.data.messages else _as_text, []
        for row, cell in column.astype(object).fillna("").items():
            try:
                cells.append(read(cell))
            except ValueError as error:
                raise ValueError(f"in row {row}, {column.name} has {error}") from None
        return cells


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict | np.ndarray):
        raise ValueError("no text; a chat goes whole into one column, which data.messages names")
    return str(cell)
