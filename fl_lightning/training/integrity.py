"""Finding the files of a run folder that are no longer what the run wrote."""

from contextlib import suppress
from typing import Any

import safetensors

from fl_lightning.errors import InputError
from fl_lightning.runs.checkpoint_files import CheckpointFile, newest_checkpoint
from fl_lightning.runs.deciding_settings import deciding_settings
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import METRICS, MODEL, SUMMARY, DamagedError
from fl_lightning.runs.record import Record, encode_metrics, planned_rounds, read_record
from fl_lightning.runs.stored_metrics import disagreement, read_rows
from fl_lightning.settings.config import Config
from fl_lightning.settings.tasks import Score

_STATUSES = ("running", "finished", "interrupted", "failed")
_TABLES = ("config", "task", "versions", "hardware")
_FIGURES = (
    *("best_round", "saving", "simulated_seconds", "wall_seconds"),
    *("uplink_bytes", "uplink_bits_per_parameter", "downlink_bytes", "downlink_bits_per_parameter"),
)


def readable_summary(folder: RunFolder) -> dict[str, Any]:
    """Return summary.json as it stands, or nothing if it is missing or is not JSON."""
    with suppress(DamagedError):
        return folder.read_summary()
    return {}


def current_record(folder: RunFolder) -> Record | None:
    return read_record(folder.path, readable_summary(folder))


def trusted_summary(folder: RunFolder) -> dict[str, Any]:
    """Return the summary or, if it is damaged, what the record or a checkpoint knows of it."""
    if record := current_record(folder):
        return record.summary
    if not is_summary_damaged(folder) and (summary := folder.read_summary()):
        return summary
    if checkpoint := newest_checkpoint(folder.path):
        return {"config": checkpoint.config, "data_fingerprint": checkpoint.data_fingerprint}
    return {}


def is_summary_damaged(folder: RunFolder) -> bool:
    summary = readable_summary(folder)
    if record := current_record(folder):
        return not record.has_summary(summary)
    if not summary:
        # A run that was killed as it began has neither file, and has lost nothing.
        return (folder.path / SUMMARY).exists() or (folder.path / MODEL).exists()
    if not _is_complete(summary):
        return True
    checkpoint = newest_checkpoint(folder.path)
    return checkpoint is not None and _contradicts(checkpoint, summary)


def _is_complete(summary: dict[str, Any]) -> bool:
    done, planned, status = summary.get("rounds"), planned_rounds(summary), summary.get("status")
    if not (isinstance(done, int) and planned and status in _STATUSES):
        return False
    if not all(isinstance(summary.get(key), dict) for key in _TABLES):
        return False
    if status != "finished":
        return done <= planned
    score = Score.of(summary).name
    return done == planned and all(key in summary for key in (score, f"best_{score}", *_FIGURES))


def _contradicts(checkpoint: CheckpointFile, summary: dict[str, Any]) -> bool:
    try:
        ours, theirs = (
            deciding_settings(config) | {"train.rounds": None}
            for config in (summary["config"], checkpoint.config)
        )
    except InputError:
        return True
    if ours != theirs or summary.get("data_fingerprint") != checkpoint.data_fingerprint:
        return True
    if summary["status"] != "finished" or checkpoint.rounds < summary["rounds"]:
        return False
    return (
        disagreement(checkpoint.rows, summary) is not None
        or summary["wall_seconds"] != checkpoint.rows[-1]["wall_seconds"]
    )


def damaged_files(folder: RunFolder, config: Config) -> list[str]:
    """Name the damaged files. This needs no data, and torch only for a run without a record."""
    damaged = [SUMMARY] if is_summary_damaged(folder) else []
    summary, metrics = trusted_summary(folder), folder.read(METRICS)
    if record := current_record(folder):
        damaged += [METRICS] if metrics != encode_metrics(record.rows) else []
        return damaged + record.changed_models(folder.path)

    checkpoint = newest_checkpoint(folder.path)
    if summary.get("status") != "finished":
        # Later rounds may follow, and an extended run loses the test of its former last round.
        earlier = checkpoint.rows[:-1] if checkpoint else ()
        is_edited = metrics and earlier and not metrics.startswith(encode_metrics(earlier))
        return [*damaged, METRICS] if is_edited else damaged
    if checkpoint and checkpoint.rounds == summary["rounds"]:
        from fl_lightning.training.final_checkpoint import files_that_differ

        damaged += [METRICS] if metrics != encode_metrics(checkpoint.rows) else []
        return damaged + files_that_differ(folder, config, checkpoint)

    # There is nothing left to compare with, so only a file that cannot be read is found.
    damaged += [] if has_readable_metrics(folder) else [METRICS]
    models = sorted({MODEL, *(path.name for path in folder.path.glob("model_*.safetensors"))})
    return damaged + [name for name in models if not _is_safetensors(folder.read(name))]


def has_readable_metrics(folder: RunFolder) -> bool:
    """Return whether a finished run's rows can be had from any of its files."""
    with suppress(DamagedError):
        return bool(current_record(folder) or read_rows(folder.path, folder.read_summary()))
    return False


def _is_safetensors(content: bytes) -> bool:
    with suppress(safetensors.SafetensorError):
        safetensors.deserialize(content)
        return True
    return False
