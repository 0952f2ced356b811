"""record.json: what a run's files held when it finished, in a file that nobody has reason to edit.

It has the summary, the rows of metrics.csv, and the SHA-256 of those two files and of each model.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning.runs.layout import METRICS, RECORD, SUMMARY, as_csv, replacing
from fl_lightning.runs.result import Row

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
    models: Mapping[str, str | None]
    """The hash of each model file, by its name. None where it is not known."""

    def has_summary(self, summary: Mapping[str, Any]) -> bool:
        """Return whether this is the recorded summary, however its file was indented."""
        return encode_summary(summary) == encode_summary(self.summary)

    def has_model(self, path: Path) -> bool:
        """Return whether a model file is there, with the recorded hash if one is known."""
        known = self.models.get(path.name)
        return path.is_file() and (known is None or known == file_sha256(path))

    def to_dict(self) -> dict[str, Any]:
        # A user's method may report NumPy scalars, which JSON does not know.
        rows = json.loads(json.dumps(self.rows, default=lambda scalar: scalar.item()))
        tables = {SUMMARY: encode_summary(self.summary), METRICS: encode_metrics(rows)}
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in tables.items()}
        return {
            "format": RECORD_FORMAT,
            "rounds": len(rows),
            "sha256": hashes | dict(self.models),
            "summary": self.summary,
            "rows": rows,
        }

    def write(self, run: Path) -> None:
        # Two reports may migrate the same folder at once.
        with replacing(run / RECORD, writer=os.urandom(4).hex()) as file:
            file.write(json.dumps(self.to_dict()).encode() + b"\n")


def write_record(
    run: Path, summary: dict[str, Any], rows: Sequence[Row], model_names: Iterable[str]
) -> None:
    """Record a run whose model files have just been written."""
    Record(summary, rows, {name: file_sha256(run / name) for name in model_names}).write(run)


def read_record(run: Path) -> Record | None:
    """Return the record, unless there is none or it fails its own hashes."""
    with suppress(OSError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        stored = json.loads((run / RECORD).read_bytes())
        models = {k: v for k, v in stored["sha256"].items() if k not in (SUMMARY, METRICS)}
        record = Record(stored["summary"], stored["rows"], models)
        if stored["format"] == RECORD_FORMAT and stored["sha256"] == record.to_dict()["sha256"]:
            return record
    return None


def file_sha256(path: Path) -> str:
    """Return a file's hash, or an empty string if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
