"""Opening a run's folder again: which settings may differ, and restoring damaged files.

Torch is imported only to rebuild a model or a summary from a checkpoint.
"""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import safetensors

from fl_lightning.errors import InputError, RunError
from fl_lightning.runs.checkpoint_files import CheckpointFile, newest_checkpoint
from fl_lightning.runs.folder import ENDS, RunFolder, deciding_settings, require_same_settings
from fl_lightning.runs.layout import MEASURES, METRICS, MODEL, RECORD, SUMMARY, DamagedError
from fl_lightning.runs.record import Record, encode_metrics, encode_summary, write_record
from fl_lightning.settings.config import Config
from fl_lightning.settings.earlier import former_values
from fl_lightning.settings.files import read_toml
from fl_lightning.settings.reader import read_config

log = logging.getLogger(__name__)


def reopen_config(folder: RunFolder, overrides: Mapping[str, Any], *, may_extend: bool) -> Config:
    """Read a run's config with overrides, refusing any change that would make it another run.

    With `may_extend`, train.rounds may be any number from the rounds already done upwards, and
    train.patience may grow.
    """
    # The summary has the settings that were trained with, even if config.toml was edited since.
    path, summary = folder.config_path, trusted_summary(folder)
    former = former_values(read_toml(path))
    config = read_config(path, overrides, former=former)
    own = {key: value for key, value in overrides.items() if key.endswith((".name", ".codec"))}
    stored = summary.get("config") or read_config(path, own, former=former).to_dict()
    require_same_settings(stored, config, may_extend=may_extend)

    patience = deciding_settings(stored)["train.patience"]
    if config.train.patience and not 0 < patience <= config.train.patience:
        raise InputError(
            f"train.patience = {config.train.patience}: the run has {patience}, and might have "
            "ended before now; it can only be raised, or turned off with 0"
        )
    before, after = stored["train"]["rounds"], config.train.rounds
    if after != before and config.train.schedule != "constant":
        raise InputError(f"train.rounds = {after}: train.schedule is laid out for {before} rounds")
    if after != before and config.privacy.has_budget:
        raise InputError(
            f"train.rounds = {after}: the noise is laid out to spend privacy.epsilon = "
            f"{config.privacy.epsilon:g} in {before} rounds"
        )
    if after < before:
        # A run that was killed has a checkpoint that is newer than its summary.
        checkpoint = newest_checkpoint(folder.path)
        done = max(summary.get("rounds", 0), checkpoint.rounds if checkpoint else 0)
        if after < done:
            raise InputError(
                f"train.rounds = {after}: the run has done {done} rounds; give at least {done}"
            )
    if (key := config.method.tied_to_rounds(before, after)) and key not in overrides:
        raise InputError(
            f"train.rounds = {after}: {key} is laid out for {before} rounds; give it too, with its "
            "present value, to go on all the same"
        )
    return config


def trusted_summary(folder: RunFolder) -> dict[str, Any]:
    """Return the summary or, if it is damaged, what the record or a checkpoint knows of it."""
    if record := _record(folder):
        return record.summary
    if SUMMARY not in damaged_files(folder) and (summary := folder.read_summary()):
        return summary
    if checkpoint := newest_checkpoint(folder.path):
        return {"config": checkpoint.config, "data_fingerprint": checkpoint.data_fingerprint}
    return {}


def _record(folder: RunFolder) -> Record | None:
    with suppress(DamagedError):
        return folder.record()
    return None


def damaged_files(folder: RunFolder) -> list[str]:
    """Name the files that are not what the run wrote. This needs neither its data nor torch."""
    try:
        record = folder.record()
    except DamagedError as error:
        return [error.file]
    summary, metrics = folder.summary_if_readable(), folder.read(METRICS)
    if record:
        is_intact = {name: record.has_model(folder.path / name) for name in record.models}
        is_intact[SUMMARY] = record.has_summary(summary)
        is_intact[METRICS] = metrics == encode_metrics(record.rows)
    else:
        checkpoint = newest_checkpoint(folder.path)
        # Later rounds may follow, and an extended run loses the test of its former last round.
        settled = checkpoint.rows[:-1] if checkpoint else ()
        is_intact = {
            SUMMARY: _is_of_stopped_run(folder, summary, checkpoint),
            METRICS: not (metrics and settled) or metrics.startswith(encode_metrics(settled)),
        }
    return [name for name in is_intact if not is_intact[name]]


def _is_of_stopped_run(
    folder: RunFolder, summary: Mapping[str, Any], checkpoint: CheckpointFile | None
) -> bool:
    if not summary:  # a run that was killed as it began has neither file, and has lost nothing
        return not any((folder.path / name).exists() for name in (SUMMARY, MODEL))
    if not summary.keys() >= {"versions", "hardware", "data_fingerprint"}:
        return False
    if not checkpoint:
        return True
    ours, theirs = (
        deciding_settings(config) | dict.fromkeys(ENDS)
        for config in (summary["config"], checkpoint.config)
    )
    return ours == theirs and summary["data_fingerprint"] == checkpoint.data_fingerprint


def can_restore_something(folder: RunFolder) -> bool:
    """Return whether any file is damaged that the record or a checkpoint can bring back."""
    damaged = set(damaged_files(folder))
    if damaged & {SUMMARY, METRICS} and _record(folder):
        return True
    return bool(damaged and newest_checkpoint(folder.path))


def restore(folder: RunFolder, config: Config) -> bool:
    """Restore what is damaged in a locked folder, and return whether the run is then finished.

    Files that only more training can bring back are set aside, for that training to write anew.
    Raises DamagedError for a file that nothing can bring back, and leaves that file as it is.
    """
    try:
        damaged, record = damaged_files(folder), _record(folder)
        if record:
            tables = {SUMMARY: encode_summary(record.summary), METRICS: encode_metrics(record.rows)}
            _replace(folder, {name: tables[name] for name in damaged if name in tables}, RECORD)
            damaged = [name for name in damaged if name not in tables]
        if damaged:
            if not _restore_from_checkpoint(folder, config, damaged):
                return False
        elif record and None in record.models.values():
            _check_models(folder, config, len(record.rows))
    except OSError as error:
        raise RunError(f"could not restore the files in {folder.path}: {error}") from error
    summary = folder.read_summary()
    if summary.get("status") != "finished":
        return False
    then, now = deciding_settings(summary["config"]), deciding_settings(config.to_dict())
    return all(then[key] == now[key] for key in ENDS)


def _check_models(folder: RunFolder, config: Config, rounds: int) -> None:
    """Compare models whose hashes are not known with the last checkpoint, if the data is here."""
    if (checkpoint := newest_checkpoint(folder.path)) and checkpoint.rounds == rounds:
        with suppress(InputError):
            _rebuild(folder, config, checkpoint, damaged=())


def _restore_from_checkpoint(folder: RunFolder, config: Config, damaged: Sequence[str]) -> bool:
    """Return False if the files were only set aside, because rounds must be trained first."""
    if not (checkpoint := newest_checkpoint(folder.path)):
        paths = ", ".join(str(folder.path / name) for name in damaged)
        raise DamagedError(f"cannot restore {paths}: missing or damaged, and no checkpoint is left")
    summary = trusted_summary(folder)
    last = summary.get("rounds", checkpoint.config["train"]["rounds"])
    if summary.get("status", "finished") == "finished" and checkpoint.rounds == last:
        _rebuild(folder, config, checkpoint, damaged)
        return True
    for name in damaged:
        what = _set_aside(folder, name)
        log.warning("%s; writing it anew from %s on", what, checkpoint.path.name)
    _drop_measures(folder, damaged)
    return False


def _rebuild(
    folder: RunFolder, config: Config, checkpoint: CheckpointFile, damaged: Sequence[str]
) -> None:
    """Load the data and the last round's checkpoint, and replace each file that differs."""
    from fl_lightning.runs.model_file import encode_models
    from fl_lightning.training.evaluation import final_training
    from fl_lightning.training.summary import summarise

    training, summary = final_training(folder, config, checkpoint), folder.summary_if_readable()
    if SUMMARY not in damaged:
        folder.require_same_model(training.model_fingerprint)
    models = training.model_files()
    contents = {
        name: content
        for name, content in encode_models(config, training.task, models)
        if name in damaged or not _holds(folder.read(name), content)
    }
    if folder.read(METRICS) != (metrics := encode_metrics(checkpoint.rows)):
        contents[METRICS] = metrics
    if SUMMARY in damaged:
        # No checkpoint says what the run was trained on, so keep that wherever it can be read.
        keys = ("code_fingerprints", "versions", "hardware")
        kept = {key: summary[key] for key in keys if isinstance(summary.get(key), dict)}
        summary = summarise(training, "finished") | kept
        summary |= {"config": checkpoint.config, "checkpoint_seconds": 0.0}
        contents[SUMMARY] = encode_summary(summary)
    _replace(folder, contents, checkpoint.path.name)
    write_record(folder.path, summary, checkpoint.rows, models)


def _holds(file: bytes, model: bytes) -> bool:
    """Return whether a safetensors file has all of another's tensors."""
    with suppress(safetensors.SafetensorError):
        tensors = dict(safetensors.deserialize(file))
        return all(tensors.get(name) == tensor for name, tensor in safetensors.deserialize(model))
    return False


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
