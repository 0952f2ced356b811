"""Restoring the damaged files of a run folder, from its record or its checkpoints."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

from fl_lightning.errors import RunError
from fl_lightning.runs.checkpoint_files import CheckpointFile, newest_checkpoint
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import MEASURES, METRICS, RECORD, SUMMARY, DamagedError
from fl_lightning.runs.record import encode_metrics, encode_summary, write_record
from fl_lightning.settings.config import Config
from fl_lightning.training.integrity import (
    current_record,
    damaged_files,
    readable_summary,
    trusted_summary,
)

log = logging.getLogger(__name__)


def restore(folder: RunFolder, config: Config) -> bool:
    """Restore what is damaged in a locked folder, and return whether the run is then finished.

    Files that only more training can bring back are set aside, for that training to write anew.
    Raises DamagedError for a file that nothing can bring back, and leaves that file as it is.
    """
    try:
        damaged = _restore_from_record(folder, damaged_files(folder, config))
        if damaged and not _restore_from_checkpoint(folder, config, damaged):
            return False
    except OSError as error:
        raise RunError(f"could not restore the files in {folder.path}: {error}") from error
    summary = folder.read_summary()
    return summary.get("status") == "finished" and summary["rounds"] == config.train.rounds


def can_restore_something(folder: RunFolder, config: Config) -> bool:
    """Return whether any file is damaged that the record or a checkpoint can bring back."""
    damaged = set(damaged_files(folder, config))
    if damaged & {SUMMARY, METRICS} and current_record(folder):
        return True
    return bool(damaged and newest_checkpoint(folder.path))


def _restore_from_record(folder: RunFolder, damaged: Sequence[str]) -> Sequence[str]:
    """Return the files that are still damaged."""
    if not (damaged and (record := current_record(folder))):
        return damaged
    contents = {SUMMARY: encode_summary(record.summary), METRICS: encode_metrics(record.rows)}
    _replace(folder, {name: contents[name] for name in damaged if name in contents}, RECORD)
    return [name for name in damaged if name not in contents]


def _restore_from_checkpoint(folder: RunFolder, config: Config, damaged: Sequence[str]) -> bool:
    """Return False if the files were only set aside, because rounds must be trained first."""
    if not (checkpoint := newest_checkpoint(folder.path)):
        paths = ", ".join(str(folder.path / name) for name in damaged)
        raise DamagedError(f"cannot restore {paths}: missing or damaged, and no checkpoint is left")
    summary = trusted_summary(folder)
    is_stopped = summary.get("status", "finished") != "finished"
    if is_stopped or not checkpoint.is_final or checkpoint.rounds < summary.get("rounds", 0):
        for name in damaged:
            what = _set_aside(folder, name)
            log.warning("%s; writing it anew from %s on", what, checkpoint.path.name)
        _drop_measures(folder, damaged)
        return False
    if list(damaged) == [METRICS]:
        _replace(folder, {METRICS: encode_metrics(checkpoint.rows)}, checkpoint.path.name)
    else:
        _rebuild(folder, config, checkpoint, damaged)
    return True


def _rebuild(
    folder: RunFolder, config: Config, checkpoint: CheckpointFile, damaged: Sequence[str]
) -> None:
    """Load the data and the last round's checkpoint, and replace each file that differs."""
    from fl_lightning.runs.model_file import changed_models, encode_models
    from fl_lightning.tasks.spec import TaskSpec
    from fl_lightning.training.final_checkpoint import final_training
    from fl_lightning.training.summary import summarise

    training, summary = final_training(config, checkpoint), readable_summary(folder)
    if SUMMARY not in damaged:
        folder.require_same_model(training.model_fingerprint)
    task, models = training.task, training.strategy.models()
    model_files = dict(encode_models(config, task, models))
    contents = {name: model_files[name] for name in changed_models(folder, config, task, models)}
    if folder.read(METRICS) != (metrics := encode_metrics(checkpoint.rows)):
        contents[METRICS] = metrics
    if SUMMARY in damaged or TaskSpec.from_dict(summary["task"]) != task:
        # No checkpoint says what the run was trained on, so keep that wherever it can be read.
        keys = ("code_fingerprints", "versions", "hardware")
        kept = {key: summary[key] for key in keys if isinstance(summary.get(key), dict)}
        summary = summarise(training, "finished") | kept
        summary |= {"config": checkpoint.config, "checkpoint_seconds": 0.0}
        contents[SUMMARY] = encode_summary(summary)
    _replace(folder, contents, checkpoint.path.name)
    write_record(folder.path, summary, checkpoint.rows, model_files)


def _replace(folder: RunFolder, contents: Mapping[str, bytes], source: str) -> None:
    _drop_measures(folder, contents)
    for name, content in contents.items():
        what = _set_aside(folder, name)
        folder.write(name, content)
        log.warning("%s; restored it from %s", what, source)


def _set_aside(folder: RunFolder, name: str) -> str:
    """Give a file the suffix .damaged without overwriting another, and say what happened."""
    path = folder.path / name
    if not path.exists():
        return f"{path} was missing"
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    aside = next(p for n in names if not (p := folder.path / f"{n}.damaged").exists())
    path.rename(aside)
    return f"{path} was damaged or edited, and is kept as {aside.name}"


def _drop_measures(folder: RunFolder, replaced: Iterable[str]) -> None:
    """Delete measures.json if a model is replaced, since it may describe the damaged one."""
    if set(replaced) - {SUMMARY, METRICS} and (folder.path / MEASURES).exists():
        (folder.path / MEASURES).unlink()
        log.warning("deleted %s, which may describe a damaged model", folder.path / MEASURES)
