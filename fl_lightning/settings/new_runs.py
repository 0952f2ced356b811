"""What a user is told about the settings of a new run or sweep, and not again on resuming."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fl_lightning.machine import has_ray
from fl_lightning.settings.config import Config
from fl_lightning.settings.no_effect import ON_OUR_ENGINES, warn_of_no_effect
from fl_lightning.settings.reader import read_config

log = logging.getLogger(__name__)


def read_new_config(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Config:
    """Read and review the config of a run that is about to start on one of our engines."""
    config = read_config(source, overrides, is_new=True)
    review_new_runs([config])
    return config


def review_new_runs(configs: Sequence[Config]) -> None:
    """Refuse an engine that is not installed, and warn of what the user may not expect."""
    for config in configs:
        config.engine.require_installed()
        config.model.require_installed()
    if not has_ray() and any("engine.name" not in config.chosen for config in configs):
        log.warning("Ray is not installed, so the engine is local: a run's clients take turns")
    warn_of_no_effect(configs, ON_OUR_ENGINES)
