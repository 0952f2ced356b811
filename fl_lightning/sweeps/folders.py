"""What a sweep's folder already holds of a run, and setting aside what no longer counts."""

import itertools
import os
from enum import StrEnum
from pathlib import Path

from fl_lightning.errors import InputError
from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.folder import RunFolder, deciding_settings
from fl_lightning.runs.layout import RECORD, DamagedError
from fl_lightning.sweeps.plan import Planned
from fl_lightning.training.restoration import trusted_summary

SUPERSEDED = ".superseded"


class State(StrEnum):
    NEW = "new"
    STOPPED = "stopped"
    FINISHED = "finished"
    CHANGED = "changed"
    """The folder holds a run of other settings, code or data, or one damaged beyond repair."""


def require_usable(out: Path) -> None:
    nearest = RunFolder(out).nearest_existing()
    if not nearest.is_dir():
        raise InputError(f"--out {out}: {nearest} is not a folder")
    if (out / "metrics.csv").exists():
        raise InputError(f"--out {out} holds a single run; a sweep needs a folder of its own")


def state_of(path: Path, run: Planned, data_fingerprint: str | None = None) -> State:
    if not os.path.lexists(path) or (path.is_dir() and not any(path.glob("[!.]*"))):
        return State.NEW
    try:
        folder = RunFolder.existing(path)
        summary = trusted_summary(folder)
        stored = summary.get("config") or folder.stored_config()
    except InputError:
        return State.CHANGED
    if (
        deciding_settings(stored) != deciding_settings(run.config.to_dict())
        or summary.get("code_fingerprints", {}) != run.code
        or (data_fingerprint and summary.get("data_fingerprint") not in (data_fingerprint, None))
    ):
        return State.CHANGED
    try:
        folder.checked_record()
    except DamagedError:
        is_recorded = (path / RECORD).exists() and summary
        return State.STOPPED if is_recorded or newest_checkpoint(path) else State.CHANGED
    except InputError:
        return State.STOPPED
    return State.FINISHED


def make_way(path: Path, run: Planned, data_fingerprint: str) -> Path:
    """Move the folder aside and return where it went. Bring back an earlier one that fits."""
    attic = path.parent / SUPERSEDED / path.name
    try:
        with RunFolder(path).locked():
            attic.mkdir(parents=True, exist_ok=True)
            aside = next(p for n in itertools.count(1) if not (p := attic / str(n)).exists())
            path.rename(aside)
        for earlier in sorted(attic.iterdir()):
            if state_of(earlier, run, data_fingerprint) in (State.FINISHED, State.STOPPED):
                earlier.rename(path)
                break
    except OSError as error:
        raise InputError(f"cannot move {path} aside: {error.strerror}") from None
    return aside
