"""A CSV file as spreadsheets save it, to a DataFrame. Raises ValueError or OSError."""

import csv
import io
import logging
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import charset_normalizer
import pandas as pd

from fl_lightning.data.cells import decimal_marks
from fl_lightning.machine import require_memory
from fl_lightning.settings.fields import match_name, shortened

log = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_SAMPLE_LINES = 2000
_TITLE_LINES = 20
_MEMORY_A_BYTE = 10
"""The text, the parser's cells, the columns and the encoded inputs, over the file's size."""
_TOTAL = re.compile(r"(grand |sub)?totals?|sum(me)?|gesamt|average", re.IGNORECASE)


def read_csv(path: Path, wanted: Sequence[str], verbatim: Collection[str]) -> pd.DataFrame:
    """The heading is the first line that has one of the `wanted` columns.

    The `verbatim` columns stay text, and so does any other that holds more than plain numbers.
    The index is each row's number in a spreadsheet, and ``attrs`` has the file's decimal mark.
    """
    require_memory(_MEMORY_A_BYTE * path.stat().st_size, f"the table in {path}", "use fewer rows")
    match = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1
    ).best()
    if match is None or "\0" in str(match):
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV")
    text = re.sub(r"\r+\n?", "\n", str(match))
    delimiter, above, lines = _layout(text[:2_000_000], wanted)
    names = [cell.strip() for cell in lines[0]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"it has two columns called {repeated[0]}")
    is_verbatim = [bool(name and match_name(name, verbatim)) for name in names]
    cells = (
        c for line in lines[1:] for c, skip in zip(line, is_verbatim, strict=False) if not skip
    )
    marks = decimal_marks(cells)
    mark = marks.pop() if len(marks) == 1 else "." if delimiter == "," and not marks else ""
    source = io.BytesIO(text.encode())
    del match, text
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                source,
                sep=delimiter,
                skiprows=above + 1,
                header=None,
                names=range(len(names)),
                index_col=False,
                # Without a known mark, no cell may be taken for a number yet.
                dtype={i: str for i, is_text in enumerate(is_verbatim) if is_text or not mark},
                decimal=mark or ".",
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                float_precision="round_trip",
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = str(error).rpartition("C error: ")[2].strip()
        raise ValueError(
            f"a line has a stray quote, or more cells than the heading: {cause}"
        ) from None
    frame.index = pd.RangeIndex(above + 2, above + 2 + len(frame))
    # A column without a heading is a row number that pandas or R wrote, or a note.
    frame = frame.set_axis(names, axis=1).loc[:, [bool(name) for name in names]].dropna(how="all")
    if len(frame) and _TOTAL.fullmatch(str(frame.iloc[-1].dropna().iloc[0]).strip(" :")):
        first = frame.iloc[-1].first_valid_index()
        if (frame[first] == frame[first].iloc[-1]).sum() == 1:
            log.warning("%s: row %d is a total, and is left out", path, frame.index[-1])
            frame = frame.iloc[:-1]
    frame.attrs = {"decimal": mark}
    return frame


def _layout(text: str, wanted: Sequence[str]) -> tuple[str, int, list[list[str]]]:
    """Return the delimiter, the number of lines above the heading, and the first lines from it."""
    found, seen = [], [""]
    for delimiter in ",;\t|":
        lines: list[list[str]] = []
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # a cell is longer than it allows, which pandas does not mind
            lines.extend(islice(reader, _SAMPLE_LINES))
        for above, line in enumerate(lines[:_TITLE_LINES]):
            seen = max(seen, line, key=len)
            if any(cell.strip() and match_name(cell, wanted) for cell in line):
                found.append((sum(map(bool, line)), -above, delimiter, lines[above:]))
                if found[-1][0] > 1:
                    break
    if not found:
        columns = shortened(", ".join(seen), 200)
        raise ValueError(
            f"it has no column {' or '.join(wanted)}; set data.target to one of {columns}"
        )
    # The longest line, since a title may name a column too.
    _, above, delimiter, lines = max(found, key=lambda each: each[:2])
    return delimiter, -above, lines
