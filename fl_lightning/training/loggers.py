"""Passing each round's metrics on to Lightning loggers."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_lightning.errors import InputError
from fl_lightning.runs.observer import Row
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import flatten

TENSORBOARD = "tensorboard"


class Loggers:
    """Each is a Lightning logger, or `TENSORBOARD` for one that writes into the run's folder."""

    def __init__(self, loggers: Any = ()) -> None:
        self._loggers = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
        self._logged = 0
        for logger in self._loggers:
            if logger == TENSORBOARD and not any(map(importlib.util.find_spec, _WRITERS)):
                raise InputError("TensorBoard is not installed: pip install tensorboard")
            if logger != TENSORBOARD and not hasattr(logger, "log_metrics"):
                raise InputError(f'loggers: {logger!r} is no Lightning logger, nor "tensorboard"')

    def begin(self, config: Config, folder: Path, rounds_done: int) -> None:
        self._logged = rounds_done
        self._loggers = [_tensorboard(folder) if it == TENSORBOARD else it for it in self._loggers]
        for logger in self._loggers:
            logger.log_hyperparams(flatten(config.to_dict()))

    def log(self, rows: Sequence[Row]) -> None:
        """A round that is repeated after a lost worker is not logged again."""
        for round_, row in enumerate(rows[self._logged :], self._logged + 1):
            metrics = {key: v for key, v in row.items() if key != "round" and v is not None}
            for logger in self._loggers:
                logger.log_metrics(metrics, round_)
                logger.save()
            self._logged = round_

    def end(self, status: str) -> None:
        for logger in self._loggers:
            if logger != TENSORBOARD:
                logger.finalize("success" if status == "finished" else status)


_WRITERS = ("tensorboard", "tensorboardX")


def _tensorboard(folder: Path) -> Any:
    from lightning.fabric.loggers import TensorBoardLogger

    return TensorBoardLogger(folder, name=TENSORBOARD, version="", default_hp_metric=False)
