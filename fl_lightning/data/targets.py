"""A table's target columns as labels, and the task that they imply. Raises ValueError."""

import ast
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted, ns

from fl_lightning.data.columns import FEW_VALUES, as_labels, as_numbers, label_gaps
from fl_lightning.settings.data import Missing

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

Targets = tuple[str, np.ndarray, list[str]]
"""The task, each row's label, and the names of the model's outputs."""


def read_targets(table: pd.DataFrame, asked: str, mark: str, missing: Missing) -> Targets:
    """`table` has the target columns alone, and no gap but for a list of no labels."""
    names, first = list(table.columns), table.iloc[:, 0]
    if asked == "segmentation":
        raise ValueError("a table has no masks; give a Dataset for task.name = segmentation")
    if len(names) == 1 and asked == "multilabel":
        return _listed_labels(first, missing)
    if len(names) == 1 and asked != "regression":
        if asked == "classification" or (numbers := as_numbers(first, mark)) is None:
            return _classes(first, asked)
        if _are_classes(numbers, str(first.name)):
            return _classes(pd.Series(numbers, name=first.name), asked)
    values = np.stack([_numbers(table[name], mark) for name in names], axis=1)
    is_binary = bool(np.isin(values, (0, 1)).all())
    if asked == "regression" or (asked == "auto" and not is_binary):
        return "regression", values, names
    is_one_hot = is_binary and (values.sum(1) == 1).all()
    if asked == "classification" and is_one_hot:
        return asked, values.argmax(1), names
    if asked == "auto" and is_one_hot:
        raise ValueError("each row has one target set; give task.name=classification or multilabel")
    if not is_binary or asked == "classification":
        raise ValueError(f"the columns {', '.join(names)} do not suit task.name = {asked}")
    return "multilabel", values.astype(np.float32), names


def _are_classes(numbers: np.ndarray, name: str) -> bool:
    """Classes are numbered from 0 or 1 without a break. Quantities are fractions, or many."""
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if np.isnan(numbers).any() or (distinct // 1 != distinct).any():
        return False
    is_numbered = distinct[0] in (0, 1) and np.ptp(distinct) < len(distinct)
    is_few = len(distinct) <= FEW_VALUES
    if len(distinct) <= 2 or (is_numbered and is_few):
        return True
    if is_numbered or is_few:
        raise ValueError(
            f"{name} holds {len(distinct)} whole numbers from {distinct[0]:g} to {distinct[-1]:g}; "
            "give task.name=classification or regression"
        )
    return False


def _numbers(column: pd.Series, mark: str) -> np.ndarray:
    if (numbers := as_numbers(column, mark)) is None:
        numbers = (
            pd.Series(as_labels(column), dtype=object).str.lower().map(_TRUTHS).to_numpy(np.float64)
        )
    if np.isnan(numbers).any():
        row = np.isnan(numbers).argmax()
        raise ValueError(
            f"{column.name} must hold numbers, but row {column.index[row]} has "
            f"{column.iloc[row]!r:.40}; list that in data.missing, or give task.name=classification"
        )
    return numbers


def _classes(column: pd.Series, asked: str) -> Targets:
    labels = as_labels(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        classes = as_labels(column.cat.categories.to_series()).dropna().unique().tolist()
    elif all(re.fullmatch(r"-?[0-9.]+", name) for name in labels.categories):
        classes = natsorted(labels.categories, alg=ns.REAL)
    else:
        classes = sorted(labels.categories)
    if asked == "auto" and len(classes) > max(FEW_VALUES, len(labels) / 2):
        raise ValueError(
            f"nearly every row has a {column.name} of its own; give task.name=classification if "
            "those are classes, or language-model if they are responses"
        )
    spellings: dict[str, str] = {}
    for name in classes if asked == "auto" else ():
        if (other := spellings.setdefault(spelling_key(name), name)) != name:
            raise ValueError(
                f"{column.name} has both {other} and {name}; spell them alike or, if they are two "
                "classes, give task.name=classification"
            )
    return "classification", labels.set_categories(classes).codes.astype(np.int64), classes


def spelling_key(name: str) -> str:
    """Return what two spellings of one class have in common. Single letters differ by case."""
    return name if len(name) == 1 else name.casefold().rstrip(".")


def _listed_labels(column: pd.Series, missing: Missing) -> Targets:
    """Read lists, and cells such as ``drama|comedy`` or ``['drama', 'comedy']``."""

    def joined(cell: Any) -> Any:
        if isinstance(cell, str) and cell.startswith("["):
            with suppress(ValueError, SyntaxError):
                cell = ast.literal_eval(cell)
        if isinstance(cell, list | np.ndarray):
            return "|".join(map(str, cell))
        return re.sub(r"\s*[|,;]\s*", "|", cell) if isinstance(cell, str) else cell

    cells = column.map(joined)
    cells = cells.mask(label_gaps(cells, ".", missing))
    flags = pd.Series(as_labels(cells), dtype=object).fillna("").str.get_dummies("|")
    return "multilabel", flags.to_numpy(np.float32), list(flags.columns)
