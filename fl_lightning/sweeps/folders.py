"""A sweep's folder: the state of each run in it, and sweep.json, which lists them for reports."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.folder import RunFolder, deciding_settings
from fl_lightning.runs.layout import RECORD, DamagedError, replacing
from fl_lightning.sweeps.file import Sweep
from fl_lightning.sweeps.plan import Planned
from fl_lightning.training.reopening import trusted_summary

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


MANIFEST = "sweep.json"
MANIFEST_FORMAT = 1


@dataclass(frozen=True)
class Listed:
    labels: dict[str, str]
    config: dict[str, Any]
    code_fingerprints: dict[str, str]
    is_earlier: bool = False
    """Whether the sweep, as it was last started, no longer has this run."""


@dataclass(frozen=True)
class Manifest:
    name: str = ""
    report: Mapping[str, Any] = field(default_factory=dict)
    """The sweep's defaults for its report."""
    runs: Mapping[str, Listed] = field(default_factory=dict)
    """By folder name."""


def read_manifest(folder: Path) -> Manifest:
    """Return an empty one for a folder that no sweep has written to."""
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != MANIFEST_FORMAT:
            raise InputError(
                f"{path} has format {document['format']}, but this fl-lightning reads format "
                f"{MANIFEST_FORMAT}; upgrade it"
            )
        runs = {name: Listed(**run) for name, run in document["runs"].items()}
        return Manifest(document["name"], document["report"], runs)
    except (FileNotFoundError, NotADirectoryError):
        return Manifest()
    except InputError:
        raise
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read {path} ({error!r}); move it away, and the sweep writes it anew"
        ) from None


def write_manifest(folder: Path, sweep: Sweep, planned: Sequence[Planned]) -> list[str]:
    """List the planned runs. Earlier ones keep their labels; return the names of those."""
    runs = {run.name: Listed(run.labels, run.config.to_dict(), run.code) for run in planned}
    by_labels = {tuple(run.labels.items()): run for run in runs.values()}

    def as_now(run: Listed) -> Listed:
        """Hold another seed to its labels' present settings, so that it shows if outdated."""
        now = by_labels.get(tuple(run.labels.items()), run)
        return replace(now, config=now.config | {"seed": run.config.get("seed")}, is_earlier=True)

    earlier = {
        name: as_now(run)
        for name, run in read_manifest(folder).runs.items()
        if name not in runs and (folder / name).is_dir()
    }
    manifest = Manifest(sweep.name, sweep.report, runs | earlier)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A job array's shards all write the same content, and may do so at once.
        with replacing(folder / MANIFEST, writer=os.urandom(4).hex()) as file:
            document = {"format": MANIFEST_FORMAT, **asdict(manifest)}
            file.write(json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return list(earlier)
