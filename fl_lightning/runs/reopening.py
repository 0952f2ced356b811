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
_CIRCUMSTANCES = ("format", "engine.", "data.root", "train.round_timeout", "train.min_replies")


def deciding_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that make a run what it is, by their dotted names.

    A user's file may have moved. Its fingerprint tells whether it has also changed.
    """
    return {
        key: ":" + short_name(value) if key.endswith(".name") and is_reference(value) else value
        for key, value in (_ADDED | flatten(document)).items()
        if not key.startswith(_CIRCUMSTANCES)
    }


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
    now = deciding_settings(config.to_dict())
    for key, before in deciding_settings(stored).items():
        if now.get(key) == before:
            continue
        if may_extend and key == "train.rounds" and now[key] > before:
            continue
        also = (
            ", train.round_timeout, train.min_replies and a larger train.rounds"
            if may_extend
            else ""
        )
        given, had = flatten(config.to_dict()).get(key), flatten(stored).get(key, before)
        raise InputError(
            f"{key} = {json.dumps(given)}: the run has {json.dumps(had)}, and only "
            f"engine.*, data.root{also} can be given"
        )
