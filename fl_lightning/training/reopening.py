"""What may differ when a run's folder is opened again. No torch here."""

import json
from collections.abc import Mapping
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.plugins.references import name_key
from fl_lightning.runs.checkpoint_files import newest_checkpoint
from fl_lightning.runs.folder import ENDS, RunFolder, deciding_settings
from fl_lightning.runs.migrate import former_values
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.files import read_toml
from fl_lightning.settings.pipeline import PARTS
from fl_lightning.settings.reader import read_config
from fl_lightning.training.restoration import trusted_summary


def reopen_config(folder: RunFolder, overrides: Mapping[str, Any], *, may_extend: bool) -> Config:
    """Read a run's config with overrides, refusing any change that would make it another run.

    With `may_extend`, train.rounds may be any number from the rounds already done upwards, and
    train.patience may grow.
    """
    # The summary has the settings that were trained with, even if config.toml was edited since.
    path, summary = folder.config_path, trusted_summary(folder)
    former = former_values(read_toml(path))
    config = read_config(path, overrides, defaults=former)
    own = {key: value for key, value in overrides.items() if key.endswith((".name", ".codec"))}
    stored = summary.get("config") or read_config(path, own, defaults=former).to_dict()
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
