"""The functions that `fl_lightning` exports. Input is checked before anything heavy is imported."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.result import Observer, Result
from fl_lightning.settings.reader import DEFAULT_CONFIG, read_new_config
from fl_lightning.training.progress import Loggers
from fl_lightning.training.reopening import reopen_config, restore


def run(
    config: str | os.PathLike[str] = DEFAULT_CONFIG,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    model: Any = None,
    data: Any = None,
    method: Any = None,
    loggers: Any = (),
) -> Result:
    """Train one job and return its result.

    Args:
        config: A TOML file, or the name of a shipped config.
        overrides: Settings by their dotted names, such as ``{"train.rounds": 20}``.
        out: The run folder to create. By default, a new one under ``runs/``.
        model: An ``nn.Module``, or a class or function that makes one. It is copied, not trained.
        data: ``(train, test)``, one ``Dataset``, a ``LightningDataModule``, or a function that
            returns one of these. ``train`` may be a list with a ``Dataset`` for each client.
        method: A ``Codec``, as a class or an instance, or a ``Method``.
        loggers: Lightning loggers for each round's metrics, or ``"tensorboard"``.

    Raises:
        InputError: A setting, the data or the folder cannot be used.
        RunError: Training started and failed.
    """
    overrides = _with_own(overrides, model=model, data=data, method=method)
    resolved = read_new_config(config, overrides)
    folder, listeners = RunFolder.vacant(out, Path(config).stem, resolved), Loggers(loggers)

    from fl_lightning.training.runner import train

    return train(resolved, folder, Observer(), loggers=listeners)


def resume(
    folder: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    method: Any = None,
    loggers: Any = (),
) -> Result:
    """Go on with a stopped run, to the result that it would have had. Raises as `run` does.

    A damaged model file, summary.json or metrics.csv is restored first, for a finished run too.

    Args:
        folder: The run's folder.
        overrides: Any of ``engine.*``, ``data.root``, ``train.round_timeout``,
            ``train.min_replies``, a higher ``train.patience``, and ``train.rounds`` from the rounds
            already done upwards.
        model: The object that `run` was given, if any; `data` and `method` likewise.
        loggers: As for `run`.
    """
    overrides = _with_own(overrides, model=model, data=data, method=method)
    return resume_observed(folder, overrides, Observer(), Loggers(loggers))


def _with_own(overrides: Mapping[str, Any] | None, **own: Any) -> dict[str, Any]:
    return {**(overrides or {}), **{f"{t}.name": it for t, it in own.items() if it is not None}}


def resume_observed(
    path: str | os.PathLike[str], overrides: Mapping[str, Any], observer: Observer, loggers: Loggers
) -> Result:
    folder = RunFolder.existing(path)
    with folder.locked():
        config = reopen_config(folder, overrides, may_extend=True)
        if restore(folder, config):
            return folder.result()
        if folder.is_served:
            raise InputError(f"the run in {path} has real sites, and needs {folder.way_on}")
        if folder.read_summary().get("resumable") is False:
            raise InputError(f"the run in {path} cannot go on: Flower's nodes held its clients")
        config.engine.require_installed()

        from fl_lightning.training.runner import train

        return train(config, folder, observer, loggers=loggers)
