"""The run folder. No torch here: a taken `--out` is refused before anything slow."""

import functools
import itertools
import json
import os
import shutil
import time
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from fl_lightning.errors import InputError
from fl_lightning.plugins.fingerprints import code_fingerprints
from fl_lightning.plugins.references import is_reference, name_key, short_name
from fl_lightning.runs import migrate
from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.layout import (
    BEST,
    CHECKPOINTS,
    MEASURES,
    METRICS,
    MODEL,
    PUBLIC_KEYS,
    RECORD,
    RUN_FORMAT,
    SUMMARY,
    DamagedError,
    as_csv,
    damage_error,
    replacing,
    resume_command,
)
from fl_lightning.runs.record import Record, encode_summary, file_sha256, read_record
from fl_lightning.runs.result import Result, Row
from fl_lightning.settings.config import Config
from fl_lightning.settings.earlier import comparable_settings
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.pipeline import PARTS

_MARK = "# The settings of the fl-lightning run in this folder.\n"
_CONTENTS = ("config.toml", METRICS, SUMMARY, RECORD, MODEL, BEST, CHECKPOINTS)
_STATUSES = ("running", "finished", "interrupted", "failed")
_CIRCUMSTANCES = ("format", "engine.", "data.root", "train.round_timeout", "train.min_replies")
ENDS = ("train.rounds", "train.patience")
"""The settings that say only when a run ends."""


def deciding_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide a run's result, as opposed to where and how fast it trains.

    A user's file may have moved. Its fingerprint tells whether it has also changed.
    """
    return {
        key: ":" + short_name(value)
        if key.endswith((".name", ".codec")) and is_reference(value)
        else value
        for key, value in comparable_settings(config).items()
        if not key.startswith(_CIRCUMSTANCES)
    }


class _TakenError(InputError):
    pass


class RunFolder:
    def __init__(self, path: Path, *, is_new: bool = True, numbered: bool = False) -> None:
        """A `numbered` folder is one whose name is ours to vary if another run takes it first."""
        self.path, self.is_new, self._numbered = path, is_new, numbered

    @classmethod
    def vacant(cls, out: str | os.PathLike[str] | None, job: str, config: Config) -> Self:
        """Choose where a new run will go, without creating anything yet."""
        if out is None:
            name = "-".join(
                dict.fromkeys([job, short_name(config.method.name), time.strftime("%Y%m%d-%H%M%S")])
            )
            return cls(Path("runs", name), numbered=True)
        folder = cls(Path(os.path.expanduser(out)))  # noqa: PTH111
        folder._require_vacant()
        if not folder.nearest_existing().is_dir():
            raise InputError(f"--out {out}: {folder.nearest_existing()} is not a folder")
        return folder

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls(Path(os.path.expanduser(path)), is_new=False)  # noqa: PTH111
        try:
            is_marked = _MARK.strip().encode() in folder.config_path.read_bytes()
        except OSError as error:
            raise InputError(f"{path} is not a run folder: config.toml: {error.strerror}") from None
        # Resuming overwrites files, so a project folder with a config.toml must not pass.
        if not (is_marked or "data_fingerprint" in folder.read_summary()):
            raise InputError(f"{path} is not a run folder: no run wrote its config.toml")
        return folder

    @property
    def config_path(self) -> Path:
        return self.path / "config.toml"

    @property
    def scratch(self) -> Path:
        """Holds clients' state between rounds, while the run lasts."""
        return self.path.absolute() / "scratch"

    @property
    def is_served(self) -> bool:
        return (self.path / PUBLIC_KEYS).exists()

    @property
    def way_on(self) -> str:
        """What goes on with the run."""
        return "the same `fl-lightning serve`" if self.is_served else resume_command(self.path)

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json, or nothing if the run was stopped before it wrote one."""
        path = self.path / SUMMARY
        try:
            summary = dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        except (RecursionError, TypeError, ValueError) as error:
            raise damage_error(path, f"cannot read {path}: {error}") from None
        version = summary.get("format")
        if isinstance(version, int | float) and version > RUN_FORMAT:
            raise InputError(
                f"{path} has format {version}, but this fl-lightning reads format "
                f"{RUN_FORMAT}; upgrade it"
            )
        if version != RUN_FORMAT:
            raise damage_error(path, f"cannot read {path}: it has no format version")
        is_whole = summary.get("status") in _STATUSES and isinstance(summary.get("rounds"), int)
        if not (is_whole and isinstance(summary.get("config"), dict)):
            raise damage_error(path, f"cannot read {path}: it lacks its status, rounds or config")
        return migrate.current_summary(summary)

    def summary_if_readable(self) -> dict[str, Any]:
        with suppress(DamagedError):
            return self.read_summary()
        return {}

    def recorded_task(self) -> dict[str, Any] | None:
        """Return how the run read its data, if it has begun."""
        return None if self.is_new else self.summary_if_readable().get("task")

    def stored_config(self) -> dict[str, Any]:
        """Return the settings that were trained with, even if config.toml was edited since."""
        try:
            return self.read_summary().get("config") or tomllib.loads(
                self.config_path.read_text(encoding="utf-8-sig")
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.config_path}: {error}") from None

    def read_measures(self) -> dict[str, Any]:
        """Return what `evaluate` found, or nothing if it has not seen the present model."""
        with suppress(OSError, KeyError, TypeError, ValueError):
            stored = json.loads((self.path / MEASURES).read_bytes())
            if (stored["format"], stored["rounds"]) == (RUN_FORMAT, self.read_summary()["rounds"]):
                return dict(stored["measures"])
        return {}

    def write_measures(self, measures: Mapping[str, Any]) -> None:
        stored = {"format": RUN_FORMAT, "rounds": self.read_summary()["rounds"]}
        self.write(MEASURES, json.dumps(stored | {"measures": measures}, indent=2).encode())

    def require_same_data(self, fingerprint: str) -> None:
        if self.read_summary().get("data_fingerprint", fingerprint) != fingerprint:
            raise InputError(f"the data under data.root has changed since the run in {self.path}")

    def require_same_model(self, fingerprint: str) -> None:
        if self.read_summary().get("model_fingerprint", fingerprint) != fingerprint:
            raise InputError(
                f"the model's shapes or frozen values have changed since the run in {self.path}"
            )

    def nearest_existing(self) -> Path:
        return next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system lifts the lock however this one ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise _TakenError(f"{self.path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def created(self, config: Config) -> Iterator[None]:
        """Claim and lock the folder. If the job then proves unusable, give it up again."""
        first = self.path
        for number in itertools.count(2):
            existed = self.path.exists()
            try:
                claim = self._claim(config)
                break
            except _TakenError:
                if not self._numbered:
                    raise
                self.path = first.with_name(f"{first.name}-{number}")
        try:
            with claim:
                yield
        except InputError:
            self.config_path.unlink()
            (self.path / ".lock").unlink(missing_ok=True)
            if not existed:
                self.path.rmdir()
            raise

    def _claim(self, config: Config) -> ExitStack:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self.locked())
                self._require_vacant()
                self.write_config(config)
            except OSError as error:
                raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
            return stack.pop_all()

    def _require_vacant(self) -> None:
        if any(os.path.lexists(self.path / name) for name in _CONTENTS):
            raise _TakenError(
                f"{self.path} already holds a run; choose another folder, or resume that one"
            )

    def record(self) -> Record | None:
        """Return what the files held when the run finished, or None if it has not.

        Raises a DamagedError if there is no record.json and the other files contradict each other.
        """
        summary, record = self.summary_if_readable(), read_record(self.path)
        if record and not migrate.is_outgrown(record, self.path, summary):
            return record
        if summary.get("status") != "finished":
            return None
        return migrate.make_record(self.path, summary, newest_checkpoint(self.path))

    def checked_record(self) -> Record:
        """Return a finished run's record, or raise an InputError if its summary says otherwise."""
        summary, record, path = self.read_summary(), self.record(), self.path / SUMMARY
        if record is None:
            status = summary.get("status", "running")
            raise InputError(f"the run in {self.path} has no final model: its status is {status}")
        if not record.has_summary(summary):
            raise damage_error(path, f"{path} has changed since the run finished")
        return record

    def result(self) -> Result:
        record = self.checked_record()
        return Result(self.path, record.summary, record.rows)

    def checked_model(self, name: str = MODEL) -> Path:
        """Return a finished run's model file, or raise an InputError if it is not the run's."""
        record, path = self.checked_record(), self.path / name
        if name == BEST and name not in record.models:
            raise InputError(
                f"the run in {self.path} kept no best model; a run keeps one if its data has a "
                "validation split, or with data.validation"
            )
        if not record.has_model(path):
            raise damage_error(
                path, f"{path} is damaged, or is not the model that this run trained"
            )
        return path

    def read(self, name: str) -> bytes:
        """Return a file's content, which is empty if the file is missing."""
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise InputError(f"cannot read {self.path / name}: {error.strerror}") from None

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(content)

    def write_config(self, config: Config) -> None:
        self.write("config.toml", (_MARK + config.to_toml()).encode())

    def restart(self, config: Config) -> None:
        """Begin again with other settings, in a folder whose run has done no round."""
        for name in (SUMMARY, METRICS):
            (self.path / name).unlink(missing_ok=True)
        self.write_config(config)

    def clear_scratch(self) -> None:
        for spill_folder in self.scratch.glob("fl-*"):
            shutil.rmtree(spill_folder, ignore_errors=True)
        with suppress(OSError):
            self.scratch.rmdir()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, encode_summary(summary))

    def write_metrics(self, columns: Sequence[str], rows: Iterable[Row]) -> None:
        self.write(METRICS, as_csv([columns, *(row.values() for row in rows)]))

    def append_metrics(self, row: Row) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(as_csv([row.values()]))


def first_weights(config: Config) -> Path:
    """Return the file that model.weights names. One that a run has recorded must be intact."""
    path = Path(config.model.weights)
    try:
        if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name too long)
            raise InputError("there is no such file or folder")
        if path.is_dir():
            return RunFolder.existing(path).checked_model()
        if (record := read_record(path.parent)) and path.name in record.models:
            return RunFolder(path.parent).checked_model(path.name)
    except InputError as error:
        raise InputError(f"model.weights = {path}: {error}") from None
    return path


def fingerprints(config: Config) -> dict[str, str]:
    """Return a hash of the user's code and of the first weights, by the setting that names each."""
    hashes = code_fingerprints(config.own_names, config.objects)
    if config.model.weights:
        path = Path(config.model.weights)
        path = path / MODEL if os.path.isdir(path) else path  # noqa: PTH112
        with suppress(OSError):  # `first_weights` tells of it
            hashes["model.weights"] = _cached_sha256(path, path.stat().st_ctime_ns)
    return hashes


@functools.lru_cache
def _cached_sha256(path: Path, _changed_at: int) -> str:
    """A sweep's runs mostly start from the same file."""
    return file_sha256(path)


def require_same_settings(stored: Mapping[str, Any], config: Config, *, may_extend: bool) -> None:
    now, then = deciding_settings(config.to_dict()), deciding_settings(stored)
    # A user's method may have gained a setting. A whole new table makes it another run.
    tables = {key: None for key in map(name_key, PARTS) if key in now}
    for key, before in (tables | then).items():
        if now.get(key) == before or (may_extend and key in ENDS):
            continue
        also = (
            ", train.round_timeout, train.min_replies, train.patience and train.rounds"
            if may_extend
            else ""
        )
        given, had = flatten(config.to_dict()).get(key), flatten(stored).get(key, before)
        raise InputError(
            f"{key} = {json.dumps(given)}: the run has {json.dumps(had)}, and only "
            f"engine.*, data.root{also} can be given"
        )
