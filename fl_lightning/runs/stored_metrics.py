"""The rows of a finished run that has no record.json, checked against its summary.

People open metrics.csv in spreadsheets, so that file is believed only as far as it can be checked.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.layout import METRICS, SUMMARY, damage_error
from fl_lightning.runs.observer import Row
from fl_lightning.runs.spreadsheets import DECIMAL_MARKS, parse_number, read_table, rounding_errors
from fl_lightning.settings.tasks import Score

_COUNTS = ("uplink_bytes", "downlink_bytes")
_ALWAYS_FILLED = ("round", *_COUNTS, "simulated_seconds")

Columns = dict[str, list[Decimal | None]]
Tolerance = Callable[[str, int], float]
"""Given a column and the index of a row, returns how far that cell may be from the truth."""


class StoredRows(NamedTuple):
    rows: Sequence[Row]
    is_rounded: bool = False


def read_rows(run: Path, summary: Mapping[str, Any]) -> StoredRows:
    """Return the rows of the last checkpoint or else of metrics.csv, or raise a DamagedError.

    The checkpoint comes first, because a column of bytes that was sorted alone keeps its total.
    """
    checkpoint = newest_checkpoint(run)
    if checkpoint and checkpoint.rounds != summary.get("rounds"):
        checkpoint = None
    if checkpoint and not disagreement(checkpoint.rows, summary):
        return StoredRows([dict(row) for row in checkpoint.rows])
    try:
        return _from_csv(run / METRICS, summary)
    except (OSError, ValueError, ArithmeticError) as error:
        if checkpoint:
            cause = f"{run / SUMMARY} does not agree with the last checkpoint"
            raise damage_error(run / SUMMARY, cause) from None
        cause = f"cannot read {run / METRICS}: {getattr(error, 'strerror', error)}"
        raise damage_error(run / METRICS, cause) from None


def disagreement(
    rows: Sequence[Row], summary: Mapping[str, Any], tolerance: Tolerance = lambda *_: 0
) -> str | None:
    """Say how the rows contradict a finished run's summary, or return None if they do not."""
    if not rows or len(rows) != summary.get("rounds"):
        return f"it has {len(rows)} rounds, and the run {summary.get('rounds')}"
    for name in _ALWAYS_FILLED:
        if any(row.get(name) is None for row in rows):
            return f"its column {name} is missing or incomplete"
    if [row["round"] for row in rows] != list(range(1, len(rows) + 1)):
        return "it does not have each round once"
    if rows[-1].get(score := Score.of(summary).name) is None:
        return f"its last round has no {score}"
    if any(
        (a["simulated_seconds"] or 0) > (b["simulated_seconds"] or 0) for a, b in pairwise(rows)
    ):
        return "its simulated_seconds do not rise with the rounds"
    for key, (name, indices) in _sources(rows, summary).items():
        expected, found = summary.get(key), sum(rows[index][name] or 0 for index in indices)
        allowed = sum(tolerance(name, index) for index in indices) * (1 + 1e-9)
        if key in summary and not (
            isinstance(expected, int | float) and abs(found - expected) <= allowed
        ):
            return f"it gives {key} = {found}, and {SUMMARY} has {expected}"
    return None


def _sources(
    rows: Sequence[Row], summary: Mapping[str, Any]
) -> dict[str, tuple[str, Sequence[int]]]:
    """Return, for each figure of the summary, the column and the rows whose sum it is."""
    last, score = [len(rows) - 1], Score.of(summary).name
    sources: dict[str, tuple[str, Sequence[int]]] = {
        score: (score, last),
        "simulated_seconds": ("simulated_seconds", last),
        **{name: (name, range(len(rows))) for name in _COUNTS},
    }
    if "best_round" in summary:
        best = [index for index in range(len(rows)) if index + 1 == summary["best_round"]]
        sources[f"best_{score}"] = (score, best)
    return sources


def _from_csv(path: Path, summary: Mapping[str, Any]) -> StoredRows:
    headings, lines = read_table(path, "round")
    readings = [_columns(headings, lines, mark) for mark in DECIMAL_MARKS]
    # The file's own decimal mark is the one with which the most columns hold numbers.
    readings.sort(key=len, reverse=True)
    for columns in readings:
        if not disagreement(rows := _rows(columns), summary):
            return StoredRows(rows)
    causes = []
    for columns in readings:
        rows = _rows(columns)
        if not (cause := disagreement(rows, summary, _rounding_of(columns))):
            return StoredRows(_with_exact_figures(rows, summary), is_rounded=True)
        causes.append(cause)
    raise ValueError(causes[0])


def _columns(headings: Sequence[str], lines: Sequence[Sequence[str]], decimal_mark: str) -> Columns:
    """Return the columns of numbers. One that holds text, such as notes, is left out."""
    columns: Columns = {}
    for index, name in enumerate(headings):
        if name and name not in columns:
            cells = [line[index] for line in lines]
            with suppress(ValueError):
                columns[name] = [parse_number(c, decimal_mark) if c else None for c in cells]
    return columns


def _rows(columns: Columns) -> list[dict[str, float | None]]:
    def value(cell: Decimal | None) -> float | None:
        if cell is None:
            return None
        number = float(cell)
        has_no_point = math.isfinite(number) and int(cell.as_tuple().exponent) >= 0
        return int(cell) if has_no_point else number

    lines = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(value, line), strict=True)) for line in lines]


def _rounding_of(columns: Columns) -> Tolerance:
    errors = {name: rounding_errors(cells) for name, cells in columns.items()}
    # A count that is written out to its last digit has not been rounded.
    for name in set(_COUNTS) & set(errors):
        errors[name] = [error if error > 0.5 else 0 for error in errors[name]]
    return lambda name, index: errors[name][index]


def _with_exact_figures(
    rows: list[dict[str, float | None]], summary: Mapping[str, Any]
) -> Sequence[Row]:
    """Put the summary's exact figures in place of the rounded cells that they came from."""
    for key, (name, indices) in _sources(rows, summary).items():
        if key in summary and len(indices) == 1:
            rows[indices[0]][name] = summary[key]
    return rows
