"""The names of a run folder's files, and the error for one that is damaged."""

import shlex
from pathlib import Path

from fl_lightning.errors import InputError

RUN_FORMAT = 1
BEST = "best.safetensors"
CHECKPOINTS = "checkpoint"
MEASURES = "measures.json"
METRICS = "metrics.csv"
MODEL = "model.safetensors"
RECORD = "record.json"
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
