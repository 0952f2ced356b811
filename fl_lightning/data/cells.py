"""What a table's cells mean: numbers in any locale, dates, gaps, or else text."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

GAPS = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "?")
"""How a missing label or category is written."""
_NUMBER_GAPS = r"|n/?a|nan|null|none|\?|-+|–|—|\.|#[a-z/0]+[!?]?"
_UNITS = r"[\s'’$€£¥₹]"
_MOSTLY = 0.9
_DATE = r"\d{1,4}[./-]\d{1,2}[./-]\d{1,4}([ T].*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_DATE = rf"(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d\d(?:\d\d)?"


def _pattern(mark: str) -> str:
    point, separator = (r"\.", ",") if mark == "." else (",", r"\.")
    whole = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|\d+"
    return rf"[+-]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?%?"


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that some cell can only be read with."""
    patterns = {mark: re.compile(_pattern(mark)) for mark in ".,"}
    bare = (re.sub(_UNITS, "", cell).replace("−", "-").strip("()") for cell in set(cells))
    readings = ([mark for mark in patterns if patterns[mark].fullmatch(cell)] for cell in bare)
    return {marks[0] for marks in readings if len(marks) == 1}


def as_labels(column: pd.Series) -> pd.Series:
    """Return categories as text without outer spaces, and gaps as NaN."""
    codes, values = pd.factorize(column)
    wholes = (int(x) if isinstance(x, float) and x.is_integer() else x for x in values)
    names = [unicodedata.normalize("NFC", str(value).strip()) for value in wholes]
    texts = np.array([*(None if name in GAPS else name for name in names), None], object)
    return pd.Series(texts[codes], column.index, object, column.name)


def as_numbers(column: pd.Series, mark: str) -> np.ndarray | None:
    """Return a column as float64 with NaN for its gaps, or None if it holds categories.

    A date is its days since 1970. `mark` is the table's decimal mark, or empty if it is unknown.
    Raises ValueError for a column that is mostly numbers or dates, but cannot be read for sure.
    """
    if pd.api.types.is_datetime64_any_dtype(column):
        return _days(column)
    if pd.api.types.is_bool_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, values = pd.factorize(column)
        texts = pd.Series([str(value).strip() for value in values], dtype=object)
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        counts[texts.str.fullmatch(_NUMBER_GAPS, case=False).to_numpy(bool)] = 0
        if (parsed := _parsed(column, texts.where(counts > 0, ""), counts, mark)) is None:
            return None
        numbers = np.append(parsed, np.nan)[codes]
    if np.isinf(numbers).any():
        raise ValueError(f"{column.name} is infinite in row {column.index[np.isinf(numbers)][0]}")
    return numbers


def _parsed(
    column: pd.Series, texts: pd.Series, counts: np.ndarray, mark: str
) -> np.ndarray | None:
    """Read a column's distinct `texts`, each of which occurs `counts` times."""

    def is_mostly(fits: np.ndarray, kind: str) -> bool:
        if not counts.any() or counts[fits].sum() < _MOSTLY * counts.sum():
            return False
        if len(odd := texts[~fits & (counts > 0)]):
            row = column.index[column.astype(str).str.strip() == odd.iloc[0]][0]
            raise ValueError(f"{column.name} holds {kind}, but row {row} has {odd.iloc[0]!r:.40}")
        return True

    if is_mostly(texts.str.fullmatch(_DATE).to_numpy(bool), "dates"):
        return _dates(str(column.name), texts)
    if is_mostly(texts.str.fullmatch(_NAMED_DATE, case=False).to_numpy(bool), "dates"):
        return _days(pd.to_datetime(texts, format="mixed", dayfirst=True))
    bare = texts.str.normalize("NFKC").str.replace(_UNITS, "", regex=True).str.replace("−", "-")
    bare = bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    fits = {each: bare.str.fullmatch(_pattern(each)).to_numpy(bool) for each in ".,"}
    if not is_mostly(fits["."] | fits[","], "numbers"):
        return None
    marks = [each for each in fits if fits[each][counts > 0].all()]
    unsure = bare[bare.str.contains("[.,]")]
    if not marks or (len(marks) > 1 and not mark and len(unsure)):
        raise ValueError(
            f"{column.name} has {unsure.iloc[0]}, and the table does not show which is its decimal "
            "mark; save it with commas between the cells and without thousands separators"
        )
    mark = mark if mark in marks else marks[0]
    plain = bare.str.replace("," if mark == "." else ".", "").str.replace(mark, ".")
    return np.array([float(text.replace("%", "e-2") or "nan") for text in plain])


def _dates(name: str, texts: pd.Series) -> np.ndarray:
    days = texts.str.replace(r"[ T].*", "", regex=True).str.replace("[./]", "-", regex=True)
    times = pd.to_datetime(
        texts.str.extract(r"[ T](.*)")[0], format="mixed", errors="coerce", utc=True
    )
    readings = []
    is_dotted = texts.str.match(r"\d+\.\d+\.").any()  # where dots are used, the day comes first
    for form in (
        "%Y-%m-%d",
        "%d-%m-%Y",
        "%d-%m-%y",
        *([] if is_dotted else ["%m-%d-%Y", "%m-%d-%y"]),
    ):
        dates = pd.to_datetime(days, format=form, errors="coerce")
        if dates[texts != ""].notna().all():
            readings.append(_days(dates))
    if not readings or not all(np.array_equal(readings[0], r, equal_nan=True) for r in readings):
        example = texts[texts != ""].iloc[0]
        raise ValueError(f"{name} has dates such as {example}, in no clear order; write 2024-12-31")
    return readings[0] + np.nan_to_num(_days(times) % 1).round(8)


def _days(dates: pd.Series) -> np.ndarray:
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")
    return (since / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)
