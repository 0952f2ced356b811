"""Reloading a finished run's model, and measuring it."""

import math
from contextlib import suppress
from typing import Any

import torch

from fl_lightning.data.batches import Normalise
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.machine import usable_cpus
from fl_lightning.models.build import build_model, place
from fl_lightning.models.devices import own_device, torch_settings_restored
from fl_lightning.models.lipschitz import lipschitz_constant
from fl_lightning.models.probing import federation_for
from fl_lightning.models.tensors import assign, tensors_of
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import SUMMARY, damage_error
from fl_lightning.runs.model_file import read_models
from fl_lightning.settings.config import Config
from fl_lightning.training.integrity import is_summary_damaged
from fl_lightning.training.loop import Training
from fl_lightning.training.model_check import require_intact_models


def evaluate(folder: RunFolder, config: Config, threads: int | None = None) -> dict[str, Any]:
    """Measure the run's models, and also keep the measures in its folder, for reports."""
    if is_summary_damaged(folder):
        path = folder.path / SUMMARY
        raise damage_error(path, f"{path} is not what the run wrote")
    if config.engine.device == "cuda":  # a run from a GPU can be measured where there is none
        engine = config.engine.model_copy(update={"device": "auto"})
        config = config.model_copy(update={"engine": engine})
    with torch_settings_restored(config.engine):
        measures = _measure(folder, config, threads)
    with suppress(OSError):  # it may be someone else's folder
        folder.write_measures(measures)
    return measures


def _measure(folder: RunFolder, config: Config, threads: int | None) -> dict[str, Any]:
    federation = federation_for(config)
    folder.require_same_data(federation.fingerprint())
    training = Training(LocalEngine(Job(config, federation)))
    folder.require_same_model(training.model_fingerprint)
    models = read_models(folder, training.strategy.models())
    scores = training.tester.test(models)
    require_intact_models(folder, training, scores)

    model, device = build_model(config, federation.task), own_device(config.engine)
    assign(tensors_of(model), models[""])
    place(model.requires_grad_(False), device, config.model)
    torch.set_num_threads(threads or usable_cpus())  # the rest need not match the run to the bit
    test = federation.held_out["test"].to(device)
    normalise = Normalise(federation.task, device, row_major=config.model.is_own)
    is_classifier = federation.task.has_classes and training.tester.scoring.metrics
    loss = {"loss": scores.pop("loss")} if "loss" in scores else {}
    return {
        **{
            name: value if math.isfinite(value) else None for name, value in (scores | loss).items()
        },
        "sparsity": training.strategy.sparsity(models[""], config.train.rounds),
        "lipschitz": lipschitz_constant(model, test, normalise, federation.task)
        if is_classifier
        else None,
    }
