"""What a table's columns hold, and how they become one row of floats for each example.

A column's encoding is a small dict, which goes into summary.json and to Flower's nodes:

    {"name": "age", "mean": 41.2, "std": 9.7, "has_gaps": True}     one input, or two with gaps
    {"name": "ward", "categories": ["A", "B"]}                      one-hot
    {"name": "note", "words": 1024}                                 hashed words

A column that could be read in two ways raises ValueError, with the setting that settles it.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from fl_lightning.machine import require_memory
from fl_lightning.settings.data import USUAL_GAPS, Missing
from fl_lightning.tasks.detection import mean_and_deviation

FEW_VALUES = 20
"""Up to this many different numbers may well be codes for categories."""
HASHED_WORDS = 1024
PADDED_CODE = re.compile(r"0\d{3,}")
"""As in postcodes and article numbers. A month or an hour has fewer digits."""
AN_ID = "an id, so no input"
_NUMBER_GAPS = r"|n/?a|nan|null|none|\?|-+|–|—|\.|#[a-z/0]+[!?]?"
_CURRENCY = "[$€£¥₹]"
_DECORATION = rf"{_CURRENCY}|(?<!\d)\s|\s(?!\d)|[\s'’](?=\d{{3}}(?!\d))"
_DATE = r"\d{1,4}[./-]\d{1,2}[./-]\d{1,4}([ T].*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_DATE = rf"(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d\d(?:\d\d)?"
_OTHERWISE = "or name the column in data.categorical or data.ignore"

Values: TypeAlias = np.ndarray | pd.Categorical
"""A column as float64 with NaN for its gaps, as categories, or as an array of texts."""
Encoding = dict[str, Any]


def as_labels(column: pd.Series) -> pd.Categorical:
    """Return a column as categories of text without outer spaces. An empty cell is a gap."""
    codes, values = _distinct(column)
    wholes = (int(x) if isinstance(x, float) and x.is_integer() else x for x in values)
    return pd.Categorical([_spelled(str(x)) or None for x in wholes]).take(codes, allow_fill=True)


def _spelled(name: str) -> str:
    """Return one spelling for all that look alike."""
    return unicodedata.normalize("NFC", name.strip().replace("\xa0", " "))


def _distinct(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        raise ValueError(
            f"{column.name} holds lists or objects; name it in data.ignore, or in data.messages"
        ) from None
    return codes, values.tolist()


def without_missing(column: pd.Series, missing: Missing) -> pd.Series:
    """Empty the cells that `data.missing` names."""
    if missing == "auto":
        return column
    if len(numbers := pd.to_numeric(pd.Series(missing), errors="coerce").dropna()):
        column = column.mask(pd.to_numeric(column, errors="coerce").isin(numbers))
    return column if is_numeric_dtype(column) else column.mask(as_labels(column).isin(missing))


def label_gaps(column: pd.Series, mark: str, missing: Missing) -> np.ndarray:
    """Return which rows have no target, or no client. Among words, `NA` may be North America."""
    column = without_missing(column, missing)
    if is_numeric_dtype(column):
        return column.isna().to_numpy()
    labels = as_labels(column)
    is_word = labels.isin(USUAL_GAPS if missing == "auto" else ())
    if is_word.any() and as_numbers(column, mark) is None:
        raise _unclear_gaps(column, labels[is_word].unique().tolist())
    return labels.isna() | is_word


def _unclear_gaps(column: pd.Series, words: list[str]) -> ValueError:
    return ValueError(
        f"{column.name} has {' and '.join(words)}, which may be a value or a gap; give "
        f'data.missing="{words}" for a gap, or data.missing=[] for a value'
    )


def read_column(
    column: pd.Series, mark: str, missing: Missing, known: Encoding | None = None
) -> Values:
    """Return an input column as numbers or as categories, as a `known` encoding has it."""
    if known and "words" in known:
        return column.astype(object).fillna("").astype(str).to_numpy(object)
    column = without_missing(column, missing)
    is_categorical = known and "categories" in known
    if not is_categorical and (numbers := as_numbers(column, mark)) is not None:
        if not known and column.dtype.kind == "O":
            _require_no_codes(column)
        return numbers
    labels = as_labels(column)
    words = [word for word in USUAL_GAPS if missing == "auto" and word in labels.categories]
    # One way to write a gap gets inputs that no category has, so nothing is merged with it.
    if len(words) + labels.isna().any() > 1:
        raise _unclear_gaps(column, words)
    labels = labels.remove_categories(words)
    if is_categorical or not known:
        return labels
    if not labels.isna().all():
        raise ValueError(f"{column.name} holds numbers in one table and text in another")
    return np.full(len(labels), np.nan)


def _require_no_codes(column: pd.Series) -> None:
    texts = (value for value in _distinct(column)[1] if isinstance(value, str))
    if code := next(filter(PADDED_CODE.fullmatch, texts), None):
        raise ValueError(
            f"{column.name} has {code}, which may be a code or a number; write it without leading "
            f"zeros, {_OTHERWISE}"
        )


def _number_pattern(mark: str) -> str:
    point, separator = (r"\.", ",") if mark == "." else (",", r"\.")
    whole = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|\d+"
    return rf"[+-]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?%?"


def _bare(texts: pd.Series) -> pd.Series:
    """Strip currency signs and digit grouping, and turn an accountant's (5) into -5."""
    bare = texts.str.normalize("NFKC").str.replace(_DECORATION, "", regex=True)
    return bare.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that some cell can only be read with."""
    bare = _bare(pd.Series([cell for cell in set(cells) if "." in cell or "," in cell], dtype="O"))
    point, comma = (bare.str.fullmatch(_number_pattern(mark)).to_numpy(bool) for mark in ".,")
    return {mark for mark, only in ((".", point > comma), (",", comma > point)) if only.any()}


def as_numbers(column: pd.Series, mark: str) -> np.ndarray | None:
    """Return a column as float64 with NaN for its gaps, or None if it holds categories.

    A date is its days since 1970, and a duration its days. `mark` is the table's decimal mark, or
    empty if it is unknown.
    """
    if is_datetime64_any_dtype(column):
        return _days(column)
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)
    if is_bool_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    if is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    elif (parsed := _parsed(column, mark)) is None:
        return None
    else:
        numbers = parsed
    if np.isinf(numbers).any():
        raise ValueError(f"{column.name} is infinite in row {column.index[np.isinf(numbers)][0]}")
    return numbers


def _parsed(column: pd.Series, mark: str) -> np.ndarray | None:
    codes, values = _distinct(column)
    # A number among texts is written so that it cannot be taken for one with grouped digits.
    cells = [f"{x:.17e}".replace(".", mark or ".") if type(x) is float else str(x) for x in values]
    texts = pd.Series(cells, dtype=object).str.strip()
    counts = np.bincount(codes[codes >= 0], minlength=len(texts))
    counts[texts.str.fullmatch(_NUMBER_GAPS, case=False).to_numpy(bool)] = 0
    texts = texts.where(counts > 0, "")

    def holds(kind: str, fits: np.ndarray) -> bool:
        """A few numbers among words, as in 1, 2, 3+, are categories. Many are in doubt."""
        if not fits.any() or (fits.sum() <= FEW_VALUES and counts[fits].sum() < 0.9 * counts.sum()):
            return False
        if len(odd := np.flatnonzero(~fits & (counts > 0))):
            raise ValueError(
                f"{column.name} holds {kind}, but row {column.index[codes == odd[0]][0]} has "
                f"{texts[odd[0]]!r:.40}; correct it, list it in data.missing, {_OTHERWISE}"
            )
        return True

    if holds("dates", texts.str.fullmatch(_DATE).to_numpy(bool)):
        return np.append(_dates(str(column.name), texts), np.nan)[codes]
    if holds("dates", texts.str.fullmatch(_NAMED_DATE, case=False).to_numpy(bool)):
        return np.append(_days(pd.to_datetime(texts, format="mixed", dayfirst=True)), np.nan)[codes]
    bare = _bare(texts)
    fits = {each: bare.str.fullmatch(_number_pattern(each)).to_numpy(bool) for each in ".,"}
    if not holds("numbers", fits["."] | fits[","]):
        return None
    if len(signs := sorted(set(re.findall(_CURRENCY, "".join(texts))))) > 1:
        raise ValueError(f"{column.name} has both {signs[0]} and {signs[1]}; use one, {_OTHERWISE}")
    marks = [each for each in fits if fits[each][counts > 0].all()]
    unsure = bare[bare.str.contains("[.,]")]
    if not marks or (len(marks) > 1 and not mark and len(unsure)):
        raise ValueError(
            f"{column.name} has {unsure.iloc[0]}, and the table does not show which is its decimal "
            f"mark; save it with commas between cells and no thousands separators, {_OTHERWISE}"
        )
    mark = mark if mark in marks else marks[0]
    plain = bare.str.replace("," if mark == "." else ".", "").str.replace(mark, ".")
    return np.array([float(text.replace("%", "e-2") or "nan") for text in (*plain, "")])[codes]


def _dates(name: str, texts: pd.Series) -> np.ndarray:
    """Read dates in the one order that suits them all, and add each one's time in UTC."""
    days = texts.str.replace(r"[ T].*", "", regex=True).str.replace("[./]", "-", regex=True)
    clocks = "1970-01-01 " + texts.str.replace(r"^[^ T]*[ T]?", "", regex=True)
    times = pd.to_datetime(clocks, format="mixed", errors="coerce", utc=True)
    forms = ["%Y-%m-%d", "%d-%m-%Y", "%d-%m-%y"]
    if not texts.str.match(r"\d+\.\d+\.").any():  # where dots are used, the day comes first
        forms += ["%m-%d-%Y", "%m-%d-%y"]
    tried = (_days(pd.to_datetime(days, format=form, errors="coerce")) for form in forms)
    readings = [each for each in tried if not np.isnan(each[texts != ""]).any()]
    differ = any(not np.array_equal(readings[0], each, equal_nan=True) for each in readings)
    if not readings or differ or times.isna().any():
        example = texts[times.isna() if times.isna().any() else texts != ""].iloc[0]
        raise ValueError(
            f"{name} has dates such as {example}, in no clear order or time zone; write "
            f"2024-12-31 23:59+01:00, {_OTHERWISE}"
        )
    whole, fraction = np.divmod(_days(times), 1)
    return readings[0] + whole + fraction.round(8)


def _days(dates: pd.Series) -> np.ndarray:
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")
    return (since / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)


def fit_encoding(name: str, values: Values, *, keeps_rare: bool) -> Encoding | None:
    """Return the encoding of a column by its training rows, or None if those are empty."""
    if pd.isna(values).all():
        return None
    if not isinstance(values, pd.Categorical):
        known = values[~np.isnan(values)]
        mean, std = mean_and_deviation(known)
        return {"name": name, "mean": mean, "std": std, "has_gaps": len(known) < len(values)}
    codes, names = pd.factorize(values)
    counts = np.bincount(codes[codes >= 0])
    # The commonest first, so that another spelling gives the same inputs, and sites can agree.
    order, lone = np.argsort(-counts, kind="stable"), (counts == 1).sum()
    kept = names[order[counts[order] > (0 if keeps_rare else 1)]].tolist()
    if not keeps_rare and (not kept or lone > max(FEW_VALUES, counts.sum() / 2)):
        raise ValueError(
            f"most values of {name} occur only once, such as {names[counts.argmin()]!r:.40}; name "
            "it in data.ignore, in data.text if it is free text, or in data.categorical"
        )
    return {"name": name, "categories": kept}


def width_of(encoding: Encoding) -> int:
    if "mean" in encoding:
        return int(1 + encoding["has_gaps"])
    return int(encoding.get("words") or len(encoding["categories"]))


def encode_rows(
    columns: Mapping[str, Values], encodings: Sequence[Encoding], rows: np.ndarray
) -> np.ndarray:
    """A gap becomes the mean, or no category. So does a category that the encoding lacks."""
    width, start = sum(map(width_of, encodings)), 0
    what = f"{len(rows):,} rows of {width:,} inputs"
    advice = f"give data.train_size, or name {max(encodings, key=width_of)['name']} in data.ignore"
    require_memory(4 * len(rows) * width, what, advice)
    inputs = np.zeros((len(rows), width), np.float32)
    for encoding in encodings:
        values = columns[encoding["name"]][rows]
        own = inputs[:, start : (start := start + width_of(encoding))]
        if "words" in encoding:
            from sklearn.feature_extraction.text import HashingVectorizer

            words = HashingVectorizer(n_features=own.shape[1], alternate_sign=False, norm=None)
            own[words.transform(values).nonzero()] = 1
        elif isinstance(values, pd.Categorical):
            places = values.set_categories(
                [*dict.fromkeys(map(_spelled, encoding["categories"]))]
            ).codes
            own[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        else:
            own[:, 0] = np.nan_to_num((values - encoding["mean"]) / encoding["std"])
            own[:, 1:] = np.isnan(values)[:, None]
    return inputs
