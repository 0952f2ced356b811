"""The functions that `fl_lightning` exports. Input is checked before anything heavy is imported."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.runs.folder import Result, RunFolder
from fl_lightning.runs.observer import Observer
from fl_lightning.settings.reader import DEFAULT_CONFIG, read_config


def run(
    config: str | os.PathLike[str] = DEFAULT_CONFIG,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Train one job and return its result.

    Args:
        config: A TOML file, or the name of a shipped config.
        overrides: Settings by their dotted names, such as ``{"train.rounds": 20}``.
        out: The run folder to create. By default, a new one under ``runs/``.

    Raises:
        InputError: A setting, the data or the folder cannot be used.
        RunError: Training started and failed.
    """
    resolved = read_config(config, overrides)
    folder = RunFolder.vacant(out, Path(config).stem, resolved)

    from fl_lightning.runs.runner import start

    return start(resolved, folder, Observer())
