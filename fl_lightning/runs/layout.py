"""The names of a run folder's files, how each is written, and the error for a damaged one."""

import csv
import io
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fl_lightning.errors import InputError

RUN_FORMAT = 1
BEST = "best.safetensors"
CHECKPOINTS = "checkpoint"
MEASURES = "measures.json"
METRICS = "metrics.csv"
MODEL = "model.safetensors"
RECORD = "record.json"
SITES = "sites"
"""The folder of what only the server of real sites has."""
PUBLIC_KEYS = f"{SITES}/keys.json"
AGREEMENT = f"{SITES}/agreement.json"
SUMMARY = "summary.json"


def checkpoint_paths(run: Path) -> list[Path]:
    """Return the run's checkpoint files, the newest first."""
    return sorted((run / CHECKPOINTS).glob("round-*.zip"), reverse=True)


def checkpoint_path(run: Path, rounds: int) -> Path:
    return run / CHECKPOINTS / f"round-{rounds:07}.zip"


def resume_command(run: Path) -> str:
    return f"fl-lightning resume {shlex.quote(str(run))}"


class DamagedError(InputError):
    """A file in a run folder is missing, or is no longer what the run wrote."""

    file = ""
    """Its name."""


def damage_error(path: Path, cause: str) -> DamagedError:
    """Return the error for a damaged file, with advice on how to get the file back."""
    run = path.parent
    advice = f"`{resume_command(run)}` restores it"
    is_in_record = path.name in (SUMMARY, METRICS) and (run / RECORD).exists()
    if not (is_in_record or checkpoint_paths(run)):
        advice += " from a checkpoint, but none is left"
    error = DamagedError(f"{cause}; {advice}")
    error.file = path.name
    return error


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
