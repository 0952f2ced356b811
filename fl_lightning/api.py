"""The functions that `fl_lightning` exports. Input is checked before anything heavy is imported."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.runs.folder import Result, RunFolder
from fl_lightning.runs.observer import Observer
from fl_lightning.runs.reopening import reopen_config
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

    from fl_lightning.runs.runner import train

    return train(resolved, folder, Observer())


def resume(folder: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Result:
    """Go on with a stopped run, to the result that it would have had. Raises as `run` does.

    Args:
        folder: The run's folder.
        overrides: Any of ``engine.*``, ``data.root``, ``train.round_timeout`` and a larger
            ``train.rounds``.
    """
    return resume_observed(folder, overrides or {}, Observer())


def resume_observed(
    path: str | os.PathLike[str], overrides: Mapping[str, Any], observer: Observer
) -> Result:
    folder = RunFolder.existing(path)
    with folder.locked():
        config, summary = reopen_config(folder, overrides, may_extend=True), folder.read_summary()
        if summary.get("status") == "finished" and summary["rounds"] == config.train.rounds:
            return folder.result()

        from fl_lightning.runs.runner import train

        return train(config, folder, observer)
