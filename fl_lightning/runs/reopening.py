"""What may differ when a run's folder is opened again. No torch here."""

import json
from collections.abc import Mapping
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.config import Config
from fl_lightning.settings.imports import is_reference, short_name
from fl_lightning.settings.reader import flatten, read_config

_ADDED = {"train.precision": "float32"}
"""Settings that the first runs do not have on record, and what they were then."""


def reopen_config(folder: RunFolder, overrides: Mapping[str, Any], *, may_extend: bool) -> Config:
    """Read a run's config with overrides, refusing any change that would make it another run."""
    # summary.json has the settings that were trained with, even if config.toml was edited since.
    config = read_config(folder.config_path, overrides)
    own = {key: value for key, value in overrides.items() if key.endswith(".name")}
    stored = folder.read_summary().get("config") or read_config(folder.config_path, own).to_dict()
    require_same_settings(stored, config, may_extend=may_extend)

    before, after = stored["train"]["rounds"], config.train.rounds
    if after != before and config.train.schedule != "constant":
        raise InputError(f"train.rounds = {after}: train.schedule is laid out for {before} rounds")
    if (key := config.method.tied_to_rounds(before, after)) and key not in overrides:
        raise InputError(
            f"train.rounds = {after}: {key} is laid out for {before} rounds; give it too, with its "
            "present value, to go on all the same"
        )
    return config


def require_same_settings(stored: Mapping[str, Any], config: Config, *, may_extend: bool) -> None:
    now = flatten(config.to_dict())
    for key, before in (_ADDED | flatten(stored)).items():
        if now.get(key) == before or key.startswith("engine."):
            continue
        if key in {"format", "data.root", "train.round_timeout", "train.min_replies"}:
            continue
        if key.endswith(".name") and _is_same_object(before, now.get(key)):
            continue
        if may_extend and key == "train.rounds" and now[key] > before:
            continue
        also = (
            ", train.round_timeout, train.min_replies and a larger train.rounds"
            if may_extend
            else ""
        )
        raise InputError(
            f"{key} = {json.dumps(now.get(key))}: the run has {json.dumps(before)}, and only "
            f"engine.*, data.root{also} can be given"
        )


def _is_same_object(before: Any, now: Any) -> bool:
    """A user's file may have moved. Its fingerprint tells whether it has also changed."""
    return is_reference(before) and is_reference(now) and short_name(before) == short_name(now)
