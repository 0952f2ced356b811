"""A table's columns as one row of floats for each example.

How a column is encoded is a small dict, which goes into summary.json and to Flower's nodes:

    {"name": "age", "mean": 41.2, "std": 9.7, "has_gaps": True}     one input, or two with gaps
    {"name": "ward", "categories": ["A", "B"]}                      one-hot
    {"name": "note", "words": 1024}                                 hashed words
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fl_lightning.machine import require_memory

log = logging.getLogger(__name__)

MOST_CATEGORIES = 100
_WORDS = 1024
_ID = re.compile(r"(.*[ _])?(id|uuid)|index|unnamed: 0|.*(?-i:[a-z](Id|ID))", re.IGNORECASE)

Columns = Mapping[str, np.ndarray]
"""Each of float64 with NaN for a gap, or of strings with None for one."""
Encoding = dict[str, Any]


def fit_columns(columns: Columns, texts: Sequence[str], rows: np.ndarray) -> tuple[Encoding, ...]:
    """Return the encoding of each column that can be learnt from, by these training rows."""
    encodings, left_out = [], []
    for name, column in columns.items():
        if name in texts:
            encodings.append({"name": name, "words": _WORDS})
        elif encoding := _fitted(name, column[rows]):
            encodings.append({"name": name, **encoding})
        else:
            left_out.append(name)
    if left_out:
        log.warning("left out as an id, as free text or as empty: %s", ", ".join(left_out))
    if not encodings:
        raise ValueError("it has no column to learn from; name a column of free text as data.text")
    return tuple(encodings)


def _fitted(name: str, values: np.ndarray) -> Encoding | None:
    if values.dtype == object:
        # In the order of their first rows, so that another spelling gives the same inputs.
        codes, names = pd.factorize(values)
        counts = np.bincount(codes[codes >= 0], minlength=len(names))
        commonest = np.sort(np.argsort(-counts, kind="stable")[:MOST_CATEGORIES])
        kept = [str(names[index]) for index in commonest if counts[index] > 1]
        is_unique = counts[counts > 1].sum() < 0.1 * counts.sum()
        return None if is_unique or not kept else {"categories": kept}
    known = values[~np.isnan(values)]
    if not len(known) or (_ID.fullmatch(name) and len(np.unique(known)) == len(known)):
        return None
    mean, std = (float(f"{figure:.12g}") for figure in (known.mean(), known.std()))
    return {"mean": mean, "std": std or 1.0, "has_gaps": len(known) < len(values)}


def _width(encoding: Encoding) -> int:
    return int(
        encoding.get("words") or len(encoding.get("categories", ())) or 1 + encoding["has_gaps"]
    )


def width_of(encodings: Sequence[Encoding]) -> int:
    return sum(map(_width, encodings))


def encode_rows(columns: Columns, encodings: Sequence[Encoding], rows: np.ndarray) -> np.ndarray:
    """A gap becomes the mean, or no category. So does a category that training did not see."""
    width, start = width_of(encodings), 0
    what = f"{len(rows):,} rows of {width:,} inputs"
    require_memory(4 * len(rows) * width, what, "give data.train_size, or drop some columns")
    inputs = np.zeros((len(rows), width), np.float32)
    for encoding in encodings:
        if (name := encoding["name"]) not in columns:
            raise ValueError(f"it has no column {name}")
        values, own = columns[name][rows], inputs[:, start : (start := start + _width(encoding))]
        if (values.dtype == object) == ("mean" in encoding):
            raise ValueError(f"{name} holds numbers in one table and text in another")
        if "words" in encoding:
            from sklearn.feature_extraction.text import HashingVectorizer

            words = HashingVectorizer(
                n_features=own.shape[1], alternate_sign=False, binary=True, norm=None
            )
            own[words.transform([text or "" for text in values]).nonzero()] = 1
        elif "categories" in encoding:
            places = pd.Index(encoding["categories"], dtype=object).get_indexer(
                pd.Index(values, dtype=object)
            )
            own[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        else:
            own[:, 0] = np.nan_to_num((values - encoding["mean"]) / encoding["std"])
            own[:, 1:] = np.isnan(values)[:, None]
    return inputs
