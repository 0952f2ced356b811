"""Sites that each hold their own data agree on how to read it, through aggregates alone.

    each site                      the server
    outline                  ->    agreed_plan: the classes and the columns, and who does not fit
    statistics(plan)         ->    agreed_task: the categories and the scaling
    loader(plan, task)

The outcome is that of a simulation on all the sites' rows, one site after another, except that a
value is named, or a mean given, only where `FEWEST_ROWS` rows of one site stand behind it.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from natsort import natsorted, ns
from torch import Tensor

from fl_lightning.data import columns
from fl_lightning.data.custom import read_own
from fl_lightning.data.examples import Dataset, Examples
from fl_lightning.data.federation import (
    Federation,
    divide,
    load_federation,
    pixel_statistics,
    pixel_sums,
)
from fl_lightning.data.lazy import LazyDataset
from fl_lightning.data.partitions import held_out_rows
from fl_lightning.data.pretrained import open_pretrained
from fl_lightning.data.sources import read_dataset
from fl_lightning.data.tables import ID, from_files
from fl_lightning.data.targets import spelling_key
from fl_lightning.errors import InputError, ShareableError
from fl_lightning.settings.config import Config
from fl_lightning.settings.fields import match_name, normalised, shortened
from fl_lightning.tasks.detection import rounded_scale, standardised
from fl_lightning.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

FEWEST_ROWS = 5
_MOST_LEFT_OUT = 0.05
"""The share of a site's examples that may be of classes too rare to be named."""
_NUMBER = re.compile(r"-?[0-9.]+")
_PERSON = re.compile(
    r"(patient|subject|participant|person|user|customer|member)(id|no|nr|num|number|code|name)?"
    r"|(first|last|full|given|family|sur)?name|mrn|ssn|email|(tele)?phone|(street)?address"
)
_ADVICE = {
    "task": "give task.name",
    "size of images": "for a folder, give data.image_size",
    "window of 16-bit pixels": "give data.window",
}

Tree = dict[str, Any]


class SiteData:
    """One site's data. Of a published set, which every site can have, it is that site's share."""

    def __init__(self, config: Config, site: int) -> None:
        self._config, self._site = config, site
        self._is_published = not (config.data.is_own or config.data.is_users_files)
        if self._is_published:
            outline: Tree = {
                "form": {"copy of the data set": load_federation(config).fingerprint()}
            }
        else:
            self._dataset = self._read(keeps_labels=False)
            self._columns = self._dataset.columns() if self._dataset.columns else {}
            outline = self._outline()
        self.outline: Tree = json.loads(json.dumps(outline))

    def _read(self, *, keeps_labels: bool) -> Dataset:
        config = self._config
        if config.data.is_own:
            return read_own(config, self._site, keeps_labels=keeps_labels, with_tests=True)
        if config.data.is_table:
            return from_files(config, holds_out=False, with_tests=True)
        return read_dataset(
            config.data, "optional", config.task.name, scaled_by=config.privacy.scaled_by
        )

    def _outline(self) -> Tree:
        data, task = self._dataset, self._own_task()
        has_test = not (data.train_is_test or data.test is data.train)
        splits = [data.train, data.test if has_test else None, data.validation]
        classes, told = list(task.classes), splits
        if self._config.privacy.has_budget:
            self._require_own_test_rows(has_test and len(data.test) > 0)
            told = [data.test]
        # A Dataset declares its classes, and so does a table with a column for each label.
        is_listed = task.name == "multilabel" and data.fit and len(self._config.data.target) < 2
        if is_listed or (task.has_classes and (data.fit or not data.task)):
            labels = torch.cat([each.labels for each in told if each])
            counts = labels.sum(0) if is_listed else torch.bincount(labels, minlength=len(classes))
            classes = [name for name, n in zip(classes, counts, strict=True) if n >= FEWEST_ROWS]
        form = {
            "task": task.name,
            "size of images": (task.height, task.width),
            "shape of an input": (task.input_shape, task.dtype),
            "shape of a label": () if is_listed else task.label_shape,
            "window of 16-bit pixels": task.window,
        }
        ids = [name for name, use in data.column_notes.items() if use == columns.AN_ID]
        kinds = {name: _kind(values) for name, values in self._columns.items()}
        ids += [n for n, kind in kinds.items() if kind == "categories" and self._identifies(n)]
        notes = data.column_notes
        lacks = [name for name in self._config.data.ignore if notes and not match_name(name, notes)]
        return {
            "rows": [len(each) if each else 0 for each in splits],
            "form": form,
            "task": replace(task, classes=tuple(classes)).to_dict(),
            "columns": kinds | dict.fromkeys(ids if kinds else (), "id"),
        } | ({"lacks": lacks} if lacks else {})

    def _require_own_test_rows(self, has_test: bool) -> None:
        """DP-SGD covers no score and no scaling, so those need rows that the site sets apart."""
        if not has_test:
            raise ShareableError(
                "privacy.epsilon: scores and scaling leave a site without noise, so it needs a "
                "test split of rows that may be told of, such as test.csv beside train.csv"
            )
        if self._config.data.validation not in ("auto", 0):
            raise ShareableError(
                "privacy.epsilon: data.validation would score training rows without noise; give "
                "the site a val split"
            )

    def _identifies(self, column: str) -> bool:
        """A person with many rows would pass for a common category, so a column's name decides."""
        if match_name(column, self._config.data.categorical):
            return False
        return bool(ID.fullmatch(column) or _PERSON.fullmatch(re.sub(r"[\W_]", "", column).lower()))

    def _own_task(self) -> TaskSpec:
        if task := self._dataset.task:
            return task
        _, height, width, channels = cast(Tensor, self._dataset.train.inputs).shape
        scale = (0.0,) * channels, (1.0,) * channels
        return TaskSpec(height, width, self._dataset.classes, *scale, **self._dataset.labelling)

    def _splits(self, plan: Tree) -> dict[str, Examples]:
        """Return this site's examples, with the labels numbered as the plan's classes are."""
        data, settings = self._dataset, self._config.data
        rows = _own_rows(self._config, np.array(plan["rows"]), self._site)
        sources = {
            "train": data.train,
            "test": data.test if self.outline["rows"][1] else data.train,
            "validation": data.validation if settings.takes_validation else data.train,
        }
        splits = {n: cast(Examples, sources[n])[own] for n, own in rows.items() if len(own)}
        splits = _renumbered(splits, self._own_task(), plan["task"]["classes"])
        if len(splits.get("train", ())) < FEWEST_ROWS or not splits.get("test"):
            raise ShareableError(f"it needs {FEWEST_ROWS} examples to train on, and one to test on")
        return splits

    def statistics(self, plan: Tree) -> Tree:
        """Return the aggregates of this site's training examples, or under DP-SGD of its tests."""
        if self._is_published:
            return {}
        data = self._dataset
        train = self._splits(plan)[self._config.privacy.scaled_by]
        found: Tree = {"columns": {}}
        for name, kind in plan["columns"].items():
            values = self._columns[match_name(name, self._columns) or name]
            values = values[cast(Tensor, train.inputs).numpy()]
            if kind == "numbers":
                known = np.asarray(values[~pd.isna(values)], np.float64)
                found["columns"][name] = [_moments(known), len(known) < len(values)]
            elif kind == "categories":
                counts = sorted(pd.Series(values).value_counts().items())
                found["columns"][name] = {str(k): int(n) for k, n in counts if n >= FEWEST_ROWS}
        if not data.task:
            found["pixels"] = pixel_sums(cast(Tensor, train.inputs))
        if plan["task"].get("name") == "regression" and (data.fit or not data.task):
            targets = train.labels.double().reshape(len(train), -1).numpy()
            found["targets"] = [_moments(each) for each in targets.T]
        return found

    def loader(self, plan: Tree, task: Tree | None) -> Callable[..., Federation]:
        """Return what stands in for `load_federation` here. Only this site's share has examples."""

        def load(config: Config, *, keeps_labels: bool = False, **_: Any) -> Federation:
            if task is None:
                return self._published_share()
            if config.task != self._config.task:
                raise ShareableError("the model has one output; give task.name=regression")
            if keeps_labels:
                self._dataset = self._read(keeps_labels=True)
            agreed = replace(TaskSpec.from_dict(task), keeps_labels=keeps_labels)
            data, splits = self._dataset, self._splits(plan)
            if data.fit:
                encode = data.fit(splits["train"], agreed)[1]
                splits = {name: encode(each) for name, each in splits.items()}
            elif agreed.target_mean:
                splits = {
                    n: Examples(e.inputs, standardised(e.labels, agreed)) for n, e in splits.items()
                }
            return self._federation(agreed, splits.pop("train"), splits, data.doubt)

        return load

    def _published_share(self) -> Federation:
        whole, sites = load_federation(self._config), self._config.data.clients
        held_out = {
            name: each[np.arange(self._site % len(each), len(each), sites)]
            for name, each in whole.held_out.items()
        }
        return self._federation(whole.task, whole.share(self._site), held_out)

    def _federation(
        self, task: TaskSpec, train: Examples, held_out: dict[str, Examples], doubt: str = ""
    ) -> Federation:
        bounds = (0,) * (self._site + 1) + (len(train),) * (self._config.data.clients - self._site)
        owners = np.full(len(held_out.get("validation", ())), self._site)
        return Federation(task, train, bounds, held_out, doubt=doubt, validation_owners=owners)


def _kind(values: columns.Values) -> str:
    if pd.isna(values).all():
        return "empty"
    if isinstance(values, pd.Categorical):
        return "categories"
    return "text" if values.dtype == object else "numbers"


def _moments(values: np.ndarray) -> list[float]:
    """Return the count, the mean and the variance, or zeros for too few values."""
    if len(values) < FEWEST_ROWS:
        return [0, 0.0, 0.0]
    return [len(values), float(values.mean()), float(values.var())]


def _own_rows(config: Config, counts: np.ndarray, site: int) -> dict[str, np.ndarray]:
    """Divide all sites' row numbers as a simulation would, and return this site's, by split.

    `counts` has each site's rows for training, testing and validation.
    """

    def numbered(sizes: np.ndarray) -> Examples:
        rows = np.concatenate([np.arange(size) for size in sizes])
        return Examples.from_numpy(rows, np.repeat(np.arange(len(sizes)), sizes))

    given, tests, validation = map(numbered, counts.T)
    owners = given.labels.numpy()
    is_held = np.isin(np.arange(len(given)), held_out_rows(len(given), owners, config.seed)[1])
    is_held &= counts[owners, 1] == 0
    held, train = given[is_held], given[~is_held]
    inputs = torch.cat([cast(Tensor, held.inputs), cast(Tensor, tests.inputs)])
    dataset = Dataset(
        train,
        Examples(inputs, torch.cat([held.labels, tests.labels])),
        (),
        TaskSpec.of_tensors(None, ()),
        owners=train.labels.numpy(),
        client_names=tuple(map(str, range(len(counts)))),
        validation=validation,
    )
    natural = config.data.model_copy(update={"partition": "natural"})
    whole = divide(config.model_copy(update={"data": natural}), dataset)
    splits = {"train": whole.train, **whole.held_out}
    return {name: cast(Tensor, e.inputs)[e.labels == site].numpy() for name, e in splits.items()}


def _renumbered(
    splits: Mapping[str, Examples], own: TaskSpec, classes: Sequence[str]
) -> dict[str, Examples]:
    if own.name not in ("classification", "multilabel") or own.classes == tuple(classes):
        return dict(splits)
    places = torch.tensor([classes.index(name) if name in classes else -1 for name in own.classes])
    rare = shortened(", ".join(name for name in own.classes if name not in classes))
    renumbered = {}
    for split, examples in splits.items():
        inputs, labels = examples.inputs, examples.labels
        is_kept = isinstance(inputs, LazyDataset) and inputs.keeps_labels
        if is_kept and places.tolist() != list(range(len(places))):
            raise ShareableError("its Dataset must number the classes as the other sites' do")
        if own.has_classes:
            renumbered[split] = Examples(inputs, places[labels])[places[labels] >= 0]
        else:
            flags = labels.new_zeros(len(labels), len(classes))
            flags[:, places[places >= 0]] = labels[:, places >= 0]
            renumbered[split] = Examples(inputs, flags)
    before, after = (sum(map(len, each.values())) for each in (splits, renumbered))
    if before - after > _MOST_LEFT_OUT * before:
        raise InputError(
            f"{before - after} of {before} examples are of classes of which no site has "
            f"{FEWEST_ROWS}, and which therefore stay unnamed: {rare}; merge or remove them"
        )
    if rare:
        log.warning("no site has %d examples of these, so they are left out: %s", FEWEST_ROWS, rare)
    return renumbered


def agreed_plan(outlines: Sequence[Tree], config: Config) -> tuple[Tree, dict[int, str]]:
    """Return what most sites have, and why each other does not fit. The first site breaks a tie."""
    problems: list[list[str]] = [[] for _ in outlines]
    for what in outlines[0]["form"]:
        usual = _commonest([json.dumps(each["form"][what]) for each in outlines])
        for own, outline in zip(problems, outlines, strict=True):
            if (found := json.dumps(outline["form"][what])) != usual:
                advice = f" ({_ADVICE[what]})" if what in _ADVICE else ""
                own.append(f"its {what} is {found}, and the other sites' {usual}{advice}")
    plan: Tree = {}
    if "task" in outlines[0]:
        plan = {"rows": [each["rows"] for each in outlines], "task": _merged_task(outlines)}
        plan["columns"] = _agreed_columns([each["columns"] for each in outlines], problems)
        for name in config.data.ignore:
            if all(name in each.get("lacks", ()) for each in outlines):
                raise InputError(f"data.ignore: no site has a column {name}")
        if config.task.name == "auto" and not any(problems):
            _compare_classes([TaskSpec.from_dict(each["task"]) for each in outlines], problems)
    misfits = {site: "; ".join(own) for site, own in enumerate(problems) if own}
    task = plan and TaskSpec.from_dict(plan["task"])
    if task and not misfits and task.has_classes and task.outputs < 2:
        raise InputError(
            f"a classifier needs two classes, each with {FEWEST_ROWS} examples at some site, but "
            f"has {list(task.classes)}"
        )
    return plan, misfits


def _commonest(values: Sequence[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]


def _compare_classes(tasks: Sequence[TaskSpec], problems: list[list[str]]) -> None:
    """Add to the `problems` of each site that has its own names for the others' classes."""
    classes = [task.classes if task.has_classes else () for task in tasks]
    spellings: dict[str, list[str]] = {}
    for name in chain(*classes):
        spellings.setdefault(spelling_key(name), []).append(name)
    are_numbers = {k: all(map(_NUMBER.fullmatch, own)) for k, own in enumerate(classes) if own}
    advice = "(if they are different classes, give task.name=classification)"
    for site, own in enumerate(classes):
        others = {*chain(*classes[:site], *classes[site + 1 :])}
        usual = (_commonest(spellings[spelling_key(name)]) for name in own)
        if pairs := [f"{a} for {b}" for a, b in zip(own, usual, strict=True) if a != b]:
            problems[site].append(f"its classes have {shortened(', '.join(pairs))} {advice}")
        elif own and others and others.isdisjoint(own):
            ours, theirs = (shortened(", ".join(sorted(each))) for each in (own, others))
            difference = f"its classes are {ours}, and the other sites' {theirs}"
            if are_numbers[site] != _commonest(list(are_numbers.values())):
                problems[site].append(f"{difference} {advice}")
            else:
                log.warning("site %d shares no class: %s", site, difference)


def _merged_task(outlines: Sequence[Tree]) -> Tree:
    tasks = [TaskSpec.from_dict(each["task"]) for each in outlines]
    task, names = tasks[0], set(chain(*(each.classes for each in tasks)))
    # A site that has them all may have declared their order.
    classes = next((each.classes for each in tasks if {*each.classes} == names), None)
    if task.name == "regression":
        classes = task.classes  # the targets, however another site spells them
    elif classes is None:
        are_numbers = all(map(_NUMBER.fullmatch, names))
        classes = tuple(natsorted(names, alg=ns.REAL) if are_numbers else sorted(names))
    return replace(
        task,
        classes=classes,
        label_shape=(len(classes),) if task.name == "multilabel" else task.label_shape,
        vocabulary=max(each.vocabulary for each in tasks),
        fills_alpha=any(each.fills_alpha for each in tasks),
    ).to_dict()


def _agreed_columns(
    tables: Sequence[Mapping[str, str]], problems: list[list[str]]
) -> dict[str, str]:
    """Return each input's kind, and add to the `problems` of each site that differs."""
    spellings = {normalised(name): name for name in reversed([*chain(*tables)])}
    agreed = {}
    for name in dict.fromkeys(spellings[normalised(name)] for name in chain(*tables)):
        kinds = [table.get(match_name(name, table) or name) for table in tables]
        filled = [kind for kind in kinds if kind not in (None, "empty")]
        if "id" in kinds:
            log.warning("the column %s is left out as an id; data.categorical takes it in", name)
        if "id" in kinds or not filled:
            continue
        if not _commonest([kind is not None for kind in kinds]):
            log.warning("the column %s is left out, since most sites lack it", name)
            continue
        agreed[name] = usual = _commonest(filled)
        for own, kind in zip(problems, kinds, strict=True):
            if kind is None:
                own.append(f"it has no column {name}")
            elif kind not in (usual, "empty"):
                own.append(f"its column {name} holds {kind}, and the other sites' {usual}")
    return agreed


def agreed_task(plan: Tree, statistics: Sequence[Tree], config: Config) -> Tree | None:
    """Return the job's `TaskSpec`, or None for a published set, which says it all by itself."""
    if not plan:
        return None
    task, first = TaskSpec.from_dict(plan["task"]), statistics[0]
    if plan["columns"]:
        found = (
            _encoding(name, kind, [each["columns"].get(name) for each in statistics])
            for name, kind in plan["columns"].items()
        )
        if not (encodings := tuple(filter(None, found))):
            raise InputError("the sites' tables have no column to learn from")
        task = replace(task, shape=(sum(map(columns.width_of, encodings)),), columns=encodings)
    if "pixels" in first:
        mean, std = pixel_statistics(np.array([s["pixels"] for s in statistics], object).sum(0))
        task = replace(task, mean=mean, std=std)
    if "targets" in first:
        by_target = zip(*(each["targets"] for each in statistics), strict=True)
        mean, std = zip(*map(_pooled_scale, by_target), strict=True)
        task = replace(task, target_mean=mean, target_std=std)
    if config.model.name == "huggingface" and config.model.keep_labels and not task.vocabulary:
        centre, spread = (torch.tensor(x).double() for x in (task.target_mean, task.target_std))
        like = torch.stack([centre - spread, centre + spread])  # two targets of the same scale
        task = open_pretrained(config.model).continued_task(task, like)
    return task.to_dict()


def _encoding(name: str, kind: str, reports: Sequence[Any]) -> columns.Encoding | None:
    if kind == "text":
        return {"name": name, "words": columns.HASHED_WORDS}
    if kind == "categories":
        if counts := sum(map(Counter, reports), Counter[str]()):
            for site, own in enumerate(reports):
                if own and len(own) < len(counts) and all(counts[k] == own[k] for k in own):
                    message = "site %d shares no category of the column %s: it has %s"
                    log.warning(message, site, name, shortened(", ".join(own)))
            return {"name": name, "categories": sorted(counts, key=lambda k: (-counts[k], k))}
    elif any(moments[0] for moments, _ in reports):
        mean, std = _pooled_scale([moments for moments, _ in reports])
        return {"name": name, "mean": mean, "std": std, "has_gaps": any(g for _, g in reports)}
    log.warning("the column %s is left out: its values are too rare at every site", name)
    return None


def _pooled_scale(moments: Sequence[Sequence[float]]) -> tuple[float, float]:
    counts, means, variances = np.array(moments, np.float64).T
    mean = np.average(means, weights=counts)
    return rounded_scale(mean, np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5)
