"""A table's file as a DataFrame, with no row lost and no text changed. Raises ValueError."""

import codecs
import csv
import gzip
import io
import json
import logging
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError

from fl_lightning.data.columns import PADDED_CODE, as_numbers, decimal_marks
from fl_lightning.machine import require_memory
from fl_lightning.settings.fields import match_name, shortened

log = logging.getLogger(__name__)

SUFFIXES = {
    "csv": "csv|tsv",
    "jsonl": "jsonl|ndjson|json",
    "parquet": "parquet",
    "xlsx": "xlsx|xlsm|xls|ods",
    "text": "txt",
}
_SHARD = r"-\d+-of-\d+[^.]*"
_SAMPLE_LINES = 2000
_TITLE_LINES = 20
_MEMORY_PER_BYTE = 10
"""The text, the parser's cells, the columns and the encoded inputs, over the file's size."""
_TOTAL = re.compile(r"(grand |sub)?totals?|sum(me)?|gesamt|average|mean", re.IGNORECASE)

Lines = list[list[str]]


def split_files(root: Path, form: str) -> dict[str, list[Path]]:
    """Group a folder's tables by name. `train-00000-of-00002.parquet` is a shard of `train`."""
    files: dict[str, list[Path]] = {}
    pattern = rf"(.+?)({_SHARD})?\.(?:{SUFFIXES[form]})(\.gz)?"
    for path in sorted(root.iterdir()):
        if match := re.fullmatch(pattern, path.name.lower()):
            files.setdefault(match[1], []).append(path)
    return files


def require_one_table(paths: Sequence[Path]) -> None:
    """Files of one name may be copies of a table or parts of it, unless they are its shards."""
    kinds = {re.sub(_SHARD, "-", path.name): path.name for path in paths}
    if len(kinds) > 1:
        first, *_, last = kinds.values()
        raise ValueError(f"it has both {first} and {last}; move one away, or join them")


def read_table(
    path: Path,
    form: str,
    wanted: Sequence[str],
    verbatim: Collection[str],
    encoding: str,
    spelled: Collection[str] = (),
) -> pd.DataFrame:
    """Read a file whose heading has one of the `wanted` columns. The `verbatim` ones stay text.

    In the `spelled` columns it matters which letter is meant, and not only which cells are alike.
    The index is each row's number in the file, and ``attrs`` has the decimal mark if it is known.
    """
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        if not (size := file.seek(0, io.SEEK_END)):
            raise ValueError("it is empty")
        require_memory(_MEMORY_PER_BYTE * size, f"the table in {path}", "use fewer rows")
        file.seek(0)
        content, is_assumed = file.read(), False
    if form not in ("xlsx", "parquet"):
        content, is_assumed = _as_utf8(content, encoding)
    frame = _parsed(content, path, form, wanted, verbatim)
    for name in frame if is_assumed else ():
        if match_name(name, spelled):
            _require_one_spelling(frame[name])
    return frame


def _parsed(
    content: bytes, path: Path, form: str, wanted: Sequence[str], verbatim: Collection[str]
) -> pd.DataFrame:
    match form:
        case "csv":
            return _without_totals(_csv(content, wanted, verbatim), path)
        case "xlsx":
            return _without_totals(_workbook(content, wanted), path)
        case "parquet":
            frame = pd.read_parquet(io.BytesIO(content))
            frame = frame.reset_index(drop=not all(frame.index.names))
        case "jsonl":
            frame = pd.DataFrame(_json_objects(content))
        case _:
            frame = pd.DataFrame({"text": [content.decode().replace("\r\n", "\n")]})
    return frame.set_axis(pd.RangeIndex(1, 1 + len(frame)))


def _as_utf8(content: bytes, encoding: str) -> tuple[bytes, bool]:
    """Unicode is never an accident. `encoding` is that of a file which is not.

    Also return whether Windows-1252 was assumed.
    """
    is_wide = content.startswith((codecs.BOM_LE, codecs.BOM_BE)) or b"\0" in content[:1000]
    other = "cp1252" if encoding == "auto" else encoding
    for name in ("utf-16",) if is_wide else ("utf-8-sig", other):
        with suppress(UnicodeError):
            text = content.decode(name)
            is_assumed = name == other != encoding
            if "\0" in text or (is_assumed and _is_another_script(content)):
                break
            if is_assumed:
                log.info("a file is read as Windows-1252; data.encoding changes that")
            return text.encode(), is_assumed
    raise ValueError(
        f"it is not text in UTF-8, UTF-16 or {other}; give data.encoding, such as cp932 or cp1251, "
        "save it as CSV, or give data.name=xlsx or parquet if it is that"
    )


def _require_one_spelling(column: pd.Series) -> None:
    """Nothing tells a Western file from a Central European or a Turkish one but its reader."""
    for word in re.findall(r"\S*[A-Za-z]\S*", " ".join(map(str, column.unique()))):
        for other in ("cp1250", "cp1254"):
            if (reading := word.encode("cp1252").decode(other, "replace")) != word:
                raise ValueError(
                    f"it is not Unicode, and {column.name} has {word!r:.40}, which may as well be "
                    f"{reading!r:.40}; give data.encoding=cp1252 for the first, or {other}"
                )


def _is_another_script(content: bytes) -> bool:
    """Western words have a few accents among ASCII letters. Other scripts' words have little else.

    Detectors of encodings are no help: on a table's few words they miss Windows-1252 too.
    """
    lines = islice((line for line in io.BytesIO(content) if not line.isascii()), _SAMPLE_LINES)
    words = {w for w in re.findall(rb"[A-Za-z\x80-\xff]+", b"".join(lines)) if not w.isascii()}
    dense = sum(
        2 * sum(byte > 127 for byte in word) > len(word)
        and bool(re.search(rb"([\x80-\xff])(?!\1)[\x80-\xff]", word))
        for word in words
    )
    return 3 * dense > len(words)


def _json_objects(content: bytes) -> list[dict[str, Any]]:
    """Read one object a line or, as Alpaca and its kin are published, one list of them."""
    is_list = content.lstrip().startswith(b"[")
    rows: list[Any] = []
    for number, line in enumerate([content] if is_list else content.splitlines()):
        try:
            if line.strip():
                rows += json.loads(line) if is_list else [json.loads(line)]
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number + error.lineno} is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {number + 1} is nested too deeply") from None
    if odd := [number for number, row in enumerate(rows, 1) if not isinstance(row, dict)]:
        raise ValueError(f"row {odd[0]} is not a JSON object")
    return rows


def _workbook(content: bytes, wanted: Sequence[str]) -> pd.DataFrame:
    cells: dict[str, Any] = {"dtype": object, "keep_default_na": False, "na_values": [""]}
    try:
        sheets = pd.read_excel(io.BytesIO(content), None, header=None, engine="calamine", **cells)
    except CalamineError as error:
        raise ValueError(f"it is not a readable workbook: {error}") from None
    tops = {
        name: sheet[:_TITLE_LINES].fillna("").map(str).to_numpy().tolist()
        for name, sheet in sheets.items()
    }
    found = _headings(tops, wanted)
    if len(found) > 1:
        raise ValueError(f"the sheets {', '.join(found)} each hold a table; save one by itself")
    ((name, above),) = found.items()
    frame = sheets[name][above + 1 :].infer_objects()
    return _labelled(frame, tops[name][above], above, mark="")


def _csv(content: bytes, wanted: Sequence[str], verbatim: Collection[str]) -> pd.DataFrame:
    csv.field_size_limit(2**31 - 1)
    top = [line.decode(errors="ignore") for line in content[:2_000_000].splitlines(keepends=True)]
    samples = {
        delimiter: list(
            islice(csv.reader(top, delimiter=delimiter, skipinitialspace=True), _SAMPLE_LINES)
        )
        for delimiter in ",;\t|"
    }
    found = _headings(samples, wanted)
    # The heading with the most cells, since a title may name a column too.
    delimiter = max(found, key=lambda each: (_filled(samples[each][found[each]]), -found[each]))
    above = found[delimiter]
    heading, *rows = samples[delimiter][above:]
    is_text = [bool(name.strip() and match_name(name, verbatim)) for name in heading]
    marks = decimal_marks(
        cell for row in rows for cell, skip in zip(row, is_text, strict=False) if not skip
    )
    padded = {place for row in rows for place, x in enumerate(row) if PADDED_CODE.fullmatch(x)}
    mark = marks.pop() if len(marks) == 1 else "." if delimiter == "," and not marks else ""
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "skipinitialspace": f"{delimiter} " in top[above] or not any(is_text),
    }
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            warnings.filterwarnings("ignore", "The 'float_precision'")  # pandas 2 needs it
            frame = pd.read_csv(
                io.BytesIO(content),
                **dialect,
                quoting=_quoting(content, above, len(heading), dialect),
                skiprows=above + 1,
                header=None,
                names=range(len(heading)),
                index_col=False,
                # Without a known mark, no cell may be taken for a number yet.
                dtype={i: str for i, text in enumerate(is_text) if text or i in padded or not mark},
                decimal=mark or ".",
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                low_memory=False,
                float_precision="round_trip",
            )
    except pd.errors.ParserWarning:
        raise ValueError(
            "its first row has more cells than the heading; name each column, also one of row "
            "names as R writes them"
        ) from None
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("C error: ")[2].strip()
        raise ValueError(f"a line has more cells than the heading: {cause}") from None
    return _labelled(frame, heading, above, mark)


def _quoting(content: bytes, above: int, width: int, dialect: dict[str, Any]) -> Any:
    """Tell quotes around cells from quotes in them, which pandas would let swallow whole rows."""
    if b'"' not in content:
        return csv.QUOTE_MINIMAL
    lines = [line.decode() for line in content.splitlines()[above:]]
    reader, rows, end = csv.reader(lines, strict=True, **dialect), 0, 0
    with suppress(csv.Error):
        for _ in reader:
            rows, end = rows + 1, reader.line_num
    delimiter, is_valid = dialect["delimiter"], end == len(lines)
    lines_are_rows = width > 1 and all(x.count(delimiter) == width - 1 for x in lines if x)
    if is_valid and (rows == len(lines) or not lines_are_rows):
        return csv.QUOTE_MINIMAL
    if lines_are_rows and delimiter == "\t" and '"' not in lines[0]:  # plain TSV has no quoting
        return csv.QUOTE_NONE
    line = next(n for n, x in enumerate(lines) if x.count('"') % 2) if is_valid else end
    raise ValueError(
        f"line {above + line + 1} has a stray quote; put its cell in quotes, and double those in it"
    )


def _filled(line: list[str]) -> int:
    return sum(map(bool, line))


def _headings(readings: dict[str, Lines], wanted: Sequence[str]) -> dict[str, int]:
    """Return the number of lines above the heading, for each delimiter or sheet that shows one."""
    found = {}
    for key, lines in readings.items():
        for above, line in enumerate(lines[:_TITLE_LINES]):
            # Below a line that is as full as itself, a line is a row with a cell such as y.
            is_row = any(_filled(title) >= max(3, _filled(line)) for title in lines[:above])
            if not is_row and any(cell.strip() and match_name(cell, wanted) for cell in line):
                found[key] = above
                if _filled(line) > 1:
                    break
    if not found:
        lines = [line for lines in readings.values() for line in lines[:_TITLE_LINES]]
        widest: list[str] = max(lines, key=len, default=[])
        raise ValueError(
            f"it has no column {shortened(' or '.join(wanted))}; set data.target to one of "
            f"{shortened(', '.join(widest), 200)}, or add a heading if that is none"
        )
    return found


def _labelled(frame: pd.DataFrame, heading: list[str], above: int, mark: str) -> pd.DataFrame:
    """Name the columns and number the rows. Leave out empty rows, and empty unnamed columns."""
    frame.index = pd.RangeIndex(above + 2, above + 2 + len(frame))
    frame.columns = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(heading)]
    is_kept = frame.notna().any().to_numpy() | [bool(name.strip()) for name in heading]
    frame = frame.loc[:, is_kept].dropna(how="all")
    if len(rows := _further_headings(frame)):
        raise ValueError(f"row {rows[0]} is a second heading; delete it")
    frame.attrs = {"decimal": mark}
    return frame


def _further_headings(frame: pd.DataFrame) -> Sequence[int]:
    """Find copies of the heading, as in joined files, or the second line of a survey's heading.

    The words of such a line occur nowhere else, even in columns whose other values all recur.
    """
    filled = [column for _, column in frame.items() if column[:1].notna().any()]
    is_alone = (isinstance(c.iloc[0], str) and (c == c.iloc[0]).sum() == 1 for c in filled)
    if all(is_alone) and sum(c[1:].duplicated(keep=False).all() for c in filled if len(c) > 9) > 1:
        return frame.index[:1]
    ends = frame.iloc[:, [0, -1]]
    return frame.index[ends.eq(ends.columns).all(axis=1) & (frame.shape[1] > 1)]


def _without_totals(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Leave out the last rows if they are called totals or averages, and cannot be examples."""
    end = len(frame)
    while end > 1:
        first = frame.iloc[:, frame.iloc[end - 1].notna().argmax()]
        name = first.iloc[end - 1]
        if not _TOTAL.fullmatch(str(name).strip(" :")) or (first == name).sum() > 1:
            break
        end -= 1
    for row in frame.index[end:]:
        cells = zip(frame[:end].items(), frame.loc[row], strict=True)
        if not any(_sums_up(above, cell, frame.attrs["decimal"]) for (_, above), cell in cells):
            raise ValueError(
                f"row {row} is called a total or an average, but is not that of the rows above; "
                "delete it, or move it up if it is an example"
            )
        log.warning("%s: row %d sums up the rows above, and is left out", path, row)
    return frame[:end]


def _sums_up(column: pd.Series, cell: Any, mark: str) -> bool:
    """Return whether a cell below a column of numbers is their sum, their mean or such a word."""
    with suppress(ValueError):
        if (numbers := as_numbers(column, mark)) is not None:
            if (own := as_numbers(pd.Series([cell]), mark or ".")) is None:
                return bool(_TOTAL.match(str(cell)))
            figures = pd.Series(numbers).agg(["sum", "mean"])
            return bool(np.isclose(figures, own, rtol=0.005).any())
    return False
