"""Reading a CSV file that a spreadsheet may have saved, in any locale."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import charset_normalizer

DECIMAL_MARKS = (".", ",")


def read_table(path: Path, key: str) -> tuple[list[str], list[list[str]]]:
    """Return a table's headings and its lines, sorted by the whole numbers in the column `key`.

    Titles, blank lines and totals are left out, since they have no such number. Each line has a
    cell for each heading. Raises OSError or ValueError.
    """
    match = charset_normalizer.from_bytes(path.read_bytes()).best()
    if match is None:
        raise ValueError("it is not text")
    for delimiter in ",;\t":
        try:
            lines = list(csv.reader(io.StringIO(str(match), newline=""), delimiter=delimiter))
        except csv.Error as error:
            raise ValueError(error) from None
        lines = [[cell.strip() for cell in line] for line in lines]
        if headings := next((line for line in lines if key in line), None):
            column, width = headings.index(key), len(headings)
            padded = [(line + [""] * width)[:width] for line in lines]
            numbered = [line for line in padded if re.match(r"[0-9]", line[column])]
            return headings, sorted(numbered, key=lambda line: whole_number(line[column]))
    raise ValueError(f"it has no column {key}")


def parse_number(cell: str, decimal_mark: str) -> Decimal:
    """Read a cell such as 0,25 or 25% or 1.2E+11 or 10,212, and keep the digits that it shows."""
    separator = "," if decimal_mark == "." else "."
    text = re.sub(r"[\s'’]", "", cell)
    if re.match(rf"-?[1-9][0-9]{{0,2}}([{separator}][0-9]{{3}})+(?![0-9])", text):
        text = text.replace(separator, "")
    if separator not in text:
        with suppress(ArithmeticError):
            number = Decimal(text.removesuffix("%").replace(decimal_mark, "."))
            return number.scaleb(-2) if text.endswith("%") else number
    raise ValueError(f"{cell!r} is not a number")


def whole_number(cell: str) -> int:
    """Read a count. Where 1.000 could be one or a thousand, it is a thousand."""
    numbers = []
    for mark in DECIMAL_MARKS:
        with suppress(ValueError):
            numbers.append(float(parse_number(cell, mark)))
    if counts := [int(number) for number in numbers if number.is_integer()]:
        return max(counts)
    raise ValueError(f"{cell!r} is not a whole number")


def rounding_errors(column: Sequence[Decimal | None]) -> list[float]:
    """Return how far each cell may be from the value that it was rounded from.

    A column is rounded to some decimal places or to some significant digits. A cell may drop its
    trailing zeros, so the longest cell in the column shows how many were kept.
    """
    shown = [cell.as_tuple() for cell in column if cell is not None and cell.is_finite()]
    last_place = min((int(cell.exponent) for cell in shown), default=0)
    digits = max((len(cell.digits) for cell in shown), default=1)
    places = [max(last_place, c.adjusted() - digits + 1) if c else last_place for c in column]
    return [0.5 * 10.0**place for place in places]
