"""record.json: what a run's files held when it finished, in a file that nobody has reason to edit.

It has the summary, the rows of metrics.csv, and the SHA-256 of those two files and of each model.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning.runs.files import as_csv, replacing
from fl_lightning.runs.layout import METRICS, RECORD, SUMMARY, checkpoint_path, checkpoint_paths
from fl_lightning.runs.observer import Row

RECORD_FORMAT = 1


def encode_summary(summary: Mapping[str, Any]) -> bytes:
    """Return the content of summary.json."""
    return json.dumps(summary, indent=2).encode() + b"\n"


def encode_metrics(rows: Sequence[Row]) -> bytes:
    """Return the content of metrics.csv, for at least one row."""
    return as_csv([rows[0].keys(), *(row.values() for row in rows)])


@dataclass(frozen=True)
class Record:
    summary: dict[str, Any]
    rows: Sequence[Row]
    sha256: Mapping[str, str]
    """The hash of each file, by its name."""

    def has_summary(self, summary: Mapping[str, Any]) -> bool:
        """Return whether this is the recorded summary, however its file was indented."""
        return _sha256(encode_summary(summary)) == self.sha256[SUMMARY]

    def changed_models(self, run: Path) -> list[str]:
        """Name the model files that are missing or have another hash."""
        models = [name for name in self.sha256 if name not in (SUMMARY, METRICS)]
        return [name for name in models if _file_sha256(run / name) != self.sha256[name]]


def write_record(
    run: Path, summary: Mapping[str, Any], rows: Sequence[Row], model_names: Iterable[str]
) -> None:
    # A user's method may report NumPy scalars, which JSON does not know.
    rows = json.loads(json.dumps(rows, default=lambda scalar: scalar.item()))
    record = {
        "format": RECORD_FORMAT,
        "rounds": len(rows),
        "sha256": {
            SUMMARY: _sha256(encode_summary(summary)),
            METRICS: _sha256(encode_metrics(rows)),
            **{name: _file_sha256(run / name) for name in model_names},
        },
        "summary": summary,
        "rows": rows,
    }
    with replacing(run / RECORD) as file:
        file.write(json.dumps(record).encode() + b"\n")


def read_record(run: Path, summary: Mapping[str, Any]) -> Record | None:
    """Return the record, unless there is none, it fails its own hashes, or it is out of date.

    Release 0.2.0 extends a run without touching its record. A `summary` of another length shows
    that, and so does a later checkpoint. Give an empty `summary` if the file cannot be read.
    """
    with suppress(OSError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        stored = json.loads((run / RECORD).read_bytes())
        record, rounds = (
            Record(stored["summary"], stored["rows"], stored["sha256"]),
            stored["rounds"],
        )
        is_sound = (
            stored["format"] == RECORD_FORMAT
            and record.has_summary(record.summary)
            and _sha256(encode_metrics(record.rows)) == record.sha256[METRICS]
        )
        is_current = planned_rounds(summary) in (rounds, None) and all(
            path <= checkpoint_path(run, rounds) for path in checkpoint_paths(run)
        )
        if is_sound and is_current:
            return record
    return None


def planned_rounds(summary: Mapping[str, Any]) -> int | None:
    """Return a summary's train.rounds, or None if damage has left it none."""
    with suppress(KeyError, TypeError):
        rounds = summary["config"]["train"]["rounds"]
        return rounds if isinstance(rounds, int) else None
    return None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_sha256(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
