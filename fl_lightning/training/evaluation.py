"""Reloading a finished run's model, and measuring it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from fl_lightning.data.batches import Normalise
from fl_lightning.data.lazy import datamodule_in
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.worker import Job
from fl_lightning.errors import InputError
from fl_lightning.machine import usable_cpus
from fl_lightning.models.build import build_model, place
from fl_lightning.models.devices import own_device, torch_settings_restored
from fl_lightning.models.lightning_module import testing
from fl_lightning.models.lipschitz import lipschitz_constant
from fl_lightning.models.personal import model_of
from fl_lightning.models.probing import federation_for
from fl_lightning.models.tensors import assign, tensors_of
from fl_lightning.runs.checkpoint_files import CheckpointFile
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import damage_error
from fl_lightning.runs.model_file import file_names, read_models
from fl_lightning.runs.record import Record
from fl_lightning.settings.config import Config
from fl_lightning.training.checkpoints import load_checkpoint
from fl_lightning.training.loop import Training


def evaluate(folder: RunFolder, config: Config, threads: int | None = None) -> dict[str, Any]:
    """Measure the run's models, and also keep the measures in its folder, for reports."""
    record = folder.checked_record()
    if folder.is_served:
        raise InputError(f"the data of {folder.path} is at its sites; metrics.csv has their scores")
    if config.engine.device == "cuda":  # a run from a GPU can be measured where there is none
        engine = config.engine.model_copy(update={"device": "auto"})
        config = config.model_copy(update={"engine": engine})
    with torch_settings_restored(config.engine):
        measures = _measure(folder, record, config, threads)
    with suppress(OSError):  # it may be someone else's folder
        folder.write_measures(measures)
    return measures


def _measure(
    folder: RunFolder, record: Record, config: Config, threads: int | None
) -> dict[str, Any]:
    federation = federation_for(config, recorded=folder.recorded_task())
    folder.require_same_data(federation.fingerprint())
    with LocalEngine(Job(config, federation)) as engine:  # which frees its model for the next
        training = Training(engine, is_new=False)
        folder.require_same_model(training.model_fingerprint)
        models = read_models(folder, training.models())
        scores = training.tester.test(models)
        _require_recorded_scores(folder, record, training, scores)

    model, device = build_model(config, federation.task), own_device(config.engine)
    assign(tensors_of(model), model_of(0, models[""]))
    place(model, device, config.model)
    torch.set_num_threads(threads or usable_cpus())  # the rest need not match the run to the bit
    test = federation.held_out["test"].to(device)
    normalise = Normalise(federation.task, device, row_major=config.model.is_own)
    is_classifier = federation.task.has_classes and training.tester.scoring.metrics
    lipschitz = None
    if is_classifier and not config.model.local:
        with testing(model, config, device, datamodule_in(test.inputs)) as prepare:
            size = config.train.batch_size
            lipschitz = lipschitz_constant(model, test, normalise, federation.task, size, prepare)
    loss = {"loss": scores.pop("loss")} if "loss" in scores else {}
    return {
        **{
            name: value if math.isfinite(value) else None for name, value in (scores | loss).items()
        },
        "sparsity": training.strategy.sparsity(models[""], len(record.rows)),
        "lipschitz": lipschitz,
    }


def _require_recorded_scores(
    folder: RunFolder, record: Record, training: Training, scores: Mapping[str, float]
) -> None:
    """Hold each model whose hash is not known to the last round's figures."""
    is_repeatable = {*training.devices, *record.summary["hardware"]["devices"]} == {"cpu"}
    files, score = file_names(training.strategy.models()), training.tester.score.name
    checks = [(files[""], "loss", 1e-4 if is_repeatable else 1e-2, 0.0)]
    gap = 0.005 if is_repeatable else 0.02
    checks += [(file, f"{score}{suffix}", gap, gap) for suffix, file in files.items()]
    for file, column, share, gap in checks:
        recorded, path = record.rows[-1].get(column), folder.path / file
        if record.models.get(file) or recorded is None:
            continue
        if not math.isclose(scores[column], recorded, rel_tol=share, abs_tol=gap):
            raise damage_error(
                path, f"{path} is damaged, or is not the model that this run trained"
            )


def final_training(folder: RunFolder, config: Config, checkpoint: CheckpointFile) -> Training:
    """Load the data, and return the server as it was after a run's last round, on the CPU."""
    train = config.train.model_copy(update={"rounds": checkpoint.config["train"]["rounds"]})
    engine = config.engine.model_copy(update={"device": "cpu"})
    config = config.model_copy(update={"train": train, "engine": engine})
    federation = federation_for(config, recorded=folder.recorded_task())
    if federation.fingerprint() != checkpoint.data_fingerprint:
        raise InputError(
            f"the data under data.root has changed since {checkpoint.path} was written"
        )
    training = Training(LocalEngine(Job(config, federation)), is_new=False)
    load_checkpoint(checkpoint.path, training, with_clients=bool(config.model.local))
    return training
