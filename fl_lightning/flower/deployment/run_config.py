"""From Flower's run config, with its keys `config`, `set` and `out`, to a job. No torch here."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.config import Config
from fl_lightning.settings.reader import DEFAULT_CONFIG, parse_overrides, read_config

# A word runs on to the next key=, so that a list or a path may hold spaces.
_WORD = re.compile(r"""(?=\S)(?:"[^"]*+"|'[^']*+'|\S|\s++(?![\w.-]++=))+""")


def read_job(
    run_config: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    app: Path | None = None,
    *,
    is_new: bool = False,
) -> Config:
    words = _WORD.findall(str(run_config.get("set", "")).strip())
    settings = parse_overrides(words) | dict(overrides or {})
    config = read_config(_source(run_config, app), settings, is_new=is_new)
    if config.privacy.has_budget:
        raise InputError(
            "privacy.epsilon: a node of Flower's runtimes forgets what it has spent when it "
            "restarts; use `fl-lightning run`, or `serve` and `join`"
        )
    return config


def vacant_folder(run_config: Mapping[str, Any], config: Config) -> RunFolder:
    name = Path(str(run_config.get("config") or DEFAULT_CONFIG)).stem
    return RunFolder.vacant(str(run_config.get("out", "")) or None, name, config)


def _source(run_config: Mapping[str, Any], app: Path | None) -> str:
    """A file in the app's bundle comes first, since every node has the same one.

    Flower tells an app where its bundle is only by putting it on the import path.
    """
    name = str(run_config.get("config") or DEFAULT_CONFIG)
    bundles = (Path(entry) for entry in sys.path if Path(entry, "pyproject.toml").is_file())
    files = (folder / name for folder in ([app] if app else bundles))
    return str(next((file for file in files if os.path.isfile(file)), name))  # noqa: PTH113
