"""Writing a file whole or not at all, and tables as CSV."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[IO[bytes]]:
    """Write a file so that, whatever happens, `path` has its old content or all of the new.

    Processes that may do so at the same time each need a `writer` name of their own.
    """
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Numbers never do."""

    def guarded(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        cell = " ".join(cell.splitlines())
        return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guarded, line) for line in lines)
    return text.getvalue().encode(errors="replace")
