"""A run from start to finish: data, engine, rounds, and the folder that records them."""

import shutil
from contextlib import ExitStack, closing, suppress

import torch

from fl_lightning.data.federation import load_federation
from fl_lightning.engines.base import Engine
from fl_lightning.engines.local import LocalEngine
from fl_lightning.engines.ray_actors import RayEngine
from fl_lightning.engines.worker import Job
from fl_lightning.errors import RunError
from fl_lightning.models.devices import gpus_to_use
from fl_lightning.runs.folder import Result, RunFolder
from fl_lightning.runs.footprint import require_room
from fl_lightning.runs.loop import Training
from fl_lightning.runs.model_file import write_models
from fl_lightning.runs.observer import Observer
from fl_lightning.runs.summary import summarise
from fl_lightning.settings.config import Config


def open_engine(job: Job) -> Engine:
    gpus_to_use(job.config.engine)
    return RayEngine(job) if job.config.engine.name == "ray" else LocalEngine(job)


def start(config: Config, folder: RunFolder, observer: Observer) -> Result:
    """Train a new run. The folder is created only once the job is known to be able to start."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.engine.threads)
        observer.preparing(f"reading {config.data.name}")
        federation = load_federation(config)
        footprint = require_room(config, federation, folder.nearest_existing())
        folder.create(config)
        scratch = folder.path.absolute() / "scratch"
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        job = Job(config, federation, scratch if footprint.stows_on_disk else None)
        observer.preparing("starting the clients")
        training = Training(stack.enter_context(closing(open_engine(job))))
        return _train(training, folder, observer)


def _train(training: Training, folder: RunFolder, observer: Observer) -> Result:
    try:
        folder.write_summary(summarise(training, "running"))
        folder.write_metrics(training.columns, training.rows)
        observer.training(training.config, training.parameters)
        while not training.finished:
            folder.append_metrics(training.run_round())
            observer.progressed(training.rows)
        write_models(folder, training.config, training.task, training.strategy.models())
        summary = summarise(training, "finished")
        folder.write_summary(summary)
    except KeyboardInterrupt:
        folder.write_summary(summarise(training, "interrupted"))
        raise
    except (RunError, OSError) as error:
        message = f"round {len(training.rows) + 1}: {error}"
        with suppress(OSError):
            folder.write_summary(summarise(training, "failed", message))
        raise RunError(message) from error
    return Result(folder.path, summary, training.rows)
